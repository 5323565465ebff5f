"""Commands about what agents share and are told."""

import enum
from typing import Annotated

from typer import Argument, Option

from coral.cli.options import Json, RunOption, TaskOption
from coral.errors import CoralError
from coral.runs.run import Run

Island = Annotated[str | None, Option(help="Only this island's.")]


class Verb(enum.StrEnum):
    set = "set"
    remove = "remove"
    reset = "reset"


def notes(
    search: Annotated[str | None, Option("--search", "-s", help="Only those with this text.")] = None,
    recent: Annotated[int | None, Option("--recent", "-n", metavar="N", help="Only the newest.")] = None,
    read: Annotated[str | None, Option("--read", "-r", help="Print one, by its name or number.")] = None,
    status: Annotated[str | None, Option(help="Only confirmed, refuted or untested ones.")] = None,
    audit: Annotated[bool, Option("--audit", help="List claims that the results do not bear out.")] = False,
    history: Annotated[bool, Option("--history", help="List the checkpoints of notes and skills.")] = False,
    diff: Annotated[str | None, Option(metavar="HASH", help="Show what a checkpoint changed.")] = None,
    island: Island = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List, search and read agents' notes, with the true scores of the attempts that they cite."""
    from coral.runs.library import NoteQuery

    with Run.find(run, task) as found:
        print(
            found.library(island).notes(NoteQuery(search, recent, read, history, diff, status, audit), json)
        )


def skills(
    read: Annotated[str | None, Option("--read", "-r", metavar="NAME", help="Print one.")] = None,
    island: Island = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List the skills that agents share."""
    with Run.find(run, task) as found:
        print(found.library(island).skills(read, json))


def heartbeat(
    verb: Annotated[Verb | None, Argument(help="With none, they are listed.")] = None,
    name: Annotated[str | None, Argument(help="A heartbeat's name, such as reflect.")] = None,
    every: Annotated[int | None, Option(help="Attempts between two prompts.")] = None,
    prompt: Annotated[str | None, Option(help="What the agent is told.")] = None,
    trigger: Annotated[str | None, Option(help="interval or plateau.")] = None,
    epsilon: Annotated[float | None, Option(help="The least gain that ends a plateau.")] = None,
    is_global: Annotated[bool | None, Option("--global", help="Count the whole run's attempts.")] = None,
    agent: Annotated[str | None, Option(help="Only this agent's. Default: every agent's.")] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Show or change the prompts that follow agents' attempts."""
    from coral.blueprint.agents import AgentsSection
    from coral.research.heartbeats import actions_for, describe

    with Run.find(run, task) as found:
        if found.state.run().revision or found.state.harness():
            raise CoralError("Heartbeats follow a task's attempts, and this is not a task's run.")
        if verb:
            given = {"name": name, "every": every, "prompt": prompt, "trigger": trigger, "global": is_global}
            found.change_heartbeat(agent, verb, {**given, "options": {"epsilon": epsilon}})
        agents = AgentsSection.model_validate(found.state.run().definition["agents"])
        print(describe(actions_for(agents, found.state, agent), json))
