"""The agents that a definition describes, each with its harness and what that may reach."""

from __future__ import annotations

import re
from collections.abc import Iterator

from coral.blueprint.agents import AgentsSection, Assignment
from coral.blueprint.definition import Definition
from coral.blueprint.heartbeats import problems_of
from coral.blueprint.legacy import refusals
from coral.blueprint.origins import Origins
from coral.errors import CoralError, Refused
from coral.harnesses import HARNESSES
from coral.harnesses.base import Harness, Login, Setup
from coral.harnesses.claude_code import MODEL_ALIASES
from coral.yaml_text import Key

_PORTABLE_OPTIONS = ("mounts", "role_file")
COMMON_OPTIONS = ("command", *_PORTABLE_OPTIONS)
_SPARE_SECONDS = 60
_LOGIN_SECRETS = {harness.login.secret for harness in HARNESSES.values() if harness.login}


def harnesses_of(definition: Definition) -> dict[str, Harness]:
    """By agent id. Agents whose runtime is refused are left out; `check_team` says why."""
    if definition.swarm:
        return {agent.id: harness_for(definition, agent.assignment) for agent in definition.swarm.agents}
    groups = [(group, key) for group, key in assignments(definition.agents) if group.runtime in HARNESSES]
    members = [harness_for(definition, group) for group, _ in groups for _ in range(group.count)]
    return {f"agent-{number}": harness for number, harness in enumerate(members, 1)}


def assignments(agents: AgentsSection) -> Iterator[tuple[Assignment, Key]]:
    """Each group of like agents with its blanks filled in, and where it was described."""
    own_runtime = agents.runtime or _likely_runtime(agents.model, bool(agents.runtime_options.command))
    groups: list[tuple[Assignment, Key]] = [
        (group, ("agents", "assignments", n)) for n, group in enumerate(agents.assignments)
    ]
    for group, key in groups or [(Assignment(count=agents.count), ("agents",))]:
        guess = _likely_runtime(group.model, bool(group.runtime_options.command))
        runtime = group.runtime or agents.runtime or (own_runtime if guess == "claude_code" else guess)
        # One CLI's model, effort and program mean nothing to another.
        alike = not groups or (
            runtime == own_runtime if agents.runtime else _may_serve(runtime, agents.model)
        )
        harness = HARNESSES.get(runtime, Harness)
        inherited = {
            name: value
            for name, value in agents.runtime_options.given().items()
            if not groups
            or name in (*harness.options, *_PORTABLE_OPTIONS)
            or (name == "command" and runtime == own_runtime)
        }
        filled = {
            "runtime": runtime,
            "model": group.model or (agents.model if alike else "") or harness.default_model,
            "effort": group.effort or (agents.effort if harness.has_effort or not groups else ""),
            "runtime_options": group.runtime_options.model_copy(
                update=inherited | group.runtime_options.given()
            ),
        }
        yield group.model_copy(update=filled), key


def harness_for(definition: Definition, group: Assignment) -> Harness:
    kind = HARNESSES[group.runtime]
    own_login = bool(
        kind.login and (not kind.login.optional or kind.login.secret in definition.sandbox.secrets)
    )
    patience = definition.grader.wait_seconds + _SPARE_SECONDS
    options = group.runtime_options.given()
    return kind(Setup(group.model, group.effort, options, definition.agents.research, own_login, patience))


def extras_of(agents: AgentsSection) -> Iterator[tuple[Key, str]]:
    """Each role file and source of `mounts`, as written, and where."""
    groups: list[tuple[Key, Assignment]] = [(("agents",), agents)]
    groups += [(("agents", "assignments", index), group) for index, group in enumerate(agents.assignments)]
    for key, group in groups:
        if role := group.runtime_options.role_file:
            yield (*key, "runtime_options", "role_file"), role
        for source in group.runtime_options.mounts:
            yield (*key, "runtime_options", "mounts", source), source


def login_of(harness: Harness) -> Login | None:
    return harness.login if harness.setup.own_login else None


def hosts_of(definition: Definition, harness: Harness) -> list[str]:
    login = login_of(harness)
    return [*definition.sandbox.allow_hosts, *(login.hosts if login else ())]


