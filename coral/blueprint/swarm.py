"""A swarm's definition, as a snapshot or a Proposal gives it. docs/snapshots.md describes each key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue
from pydantic.alias_generators import to_camel

from coral.blueprint.agents import MAX_AGENTS, Assignment, Model, RuntimeOptions
from coral.blueprint.sandbox import Packages, SandboxSection, Variable
from coral.blueprint.section import Host, Section, Text, Whole, Word, inner_path, lower, matching
from coral.harnesses import HARNESSES, canonical_name
from coral.text import one_line

LISTS = ("agents", "routes", "plugins", "pluginIngress", "tests")
MAX_TEST_DELIVERIES = 100
MAX_PLUGINS = 16
EXPECTABLE = (
    "communication.sent",
    "agent.turn.recorded",
    "agent.workspace.committed",
    "agent.workspace.restored",
)
"""All that can follow from a test's inputs. A Fork cannot propose, and its plugins are read-only."""

# An id names a folder and a Git ref, and `agent/runtime` is the host's own name in the ledger.
Id = Annotated[
    str,
    matching(
        r"(?!.*\.\.|.*\.(lock|commit)?\Z|runtime\Z)[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}",
        "up to 64 letters, digits, `.`, `_` and `-`, with no `..`, no dot at either end, no `.lock` or "
        "`.commit` at its end, and not `runtime`",
    ),
]


def _known_harness(name: str) -> str:
    if canonical_name(name) not in HARNESSES:
        raise ValueError(f"should be one of {', '.join(HARNESSES).replace('_', '-')}")
    return name


class Entry(Section):
    model_config = ConfigDict(alias_generator=to_camel)


class Member(Entry):
    id: Id
    harness: Annotated[str, AfterValidator(_known_harness)]
    model: Model = ""
    effort: Word = ""
    turn_policy: Annotated[Literal["single-event", "batch-events"], BeforeValidator(lower)]
    options: RuntimeOptions = Field(default_factory=RuntimeOptions)

    @property
    def assignment(self) -> Assignment:
        return Assignment(
            runtime=self.harness, model=self.model, effort=self.effort, runtime_options=self.options
        )


class Route(Entry):
    sender: str = Field(alias="from")
    to: str


class Plugin(Entry):
    id: Id
    command: Id
    commit: Annotated[str, matching(r"[0-9a-f]{40}|[0-9a-f]{64}", "40 or 64 lowercase hex digits")]
    exposed_to: list[str] = []
    mode: Annotated[str, BeforeValidator(lower), matching(r"[^\0]{0,100}", "a word, such as live")] = ""
    packages: Packages = Field(default_factory=Packages)
    env: dict[Variable, Annotated[str, matching(r"[^\0]*", "text")]] = {}
    exports: list[Annotated[str, AfterValidator(inner_path)]] = []
    allow_hosts: list[Host] = []
    secrets: list[Variable] = []
    services: list[Annotated[Literal["composio"], BeforeValidator(lower)]] = []

    def runs_as(self, other: Plugin) -> bool:
        """Whether one runtime can serve both."""
        return self.model_dump(exclude={"exposed_to"}) == other.model_dump(exclude={"exposed_to"})

    def grant(self, kind: str, value: str) -> str:
        """A plugin's grants are its own, and give nothing to agents or to another plugin."""
        return f"{kind}:{self.id}/{value}"

    def key_grants(self) -> dict[str, str]:
        """Those that it can run without, each with the operator's variable that it unlocks."""
        return {self.grant("secret", name): name for name in self.secrets} | {
            self.grant("service", name): f"{name.upper()}_API_KEY" for name in self.services
        }


class Ingress(Entry):
    plugin: str
    ingress_to: str


class Message(Entry):
    model_config = ConfigDict(extra="allow")
    sender: str = Field("", alias="from")
    to: list[str] = []
    content: list[dict[str, JsonValue]] = []


class Input(Entry):
    type: Annotated[Literal["communication.sent"], BeforeValidator(lower)]
    schema_name: str = Field("", alias="schema")
    data: Message = Field(default_factory=Message)


class Expectation(Entry):
    event_type: Annotated[Text, BeforeValidator(lower)]


