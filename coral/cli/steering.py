"""Commands that steer a live run."""

from typing import Annotated

from typer import Argument, Option

from coral.api import Run
from coral.cli.options import Json, RunOption, TaskOption
from coral.errors import CoralError
from coral.runs import report
from coral.runs.finding import all_runs, find_run
from coral.runs.folder import RunFolder


def send(
    to: Annotated[
        list[str], Option("--to", metavar="AGENT", help="An agent's id. It may be given more than once.")
    ],
    text: Annotated[str, Option("--text", help="The message.")],
    fork: Annotated[
        str | None, Option("--fork", metavar="FORK", help="Send it in this Fork, and wait for it to run.")
    ] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Send agents a message, which they get at the start of their next turn."""
    with Run.find(run, task) as found:
        event = found.send_to_fork(fork, to, text) if fork else found.send(to, text)
    said = (
        "Sent, and the Fork has run it." if fork else f"Sent. It reaches {', '.join(to)} with the next turn."
    )
    print(report.as_json({"event": event}) if json else said)


def restart(
    agent: Annotated[str, Argument(help="An agent's id, such as agent-1.")],
    fork: Annotated[
        bool, Option("--fork", help="Go on in a copy of its session, and keep the original.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Start a new session.")] = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Give one agent a new sandbox and a new turn. It keeps its files and its session."""
    if fork and fresh:
        raise CoralError("Choose one of --fork and --fresh.")
    with Run.find(run, task) as found:
        found.restart_agent(agent, "fork" if fork else "new" if fresh else None)
    print(report.as_json({"restarted": agent}) if json else f"Restarted {agent}.")


def stop(
    agent: Annotated[str | None, Option(help="Only this agent, until `coral restart`.")] = None,
    every: Annotated[bool, Option("--all", help="Every live run under the nearest results/ folder.")] = False,
    now: Annotated[bool, Option("--now", help="Give agents and gradings no time to finish.")] = False,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Stop a run, and wait until it has stopped. Nothing is lost."""
    if agent is not None:
        with Run.find(run, task) as found:
            found.stop_agent(agent)
        print(
            report.as_json({"stopped": [agent]}) if json else f"Stopped {agent}. `coral restart` starts it."
        )
        return
    paths = [path for path in all_runs(task) if RunFolder(path).is_live()] if every else [find_run(run, task)]
    for path in paths:
        with Run(path) as found:
            found.stop(now=now)
    lines = [f"Stopped {path}" for path in paths] or ["No run is live."]
    print(report.as_json({"stopped": list(map(str, paths))}) if json else "\n".join(lines))
