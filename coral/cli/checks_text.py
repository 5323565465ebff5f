"""What a check of a task or of a result found, as text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from json import dumps
from typing import Any

from coral.runs.report import fields, result_text
from coral.text import format_score, one_line, table


def checks_text(checks: dict[str, Any]) -> str:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(map(one_line, names[:12])) + (
            f" and {len(names) - 12:,} more" if len(names) > 12 else ""
        )

    def answer(name: str, yes: str, no: str) -> str:
        return "not checked" if checks[name] is None else yes if checks[name] else no

    seen = [f"{kind}: {listed(names)}" for kind, names in checks["agents_see"].items() if names]
    empty, second = format_score(checks["empty_score"]), format_score(checks["second_score"])
    return fields(
        {
            "Visible": "\n".join(["the task's description and tips, and each result's feedback", *seen]),
            "Private": listed(checks["private"]),
            "Given": checks["given_to_submissions"]
            and f"submitted code can read {listed(checks['given_to_submissions'])}",
            "Empty": answer(
                "empty_scores",
                f"WARNING: an empty submission scores {empty}",
                "an empty submission gets no score",
            ),
            "Repeat": answer(
                "repeatable", "two gradings of the seed agree", f"WARNING: a second grading gave {second}"
            ),
            "Held out": result_text(checks["holdout"]) if checks["holdout"] else "",
            "Forgery": answer(
                "self_reported",
                "WARNING: the score is what the submission's own process reports, so it can be forged",
                "altering the numbers that the submission reports did not steer the score",
            ),
        }
    )


def differences_text(differences: list[dict[str, Any]]) -> str:
    def shown(value: object) -> str:
        return (
            "-"
            if value is None
            else one_line(value.removeprefix("sha256:") if isinstance(value, str) else dumps(value), 28)
        )

    rows = ((one_line(each["input"]), shown(each["recorded"]), shown(each["now"])) for each in differences)
    return table(("INPUT THAT DIFFERS", "RECORDED", "NOW"), rows) if differences else "No input differs."
