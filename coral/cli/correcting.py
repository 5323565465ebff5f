"""Commands that correct a run's results, or add a held-out one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coral.api import Attempt, Run
from coral.cli.checks_text import differences_text
from coral.cli.options import Grant, Json, RunOption, TaskOption, Yes
from coral.runs import report
from coral.text import count, one_line, table

Hashes = Annotated[list[str] | None, Argument(metavar="[HASH]...", help="Attempts. Default: the best.")]
_LISTED = 20


def regrade(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[HASH]... [KEY=VALUE]...", help="Only these, with the grader unchanged; or overrides."
        ),
    ] = None,
    task: Annotated[
        Path | None,
        Option(metavar="PATH", help="The fixed task. Default: the one that the run was made from."),
    ] = None,
    reason: Annotated[str | None, Option(help="For the ledger, and for the agents.")] = None,
    run: RunOption = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Grade a stopped run's attempts again, with its task's grader as it is now. History is kept."""
    from coral.cli import terminal

    hashes, overrides = ([word for word in words or () if ("=" in word) == side] for side in (False, True))
    reason = reason or ("the operator asked for it." if hashes else "the grader was fixed.")
    with terminal.session(yes, grant) as (consent, progress), Run.find(run) as found:
        result = found.regrade(
            hashes,
            task=task,
            overrides=overrides,
            reason=reason,
            yes=yes,
            grants=grant or (),
            ask=consent.ask,
            progress=progress,
        )
    changed = [[Attempt(**each[side]) for side in ("before", "after")] for each in result["changed"]]
    rows = [
        (now.commit_hash[: report.SHORT], report.score_text(was), report.score_text(now), one_line(now.title))
        for was, now in changed[:_LISTED]
    ]
    best = result["best"] and Attempt(**result["best"])
    parts = [
        differences_text(result["differences"]),
        table(("COMMIT", "BEFORE", "NOW", "TITLE"), rows) * bool(rows),
        f"Regraded {count(result['regraded'], 'commit')}; {len(changed):,} changed."
        + (f" The best is {best.commit_hash[: report.SHORT]}, at {report.score_text(best)}." if best else ""),
    ]
    print(report.as_json(result) if json else "\n\n".join(filter(None, parts)))


def holdout(
    hashes: Hashes = None,
    run: RunOption = None,
    task: TaskOption = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Grade a stopped run's best attempt with grader.holdout, as a run does at its stop condition."""
    from coral.cli import terminal

    with terminal.session(yes, grant) as (consent, progress), Run.find(run, task) as found:
        results = found.grade_held_out(
            hashes or (), yes=yes, grants=grant or (), ask=consent.ask, progress=progress
        )
    rows = ((each["commitHash"][: report.SHORT], report.result_text(each)) for each in results)
    print(report.as_json(results) if json else table(("COMMIT", "HELD OUT"), rows))


def invalidate(
    hashes: Annotated[list[str], Argument(metavar="HASH...", help="The attempts.")],
    reason: Annotated[str, Option(help="For the ledger, and for the agents.")],
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Take attempts out of the ranking, and tell the agents. `coral regrade HASH` puts one back."""
    with Run.find(run, task) as found:
        commits, best = found.invalidate(hashes, reason), found.state.best()
    said = f"Invalidated {', '.join(commit[: report.SHORT] for commit in commits)}."
    said += f" The best is {best.commit_hash[: report.SHORT]}, at {report.score_text(best)}." if best else ""
    print(report.as_json({"invalidated": commits, "best": best}) if json else said)