class Test(Entry):
    id: Annotated[Text, Field(max_length=200)]
    input_events: Annotated[list[Input], Field(min_length=1, max_length=MAX_TEST_DELIVERIES)]
    expect: Expectation


class Grader(Entry):
    entrypoint: Annotated[str, matching(r"([\w.]+:\w+)?", "module:Class")] = ""
    args: dict[str, JsonValue] = {}
    timeout: Whole = 300
    direction: Annotated[Literal["maximize", "minimize"], BeforeValidator(lower)] = "maximize"
    models: list[Model] = []


class Swarm(Entry):
    agents: Annotated[list[Member], Field(max_length=MAX_AGENTS)] = []
    routes: list[Route] = []
    plugins: Annotated[list[Plugin], Field(max_length=MAX_PLUGINS)] = []
    plugin_ingress: list[Ingress] = []
    tests: Annotated[list[Test], Field(max_length=100)] = []
    grader: Grader | None = None
    sandbox: SandboxSection = Field(default_factory=SandboxSection)
    research: bool = False

    def stored(self) -> dict[str, Any]:
        """As the ledger and an exported snapshot have it."""
        return {**{name: [] for name in LISTS}, **self.model_dump(exclude_defaults=True)}

    def member(self, agent_id: str) -> Member:
        return next(agent for agent in self.agents if agent.id == agent_id)

    def ingress_of(self, plugin_id: str) -> list[str]:
        return [edge.ingress_to for edge in self.plugin_ingress if edge.plugin == plugin_id]

    def sends_to(self, agent_id: str) -> list[str]:
        return list(dict.fromkeys(route.to for route in self.routes if route.sender == agent_id))

    def receives(self, agent_id: str) -> list[str]:
        return list(dict.fromkeys(route.sender for route in self.routes if route.to == agent_id))

    def problems(self) -> Iterator[str]:
        """What is wrong between its parts."""
        agents, plugins = {agent.id for agent in self.agents}, {plugin.id for plugin in self.plugins}
        if not agents:
            yield "it has no agents."
        for name, entries in (("agents", self.agents), ("plugins", self.plugins), ("tests", self.tests)):
            yield from (f"two {name} have the id {id}." for id in _repeated(entry.id for entry in entries))
        commands = (plugin.command for plugin in self.plugins)
        yield from (f"the command {name} is taken." for name in _repeated(["coral", *commands]))
        for plugin, agent in _repeated((edge.plugin, edge.ingress_to) for edge in self.plugin_ingress):
            yield f"pluginIngress has {plugin} to {agent} twice."
        for member in self.agents:
            if not member.model and canonical_name(member.harness) not in ("command", "builtin"):
                yield f"the agent {member.id} has no model."
            if member.options.mounts or member.options.role_file:
                yield f"the agent {member.id} cannot have mounts or a role_file. Put those files in its seed."
        for index, edge in enumerate(self.plugin_ingress):
            if edge.plugin not in plugins:
                yield f"pluginIngress[{index}] names the plugin {edge.plugin}, which it does not have."
        named = [
            (f"routes[{n}]", id) for n, route in enumerate(self.routes) for id in (route.sender, route.to)
        ]
        named += [(f"the plugin {plugin.id}", id) for plugin in self.plugins for id in plugin.exposed_to]
        named += [(f"pluginIngress[{n}]", edge.ingress_to) for n, edge in enumerate(self.plugin_ingress)]
        for place, agent_id in named:
            if agent_id not in agents:
                yield f"{place} names the agent {agent_id}, which it does not have."
        for number, test in enumerate(self.tests):
            if test.expect.event_type not in EXPECTABLE:
                yield (
                    f"the test {one_line(test.id)} expects {one_line(test.expect.event_type)}, so it could "
                    f"never pass. Its eventType should be one of {', '.join(EXPECTABLE)}."
                )
            for to in (to for event in test.input_events for to in event.data.to):
                if to in agents:
                    yield f"tests[{number}] sends to {to}. Write it as agent/{to}."
                elif to.startswith("agent/") and to[6:] not in agents:
                    yield f"tests[{number}] sends to {to}, which it does not have."


def _repeated(values: Iterable[Hashable]) -> list[Any]:
    return [value for value, times in Counter(values).items() if times > 1]