def secrets_of(definition: Definition, harness: Harness) -> list[str]:
    """A CLI's login is not given to the agents of another CLI."""
    login = login_of(harness)
    shared = [n for n in definition.sandbox.secrets if n not in _LOGIN_SECRETS or not harness.has_sessions]
    return [*shared, *([login.secret] if login else ())]


def check_team(definition: Definition, origins: Origins) -> None:
    agents, groups = definition.agents, list(assignments(definition.agents))
    for key, problem in (*refusals(agents.gateway, agents.sandbox), *problems_of(agents)):
        raise CoralError(f"{origins.place(('agents', *key))}: {problem}")
    if definition.islands.count > agents.total:
        raise CoralError(f"{origins.place(('islands', 'count'))}: there are more islands than agents.")
    for group, key in groups:
        for name, problem in problems_with(definition, group):
            raise CoralError(f"{origins.place((*key, *name.split('.')))}: {problem}")
    if (
        agents.model
        and origins.override_of(("agents", "model"))
        and all(g.model != agents.model for g, _ in groups)
    ):
        raise CoralError(
            f"No agent would use {agents.model}: each of agents.assignments has a model of its own."
        )
    used = {name for group, _ in groups for name in group.runtime_options.given()}
    for name in sorted(definition.agents.runtime_options.given().keys() - used):
        place = origins.place(("agents", "runtime_options", name))
        raise CoralError(f"{place}: no agent's runtime takes the option {name}. Remove it.")


def check_members(definition: Definition, source: str) -> None:
    assert definition.swarm
    for agent in definition.swarm.agents:
        for _, problem in problems_with(definition, agent.assignment):
            problem = problem.replace("runtime_options", "options").replace(
                "`agents.research: ", '`"research": '
            )
            raise Refused(f"{source}: the agent {agent.id}: {problem}")


def problems_with(definition: Definition, group: Assignment) -> Iterator[tuple[str, str]]:
    if group.runtime not in HARNESSES:
        reason = "has no adapter" if group.runtime == "dsh" else "would run the task's own code on the host"
        fix = "Use `runtime: command`, with its program in runtime_options.command."
        yield "runtime", f"the runtime {group.runtime} {reason}. {fix}"
    harness, options, stop = harness_for(definition, group), group.runtime_options, definition.run.stop
    if group.runtime == "command" and not options.command:
        yield (
            "runtime_options",
            "agents have no program. Set runtime_options.command, as in [python, agent.py].",
        )
    for name in sorted(options.given().keys() - {*COMMON_OPTIONS, *harness.options}):
        yield f"runtime_options.{name}", f"{group.runtime} has no option {name}. Remove it."
    yield from harness.problems()
    if group.runtime == "codex" and group.model in MODEL_ALIASES:
        yield (
            "model",
            f"{group.model} is one of Claude Code's models, and the runtime is codex. Choose another.",
        )
    if group.effort and not harness.has_effort:
        yield (
            "effort",
            f"{group.runtime} has no effort setting. Remove it, or choose a model that implies one.",
        )
    if options.web_search not in ("", "disabled") and not definition.agents.research:
        yield "runtime_options.web_search", "web search needs `agents.research: true`."
    if harness.setup.own_login and not (stop.max_seconds or stop.max_real_attempts):
        fix = "Set run.stop.max_seconds or run.stop.max_real_attempts."
        yield (
            "runtime",
            f"{group.runtime} uses its own login, so coral cannot meter or cap its spending. {fix}",
        )


def _may_serve(runtime: str, model: str) -> bool:
    """A model of no known maker is on the operator's own server, which any runtime may use."""
    if model in MODEL_ALIASES or model.startswith("claude-"):
        return runtime in ("claude_code", "command") or (runtime == "builtin" and model not in MODEL_ALIASES)
    return runtime in ("codex", "command", "builtin") or _likely_runtime(model, has_command=False) != "codex"


def _likely_runtime(model: str, has_command: bool) -> str:
    return "command" if has_command else "codex" if re.match(r"gpt-|o\d|codex", model) else "claude_code"
