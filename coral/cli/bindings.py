"""Commands about the operator's named agent settings."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Exit, Option

from coral.cli.options import Json, finite
from coral.errors import CoralError
from coral.runs.report import as_json
from coral.text import inert, table

setup = typer.Typer(help="Name agent settings, for tasks to use as agents.binding.")
agents = typer.Typer(help="List, check and remove your bindings.", no_args_is_help=True)
Config = Annotated[Path | None, Option(metavar="FILE", help="Default: agents.yaml in your config folder.")]
NonInteractive = Annotated[bool, Option("--non-interactive", help="Ask nothing.")]


@setup.callback(invoke_without_command=True)
def _survey(context: Context, non_interactive: NonInteractive = False, config: Config = None) -> None:
    if context.invoked_subcommand:
        return
    from coral.host.trial import survey

    print(table(("RUNTIME", "DEFAULT MODEL", "READY"), survey()))
    if not non_interactive and sys.stdin.isatty():
        add(config=config)


@setup.command("agent")
def add(
    name: str | None = None,
    runtime: str | None = None,
    command: Annotated[str, Option(help="A program in the sandbox, in place of the runtime's.")] = "",
    model: str | None = None,
    role_file: str = "",
    option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A runtime option.")] = None,
    default: Annotated[bool, Option("--default", help="Use it for tasks that choose no agent.")] = False,
    non_interactive: NonInteractive = False,
    config: Config = None,
) -> None:
    """Make or replace a binding."""
    from coral import yaml_text
    from coral.blueprint import bindings

    if not non_interactive and sys.stdin.isatty():
        runtime = runtime or typer.prompt("Runtime", "claude_code")
        model = model or typer.prompt("Model (blank for the runtime's own)", "")
        name = name or typer.prompt("Name", runtime)
    if not name or not runtime:
        raise CoralError("A binding needs --name and --runtime.")
    role = Path(os.path.expanduser(role_file)).absolute()
    if role_file and not role.is_file():
        raise CoralError(f"There is no file {role}.")
    options = {
        key: yaml_text.parse(text.encode(), f"--option {key}")[0]
        for key, _, text in (word.partition("=") for word in option or ())
    }
    data = bindings.read(config).model_dump()
    made = {"runtime": runtime, "model": model, "command": command, "runtime_options": options}
    data["agents"][name] = {**made, "role_file": role_file and str(role)}
    data["default"] = name if default else data["default"]
    bindings.write(bindings.checked(data, lambda _: "The new binding"), config)
    print(f"Saved {inert(name)}. Use it with: coral start TASK agents.binding={inert(name)}")


@agents.command("list")
def list_all(config: Config = None, json: Json = False) -> None:
    """List your bindings."""
    from coral.blueprint import bindings

    found = bindings.read(config)
    rows = [
        (name + " (default)" * (name == found.default), b.runtime, b.model)
        for name, b in found.agents.items()
    ]
    listing = (
        table(("NAME", "RUNTIME", "MODEL"), rows) if rows else "You have none. `coral setup agent` makes one."
    )
    print(as_json(found.model_dump()) if json else inert(listing))


@agents.command()
def show(name: str, config: Config = None) -> None:
    """Print one binding."""
    from coral.blueprint import bindings

    print(as_json(bindings.read(config).get(name).model_dump()))


@agents.command()
def remove(names: Annotated[list[str] | None, Argument()] = None, config: Config = None) -> None:
    """Remove bindings."""
    from coral.blueprint import bindings

    found = bindings.read(config)
    if not names and not sys.stdin.isatty():
        raise CoralError("Name the bindings to remove. `coral agents list` shows them.")
    names = names or typer.prompt(f"Which, of {', '.join(found.agents)}").split()
    for name in names:
        found.get(name)
    kept = {name: binding for name, binding in found.agents.items() if name not in names}
    bindings.write(bindings.Bindings(default=found.default * (found.default in kept), agents=kept), config)
    print(f"Removed {inert(', '.join(names))}.")


@agents.command()
def doctor(
    name: Annotated[str | None, Argument(help="Default: all.")] = None,
    live: Annotated[bool, Option(help="Also ask the model one short question, which it charges for.")] = True,
    timeout: Annotated[float, Option(callback=finite, min=0.1, help="Seconds to wait for its answer.")] = 30,
    config: Config = None,
) -> None:
    """Check that bindings have their key and files, and that their model answers."""
    from coral.blueprint import bindings
    from coral.host.trial import fault_of

    found = bindings.read(config)
    faults = {each: fault_of(found.get(each), timeout * live) for each in ([name] if name else found.agents)}
    rows = [("FAULT" if fault else "ok", each, fault or "") for each, fault in faults.items()]
    print(inert(table(("", "BINDING", "FOUND"), rows)))
    raise Exit(1 if any(faults.values()) else 0)
