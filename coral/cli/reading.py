"""Commands that read a run. They work on live and stopped runs alike."""

import shlex
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coral.api import Run
from coral.cli import swarm_text
from coral.cli.options import DiffPath, Follow, Hash, Json, RunOption, TaskOption
from coral.cli.status_text import run_table
from coral.errors import CoralError
from coral.runs import report
from coral.runs.run import statuses
from coral.runs.trajectory import render
from coral.text import inert


def status(
    every: Annotated[bool, Option("--all", help="With the latest attempts of every class.")] = False,
    at: Annotated[
        int | None, Option(metavar="SEQ", min=1, max=2**61, help="As it was just after this event.")
    ] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Show a run's state, best score and agents."""
    with Run.find(run, task) as found:
        current = found.status(at)
        latest = found.attempts(recent=True, budget_class=None) if every else []
    text = swarm_text.status_text(current) + f"\n\n{report.attempt_table(latest)}" * every
    print(report.as_json({**current, **({"latest": latest} if every else {})}) if json else text)


def attempts(
    top: int = 20, recent: int | None = None, run: RunOption = None, task: TaskOption = None
) -> None:
    log(count=recent or top, recent=bool(recent), run=run, task=task)


def log(
    count: Annotated[int, Option("--count", "-n", help="How many to list.")] = 20,
    recent: Annotated[bool, Option("--recent", help="Newest first.")] = False,
    agent: Annotated[str | None, Option(help="Only this agent's.")] = None,
    search: Annotated[str | None, Option(help="Only those with this text in the title or feedback.")] = None,
    every: Annotated[bool, Option("--all", help="Tune attempts and grader errors too.")] = False,
    budget_class: Annotated[str, Option("--class", help="real, tune or grader_error.")] = "real",
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List attempts, best first."""
    with Run.find(run, task) as found:
        attempts = found.attempts(
            count,
            recent=recent,
            agent=agent,
            search=search,
            budget_class=None if every else budget_class,
        )
    print(report.as_json(attempts) if json else report.attempt_table(attempts))


def show(
    hash: Hash,
    diff: Annotated[
        bool, Option("--diff", help="With its changes to the attempt that it was built on.")
    ] = False,
    path: DiffPath = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Show one attempt, with the grader's tracebacks and output. In a swarm, show one commit."""
    with Run.find(run, task) as found:
        if found.is_swarm:
            commit = found.commit(hash, diff=diff or bool(path), path=path)
            print(report.as_json(commit) if json else swarm_text.commit_text(commit))
            return
        shown = found.attempt(hash)
        details = found.details(shown, diff=diff or bool(path), path=path)
    print(report.as_json({**vars(shown), **details}) if json else report.attempt_text(shown, details))


attempt = show


def logs(
    agent: Annotated[str, Argument(help="An agent's id, such as agent-1.")],
    follow: Follow = False,
    turn: Annotated[str, Option(help="Only the turn whose id starts with this.")] = "",
    fork: Annotated[
        str | None, Option("--fork", metavar="FORK", help="In this Fork, and not in Main.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Leave nothing out of long prompts and results.")] = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Annotated[bool, Option("--json", help="Print one JSON object a step.")] = False,
) -> None:
    """Show what an agent was told, said and ran."""
    with Run.find(run, task) as found:
        entries = found.trajectory(
            agent, turn, follow=follow, fork=found.lineage().find(fork, "fork") if fork else ""
        )
        for text in (dumps(entry) + "\n" for entry in entries) if json else render(entries, full=full):
            print(text, end="", flush=follow)


def events(
    after: Annotated[int, Option(min=0, max=2**62, help="Only those after this sequence number.")] = 0,
    event_type: Annotated[
        str | None, Option("--type", help="Only this type, such as attempt.graded.")
    ] = None,
    follow: Follow = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Annotated[bool, Option("--json", help="The output is always JSON.")] = True,
) -> None:
    """Print the ledger, one JSON envelope a line."""
    with Run.find(run, task) as found:
        for line in found.event_lines(after, event_type, follow=follow):
            print(line if line.isascii() and line.isprintable() else inert(line), flush=follow)


def runs(
    every: Annotated[bool, Option("--all", "-a", help="List them all, however many.")] = False,
    task: TaskOption = None,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many to list.")] = 20,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="With each one's folder, and why it stopped.")
    ] = False,
    json: Json = False,
) -> None:
    """List the runs under the nearest results/ folder, newest first."""
    found = statuses(task, None if every else count)
    print(report.as_json(found) if json else run_table(found, verbose))


def ui(
    path: Annotated[
        str | None, Argument(metavar="[PATH]", help="A run's folder, an archive, or a benchmark's folder.")
    ] = None,
    port: Annotated[
        int,
        Option("--port", "--view-port", min=0, max=65535, help="Default: any free one.", show_default=False),
    ] = 0,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Serve the dashboard and the JSON API on this machine, until Ctrl-C."""
    from coral.runs.finding import is_bench
    from coral.web.launch import Address
    from coral.web.server import serve

    try:
        if (named := path or run) and is_bench(Path(named)):
            shown: Path | None = Path(named).resolve()
        else:
            with Run.find(named, task) as found:
                shown = found.folder.path
    except CoralError:
        if named or task:
            raise
        shown = None
    address = Address.bind(port)
    print(
        dumps({"url": address.url, "token": address.token}) if json else f"Dashboard: {address.url}",
        flush=True,
    )
    serve(address, shown)


def export(
    hash: Hash,
    branch: Annotated[str, Option("--branch", "-b", help="The branch to make.")],
    force: Annotated[bool, Option("--force", "-f", help="Move the branch if it exists.")] = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Make an attempt a branch of the run's Git repository, to clone or fetch. An archive gives a bundle."""
    with Run.find(run, task) as found:
        attempt = found.attempt(hash)
        repository = str(found.export(attempt, branch, force=force))
    if json:
        print(
            report.as_json({"repository": repository, "branch": branch, "commit_hash": attempt.commit_hash})
        )
    else:
        clone = shlex.join(
            ["git", "clone", "--single-branch", "--no-local", "--branch", branch, repository, branch]
        )
        print(f"{branch} is now {attempt.commit_hash[: report.SHORT]}, scored {report.score_text(attempt)}.")
        print(f"Get it with: {clone}")
