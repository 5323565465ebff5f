"""Commands that make, run and steer runs."""

import json as json_format
import shlex
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from coral.cli.options import Detach, Grant, Json, Model, Overrides, RunOption, Runtime, TaskOption, Yes
from coral.errors import CoralError
from coral.runs import report
from coral.runs.finding import all_runs, find_run
from coral.runs.folder import RunFolder
from coral.runs.run import Run
from coral.types import Attempt

NewRun = Annotated[
    str | None, Option("--run", metavar="DIR", help="The new run's folder. Default: under results/.")
]


def demo(
    overrides: Overrides = None, run: NewRun = None, yes: Yes = False, grant: Grant = None, json: Json = False
) -> None:
    """Pack 26 circles into a square, with agents that are numerical search and need no model."""
    from coral.bundled import GRADERS
    from coral.cli import terminal
    from coral.host import opening

    with terminal.session(yes, grant) as (consent, progress):
        progress.note(
            "The agents in this demo are numerical search (SLSQP with restarts), not a language model.\n"
            "They pack 26 circles into a unit square. The best known sum of radii is 2.635983."
        )
        with opening.start(
            GRADERS / "circle-packing", _with_folder(overrides, run), consent, progress
        ) as host:
            terminal.follow(host, progress)
    with Run(host.context.folder.path) as finished:
        status, folder = finished.status(), finished.folder
    if status["best"]:
        picture = folder.public.eval_logs / status["best"]["commit_hash"] / "packing.svg"
        status["picture"] = str(shutil.copyfile(picture, folder.path / "best-packing.svg"))
    print(report.as_json(status) if json else report.status_report(status))
    if status["best"] and not json:
        print(f"\nA picture of the best packing: {status['picture']}")


def init(
    path: Annotated[Path, Argument(help="A new or empty folder.")],
    name: Annotated[str | None, Option(help="The task's name. Default: the folder's.")] = None,
) -> None:
    """Make a small task that validates and runs as it is."""
    from coral.blueprint.template import write_template

    write_template(path, name)
    folder = shlex.quote(str(path))
    print(f"Made a task in {path}. Try it:\n  coral validate {folder}\n  coral start {folder}")
    print("With ANTHROPIC_API_KEY or OPENAI_API_KEY set, add `--runtime claude` or `--runtime codex`.")


def validate(
    path: Annotated[Path, Argument(help="A task's folder, or its task.yaml.")],
    overrides: Overrides = None,
    quick: Annotated[
        bool, Option("--quick", help="Skip the second grading and the empty submission.")
    ] = False,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Grade a task's seed as a run would, and check the grader. Exits 1 if it gets no score."""
    from coral.cli import terminal
    from coral.host import opening

    try:
        with terminal.session(yes, grant) as (consent, progress):
            result = opening.validate(path, overrides or [], consent, progress, quick=quick)
    except CoralError as error:
        if json:
            print(report.as_json({"score": None, "error": str(error)}))
        raise
    parts = (report.attempt_text(Attempt.from_dict(result), result), report.checks_text(result["checks"]))
    print(report.as_json(result) if json else "\n\n".join(parts))
    raise Exit(1 if result["score"] is None else 0)


def start(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[TASK] [KEY=VALUE]...", help="A task's folder or file, and overrides."),
    ] = None,
    config: Annotated[Path | None, Option("--config", "-c", help="The task, instead of TASK.")] = None,
    runtime: Runtime = None,
    model: Model = None,
    run: NewRun = None,
    detach: Detach = False,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Start a run of a task. Ctrl-C stops it, and `coral resume` carries on."""
    from coral.cli import terminal
    from coral.host import opening

    overrides = list(words or ())
    if config is None:
        names_task = overrides and ("=" not in overrides[0] or Path(overrides[0]).exists())
        config = Path(overrides.pop(0) if names_task else ".")
    overrides = [*_of_team(runtime, model), *overrides]
    with (
        terminal.session(yes, grant) as (consent, progress),
        opening.start(config, _with_folder(overrides, run), consent, progress) as host,
    ):
        if not detach:
            terminal.follow(host, progress)
    _conclude(host.context.folder.path, detach, json)


def resume(
    overrides: Overrides = None,
    instruction: Annotated[
        str | None, Option("--instruction", "-i", help="A message for every agent.")
    ] = None,
    restore_to: Annotated[
        str | None,
        Option("--from", metavar="HASH", help="Set back the agents whose work descends from this attempt."),
    ] = None,
    runtime: Runtime = None,
    model: Model = None,
    run: RunOption = None,
    task: TaskOption = None,
    detach: Detach = False,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Carry on with a run that was stopped or killed."""
    from coral.cli import terminal
    from coral.host import opening

    path = find_run(run, task)
    with (
        terminal.session(yes, grant) as (consent, progress),
        opening.resume(
            path, [*_of_team(runtime, model), *(overrides or ())], consent, progress, restore_to
        ) as host,
    ):
        if instruction is not None:
            host.send([], instruction)
        if not detach:
            terminal.follow(host, progress)
    _conclude(path, detach, json)


def send(
    to: Annotated[
        list[str], Option("--to", metavar="AGENT", help="An agent's id. It may be given more than once.")
    ],
    text: Annotated[str, Option("--text", help="The message.")],
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Send agents a message, which they get at the start of their next turn."""
    with Run.find(run, task) as found:
        event = found.send(to, text)
    print(
        report.as_json({"event": event}) if json else f"Sent. It reaches {', '.join(to)} with the next turn."
    )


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


def _of_team(runtime: str | None, model: str | None) -> list[str]:
    chosen = {"runtime": runtime, "model": model or (runtime and "")}
    return [f"agents.{key}={json_format.dumps(value)}" for key, value in chosen.items() if value is not None]


def _with_folder(overrides: list[str] | None, run: str | None) -> list[str]:
    folder = [f"workspace.run_dir={json_format.dumps(run, ensure_ascii=False)}"] if run else []
    return [*(overrides or ()), *folder]


def _conclude(path: Path, detach: bool, json: bool) -> None:
    if detach:
        from coral.host.background import resume_in_background

        resume_in_background(path)
    with Run(path) as run:
        status = run.status()
    print(report.as_json(status) if json else f"{report.status_report(status)}\n\n{_next_step(status)}")


def _next_step(status: dict[str, object]) -> str:
    folder = shlex.quote(str(status["run"]))
    if status["state"] == "running":
        return f"Stop it with: coral stop --run {folder}"
    limit = "" if status["stop_reason"] == "operator" else f" run.stop.{status['stop_reason']}=VALUE"
    return f"Carry on with: coral resume --run {folder}{limit}"
