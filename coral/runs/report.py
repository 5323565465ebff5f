"""Attempts as text or JSON, for the operator's commands and the agents' alike."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coral.spending import Spending
from coral.text import format_score, format_size, inert, one_line, table
from coral.types import Attempt

SHORT = 12


def as_json(value: object) -> str:
    return json.dumps(value, indent=2, default=vars)


def caveats(attempt: Attempt) -> list[str]:
    marks = {"unsealed": not attempt.sealed, "self-reported": attempt.self_reported}
    return [mark for mark, applies in marks.items() if applies]


def score_text(attempt: Attempt) -> str:
    """A score is never shown without its caveats."""
    marks = caveats(attempt) if attempt.score is not None else []
    spread = f" ±{(attempt.interval[1] - attempt.interval[0]) / 2:.2g}" if attempt.interval else ""
    return format_score(attempt.score) + spread + (f" ({', '.join(marks)})" if marks else "")


def result_text(result: Mapping[str, Any], *, exact: bool = False) -> str:
    """Of a result as an event has it."""
    found = Attempt.from_dict({**result, "commit_hash": "", "agent_id": "", "title": ""})
    text = score_text(replace(found, self_reported=result["selfReported"]))
    if found.score is None:
        return f"{text} ({found.failure})"
    return text.replace(format_score(found.score), repr(found.score), 1) if exact else text


def provenance(more: Mapping[str, Any]) -> dict[str, str]:
    """The gist. With --json there is every hash and version."""
    if not (lock := more.get("lock")):
        return {}
    used, limits = more["used"], lock["limits"]
    spent = [
        f"{more['seconds']:g} s",
        *([f"{used['cpu_seconds']:.3g} s of CPU"] if "cpu_seconds" in used else ()),
    ]
    spent += [format_size(used["peak_memory"])] if "peak_memory" in used else []
    return {
        "Made by": " ".join(filter(None, map(more["harness"].get, ("name", "version", "model", "effort")))),
        "Grading": ", ".join(spent),
        "Limits": f"{limits['cpus']:g} CPUs, {format_size(limits['memory'])} of memory",
        "Seeds": " ".join(map(str, more["random_seeds"])),
        "Inputs": "\n".join(
            f"{digest.removeprefix('sha256:')[:SHORT]}  {name}"
            for name, digest in (
                *lock["files"].items(),
                *((f"the {r}'s image", i) for r, i in lock["images"].items()),
            )
        ),
    }


def status_text(attempt: Attempt) -> str:
    details = [
        attempt.failure if attempt.failure != attempt.status else None,
        attempt.budget_class == "tune" and "tune",
    ]
    shown = ", ".join(detail for detail in details if detail)
    return attempt.status + (f" ({shown})" if shown else "")


def grader_words(result: Mapping[str, Any]) -> str:
    """For the operator: the end of the grader's traceback, or else its feedback."""
    cause = result["diagnostics"].partition("The end of its output:")[0].strip().rpartition("\n")[2]
    feedback = (result["hidden"] or result)["feedback"]
    return str(
        (cause if result["failure"] in ("grader_error", "invalid_result") else feedback) or cause or feedback
    )


def attempt_table(attempts: Sequence[Attempt]) -> str:
    if not attempts:
        return "No attempts match."
    rows = (
        (
            a.commit_hash[:SHORT],
            score_text(a),
            status_text(a),
            a.agent_id,
            moment(a.timestamp),
            one_line(a.title),
        )
        for a in attempts
    )
    return table(("COMMIT", "SCORE", "STATUS", "AGENT", "TIME (UTC)", "TITLE"), rows)


def attempt_text(attempt: Attempt, more: dict[str, Any] | None = None) -> str:
    """`more` holds a diff, or what only the operator may see."""
    more = more or {}
    metadata = {key: value for key, value in attempt.metadata.items() if key != "budget_class"}
    metrics = {} if set(attempt.scores) == {"eval"} else attempt.scores
    values = {
        "Commit": attempt.commit_hash,
        "Agent": attempt.agent_id,
        "Title": attempt.title,
        "Score": score_text(attempt),
        "Samples": " ".join(map(format_score, attempt.samples)),
        "Held out": result_text(more["holdout"]) if more.get("holdout") else "",
        "Status": status_text(attempt),
        "Built on": (attempt.parent_hash or "")[:SHORT],
        "Time": moment(attempt.timestamp) + " UTC",
        "Metrics": "\n".join(f"{one_line(name)} = {format_score(value)}" for name, value in metrics.items()),
        "Metadata": json.dumps(metadata, ensure_ascii=False) if metadata else "",
        "Feedback": attempt.feedback,
        "Hidden": json.dumps(more["hidden"], ensure_ascii=False) if more.get("hidden") else "",
        "Spent": str(Spending(**more["spent"])) if more.get("spent", {}).get("calls") else "",
        "Packages": " ".join(more.get("installed", ())),
        "Logs": more.get("eval_logs", ""),
        **provenance(more),
        "Details": more.get("diagnostics", ""),
    }
    return fields(values) + (f"\n\n{inert(more['diff']).rstrip()}" if more.get("diff") else "")


def fields(values: dict[str, str]) -> str:
    """Later lines are indented, so that an agent's text cannot pass for another field."""
    return "\n".join(
        f"{name + ':':<10}{textwrap.indent(inert(text).strip(), ' ' * 10).lstrip()}"
        for name, text in values.items()
        if text
    )


def moment(timestamp: str) -> str:
    return timestamp[:19].replace("T", " ")
