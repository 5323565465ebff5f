"""Commands that make, run and steer runs."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from coral.api import Run
from coral.api.hosting import opened
from coral.bundled import GRADERS, find_blueprint
from coral.cli import swarm_text
from coral.cli.checks_text import checks_text
from coral.cli.options import (
    Detach,
    Grant,
    Json,
    Model,
    Overrides,
    RunOption,
    Runtime,
    TaskOption,
    View,
    ViewPort,
    Yes,
)
from coral.cli.status_text import status_report
from coral.errors import CoralError
from coral.json_text import words_of
from coral.runs import report
from coral.runs.finding import find_run
from coral.runs.folder import LEDGER
from coral.types import Attempt

if TYPE_CHECKING:
    from coral.host.host import Host

NewRun = Annotated[
    str | None, Option("--run", metavar="DIR", help="The new run's folder. Default: under results/.")
]


def demo(
    overrides: Overrides = None,
    run: NewRun = None,
    view: View = None,
    view_port: ViewPort = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Pack 26 circles into a square, with agents that are numerical search and need no model."""
    from coral.cli import terminal

    with terminal.session(yes, grant) as (consent, progress):
        progress.note(
            "The agents in this demo are numerical search (SLSQP with restarts), not a language model.\n"
            "They pack 26 circles into a unit square. The best known sum of radii is 2.635983."
        )
        with opened(GRADERS / "circle-packing", run, overrides or (), consent, progress) as host:
            terminal.follow(host, progress, _view_port(host, view, view_port))
    with Run(host.context.folder.path) as finished:
        status: dict[str, Any] = {**finished.status()}
        folder = finished.folder
    if status["best"]:
        picture = folder.public.eval_logs / status["best"]["commit_hash"] / "packing.svg"
        status["picture"] = str(shutil.copyfile(picture, folder.path / "best-packing.svg"))
    print(report.as_json(status) if json else status_report(status))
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
    from coral.host import validating

    try:
        with terminal.session(yes, grant) as (consent, progress):
            result = validating.validate(path, overrides or [], consent, progress, quick=quick)
    except CoralError as error:
        if json:
            print(report.as_json({"score": None, "error": str(error)}))
        raise
    parts = (report.attempt_text(Attempt.from_dict(result), result), checks_text(result["checks"]))
    print(report.as_json(result) if json else "\n\n".join(parts))
    raise Exit(1 if result["score"] is None else 0)


def start(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[PATH] [KEY=VALUE]...", help="A task, a snapshot or a stopped run, and overrides."),
    ] = None,
    config: Annotated[Path | None, Option("--config", "-c", help="The task, instead of PATH.")] = None,
    runtime: Runtime = None,
    model: Model = None,
    run: NewRun = None,
    detach: Detach = False,
    view: View = None,
    view_port: ViewPort = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Start a run of a task or a snapshot, or carry on with a stopped run. Ctrl-C stops it."""
    from coral.cli import terminal

    _check_port(view_port)
    overrides = list(words or ())
    if config is None:
        names_task = overrides and ("=" not in overrides[0] or Path(overrides[0]).exists())
        config = Path(overrides.pop(0) if names_task else ".")
    overrides = [*_of_team(runtime, model), *overrides]
    with (
        terminal.session(yes, grant) as (consent, progress),
        opened(config, run, overrides, consent, progress) as host,
    ):
        port = _view_port(host, view, view_port)
        if not detach:
            terminal.follow(host, progress, port)
    _conclude(host.context.folder.path, detach, port, json)


def create(
    snapshot: Annotated[
        Path, Argument(help="A snapshot's folder, or the name of one that comes with coral.")
    ],
    folder: Annotated[str, Argument(metavar="RUN", help="The new run's folder.")],
    overrides: Overrides = None,
    runtime: Runtime = None,
    model: Model = None,
    detach: Detach = False,
    view: View = None,
    view_port: ViewPort = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Deploy a snapshot as a swarm, and run it. After a stop, `coral start RUN` carries on."""
    if not (found := find_blueprint(snapshot)).exists() or (found / LEDGER).exists():
        raise CoralError(f"There is no snapshot at {snapshot}. Name a folder with a snapshot.json.")
    start(overrides, found, runtime, model, folder, detach, view, view_port, yes, grant, json)


def inspect(
    path: Annotated[Path, Argument(help="A task or a snapshot.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Show what a task or a snapshot holds and asks for, running none of it."""
    from coral.host.inspection import inspect

    found = inspect(find_blueprint(path), overrides or ())
    print(report.as_json(found) if json else swarm_text.inspection_text(found))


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
    view: View = None,
    view_port: ViewPort = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Carry on with a run that was stopped or killed."""
    from coral.cli import terminal
    from coral.host import opening

    _check_port(view_port)
    path = find_run(run, task)
    with (
        terminal.session(yes, grant) as (consent, progress),
        opening.resume(
            path, [*_of_team(runtime, model), *(overrides or ())], consent, progress, restore_to
        ) as host,
    ):
        if instruction is not None:
            host.send([], instruction)
        port = _view_port(host, view, view_port)
        if not detach:
            terminal.follow(host, progress, port)
    _conclude(path, detach, port, json)


def _of_team(runtime: str | None, model: str | None) -> list[str]:
    chosen = {"runtime": runtime, "model": model or (runtime and "")}
    return words_of({f"agents.{key}": value for key, value in chosen.items() if value is not None})


def _check_port(port: int | None) -> None:
    """Before a run is made, which would be left with no way to watch it."""
    from coral.web.launch import Address

    if port:
        Address.bind(port).listener.close()


def _view_port(host: "Host", view: bool | None, port: int | None) -> int | None:
    """None for no dashboard, and 0 for one on any port."""
    definition = host.context.definition
    by_default = port is not None or definition.run.ui or definition.swarm
    return port or 0 if (by_default if view is None else view) else None


def _conclude(path: Path, detach: bool, view_port: int | None, json: bool) -> None:
    url = None
    if detach:
        from coral.host.background import resume_in_background

        said = resume_in_background(
            path, ["--no-view"] if view_port is None else [f"--view-port={view_port}"]
        )
        url = next(iter(re.findall(r"(?m)^Dashboard: (\S+)$", said)), None)
    with Run(path) as run:
        status = {**run.status(), **({"dashboard": url} if url else {})}
    lines = [swarm_text.status_text(status), "", *([f"Dashboard: {url}"] if url else []), _next_step(status)]
    print(report.as_json(status) if json else "\n".join(lines))


def _next_step(status: Mapping[str, object]) -> str:
    folder = shlex.quote(str(status["run"]))
    if status["state"] == "running":
        return f"Stop it with: coral stop --run {folder}"
    reason = str(status["stop_reason"])
    limit = f" run.stop.{reason}=VALUE" * reason.startswith(("max_", "score_"))
    return f"Carry on with: coral resume --run {folder}{limit}"
