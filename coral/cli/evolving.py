"""Commands for a swarm's evolution. They work on a stopped run too."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coral.api import Run
from coral.cli import swarm_text
from coral.cli.options import DiffPath, Grant, Json, RunOption, TaskOption, Yes
from coral.errors import CoralError
from coral.runs import report
from coral.runs.naming import short
from coral.text import inert

ForkId = Annotated[str, Argument(metavar="FORK", help="A Fork's id, or the start of one.")]
Frontier = Annotated[
    int, Option("--frontier", metavar="N", help="The Fork's last event when you reviewed it.")
]
Reason = Annotated[str, Option("--reason", help="Why, for the ledger.")]


def proposals(
    id: Annotated[str | None, Argument(help="A Proposal, a Fork or a Revision, to see in full.")] = None,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many of each kind to list.")] = 50,
    path: DiffPath = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List a swarm's Proposals, Forks and Revisions, or review one: grants, changes, commits and tests."""
    with Run.find(run, task) as found:
        if id is not None:
            review = found.review(id, path=path)
            print(report.as_json(review) if json else swarm_text.review_text(review))
        else:
            overview = found.evolution(count)
            print(report.as_json(overview["proposals"]) if json else swarm_text.overview_text(overview))


def propose(
    file: Annotated[Path, Option("--file", help="A whole definition, or {definition, addedAgents, reason}.")],
    reason: Reason = "",
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Propose a change to a swarm yourself. It takes a Fork and an approval, like an agent's."""
    with Run.find(run, task) as found:
        made = found.propose(file, reason or None)
    print(
        report.as_json({"proposalId": made})
        if json
        else f"Proposed. Try it with: {_command(found, 'fork', made)}"
    )


def fork(
    id: Annotated[str, Argument(help="A Proposal or a Revision; or a Fork whose tests are still to run.")],
    tests: Annotated[bool, Option(help="Run its tests.")] = True,
    yes: Yes = False,
    grant: Grant = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Try a Proposal or an old Revision in sandboxes of its own, and run its tests. Main goes on."""
    from coral.cli import terminal

    with Run.find(run, task) as found, terminal.session(yes, grant) as (consent, progress):
        made = found.fork(id, tests=tests, yes=yes, grants=consent.named, ask=consent.ask, progress=progress)
    if json:
        print(report.as_json(made))
        return
    print(f"{swarm_text.fork_text(made)}\n\nReview it with: {_command(found, 'proposals', made['forkId'])}")
    verb = "deny" if made["stale"] else "approve"
    print(f"Decide with:    {_command(found, verb, made['forkId'], '--frontier', str(made['frontier']))}")


def approve(
    id: ForkId,
    frontier: Frontier,
    override: Annotated[
        bool, Option("--override", help="Even though its tests failed or have not run. This is recorded.")
    ] = False,
    restore_workspaces: Annotated[
        bool, Option("--restore-workspaces", help="For a Fork of a Revision: drop agents' later commits too.")
    ] = False,
    reason: Reason = "",
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Show all that a Fork changes, and make it the active Revision."""
    from coral.cli import terminal

    with Run.find(run, task) as found, terminal.session() as (consent, progress):
        review = found.review(fork_id := found.lineage().find(id, "fork"))
        print(swarm_text.review_text(review) + "\n", file=sys.stderr if json else sys.stdout, flush=True)
        if consent.ask and not yes:
            found.check_approval(fork_id, frontier, override=override, restore_workspaces=restore_workspaces)
            dropping = ", and drop what was committed on Main since" * restore_workspaces
            if not terminal.confirm(f"Approve this{dropping}?"):
                raise CoralError("Nothing was approved.")
        revision = found.approve(
            id,
            frontier,
            override=override,
            restore_workspaces=restore_workspaces,
            reason=reason,
            progress=progress,
        )
    approved = {"revisionId": revision, "forkId": fork_id}
    print(report.as_json(approved) if json else f"Approved. {revision} is active.")


def deny(
    id: ForkId,
    frontier: Frontier,
    reason: Reason = "",
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Close a Fork. Its history is kept."""
    with Run.find(run, task) as found:
        found.deny(fork_id := found.lineage().find(id, "fork"), frontier, reason=reason)
    print(report.as_json({"forkId": fork_id, "verdict": "denied"}) if json else f"Denied {fork_id}.")


def snapshot(
    folder: Annotated[Path, Argument(help="A new folder. Its name becomes the snapshot's.")],
    revision: Annotated[
        str | None, Option(help="That Revision as it was approved, and not the swarm now.")
    ] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Export a swarm as a snapshot: its definition and its agents' files, with no history or sessions."""
    with Run.find(run, task) as found:
        links = found.export_snapshot(folder, revision)
    lines = [
        *(f"Left out the link {path}" for path in links),
        f"Exported. Deploy it with: coral create {shlex.quote(str(folder))} RUN",
    ]
    print(
        report.as_json({"snapshot": str(folder.resolve()), "linksLeftOut": links})
        if json
        else inert("\n".join(lines))
    )


def _command(run: Run, name: str, record_id: str, *more: str) -> str:
    return shlex.join(["coral", name, short(record_id), *more, "--run", str(run.folder.path)])
