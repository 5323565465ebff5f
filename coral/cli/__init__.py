"""The operator's `coral` command. Each command imports what it needs, so that reading a run is quick."""

from __future__ import annotations

import os
import sqlite3
import sys
from typing import Annotated

import typer

import coral
from coral import faults
from coral.cli import (
    benching,
    bindings,
    evidence,
    evolving,
    plugins,
    reading,
    research,
    running,
    serving,
    steering,
    upkeep,
)
from coral.errors import CoralError
from coral.text import inert

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_PANELS = {
    "Make and run": (
        running.demo,
        running.init,
        running.inspect,
        running.validate,
        running.start,
        running.create,
        running.resume,
        serving.serve,
    ),
    "Steer": (steering.send, research.heartbeat, serving.calls, steering.restart, steering.stop),
    "Evolve a swarm": (
        evolving.proposals,
        evolving.propose,
        evolving.fork,
        evolving.approve,
        evolving.deny,
        evolving.snapshot,
    ),
    "Plugins": (plugins.plugins, plugins.chat, plugins.screen),
    "Read": (
        reading.ui,
        reading.status,
        reading.log,
        reading.show,
        reading.logs,
        research.notes,
        research.skills,
        reading.events,
        reading.runs,
        reading.export,
    ),
    "Check and correct": (
        evidence.verify,
        evidence.attest,
        evidence.reproduce,
        evidence.key,
        evidence.regrade,
        evidence.invalidate,
        evidence.holdout,
        evidence.backup,
    ),
    "Benchmark": (benching.bench, benching.compare),
    "This host": (upkeep.doctor, upkeep.prune, upkeep.skill),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.add_typer(bindings.setup, name="setup", rich_help_panel="This host")
app.add_typer(bindings.agents, name="agents", rich_help_panel="This host")
app.command("attempt", hidden=True)(reading.show)
app.command(hidden=True)(reading.attempts)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"coral {coral.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run teams of coding agents in containers, with sealed grading and a verifiable history."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Typer prepares every command's options before it looks at the arguments.
    if named := [
        each for each in app.registered_commands if sys.argv[1:2] == [getattr(each.callback, "__name__", "")]
    ]:
        app.registered_commands, app.registered_groups = named, []
    try:
        app(prog_name="coral")
    except BrokenPipeError:
        os._exit(141)
    except (CoralError, OSError, sqlite3.Error) as error:
        print(f"coral: {inert(faults.explain(error))}", file=sys.stderr)
        sys.exit(1)
