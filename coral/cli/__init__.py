"""The operator's `coral` command. Each command imports what it needs, so that reading a run is quick."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import sqlite3
import sys
import threading
from typing import Annotated, Any

import typer

import coral
from coral import faults
from coral.errors import CoralError
from coral.text import inert

# By the panel of the help that lists them, and then by their modules. With no panel they are hidden.
_COMMANDS = {
    "Make and run": {"running": "demo init inspect validate start create resume", "serving": "serve"},
    "Steer": {"steering": "send restart stop", "research": "heartbeat", "serving": "calls"},
    "Evolve a swarm": {"evolving": "proposals propose fork approve deny snapshot"},
    "Plugins": {"plugins": "plugins chat screen"},
    "Read": {"reading": "ui status log show logs events runs export", "research": "notes skills"},
    "Check and correct": {
        "evidence": "verify attest reproduce key backup",
        "correcting": "regrade invalidate holdout",
    },
    "Benchmark": {"benching": "bench compare"},
    "This host": {"upkeep": "doctor prune skill", "bindings": "setup agents"},
    "": {"reading": "attempt attempts"},
}


def make_app(only: str = "") -> typer.Typer:
    """With just that command, if it is one, since Typer prepares all before it looks at the arguments."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    listed = [
        (panel, module, name)
        for panel, modules in _COMMANDS.items()
        for module, names in modules.items()
        for name in names.split()
    ]
    for panel, module, name in [each for each in listed if each[2] == only] or listed:
        command: Any = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            app.command(name, rich_help_panel=panel, hidden=not panel)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"coral {coral.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run teams of coding agents in containers, with sealed grading and a verifiable history."""


def _put_off_collecting() -> None:
    """Collecting garbage takes a tenth of the time that imports do, but a long run must not hoard it."""

    def collect_again(*threshold: int) -> None:
        gc.freeze()  # Nearly all so far is modules, which no collection need look through.
        gc.set_threshold(*threshold)

    timer = threading.Timer(2, collect_again, gc.get_threshold())
    timer.daemon = True
    gc.set_threshold(500_000)
    timer.start()
    atexit.register(gc.freeze)  # Else exiting would take a sixth as long as the imports did.


def main() -> None:
    _put_off_collecting()
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "true"  # Looking for them reads every installed package.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        make_app(*sys.argv[1:2])(prog_name="coral")
    except BrokenPipeError:
        os._exit(141)
    except (CoralError, OSError, sqlite3.Error) as error:
        print(f"coral: {inert(faults.explain(error))}", file=sys.stderr)
        sys.exit(1)
