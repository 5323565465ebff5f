"""What a blueprint asks for beyond its sandbox, and the operator's answer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote
from typing import Any, Literal

from coral.blueprint.builtin import BuiltinOptions
from coral.blueprint.definition import Definition, Migration
from coral.blueprint.legacy import GatewaySection, SrtSection
from coral.blueprint.origins import Origins
from coral.blueprint.places import Places
from coral.blueprint.team import assignments, extras_of, harness_for, login_of
from coral.errors import CoralError
from coral.harnesses import HARNESSES
from coral.settings import Settings
from coral.store.foreign import Repository
from coral.text import format_size

How = Literal["named", "override", "prompt", "yes"]


@dataclass(frozen=True)
class Request:
    kind: str
    value: str
    purpose: str
    overridden: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.value}"

    @property
    def needs_naming(self) -> bool:
        return self.kind in ("path", "secret", "service")

    @property
    def is_optional(self) -> bool:
        """A plugin starts without its keys, and does what it can."""
        return self.kind in ("secret", "service") and "/" in self.value

    @classmethod
    def named(cls, name: str, purpose: str) -> Request:
        kind, _, value = name.partition(":")
        return cls(kind, value, purpose)

    def is_named_by(self, word: str) -> bool:
        if self.kind == "path":
            return os.path.realpath(os.path.expanduser(word.removeprefix("path:"))) == self.value
        return word in (self.name, self.value)


SELF_REPORTED = Request(
    "grading",
    "self-reported",
    "use a grader whose score is whatever the submission reports, so can be forged",
)

INERT = frozenset(
    {
        *("task.name", "task.description", "task.tips"),
        *("grader.entrypoint", "grader.setup", "grader.timeout", "grader.args", "grader.protected"),
        *("grader.direction", "grader.max_pending_per_agent", "grader.max_tune_attempts"),
        *("grader.holdout.args", "grader.repeats", "grader.exclusive_cpus"),
        *("agents.model", "agents.effort", "agents.max_turns", "agents.timeout", "agents.stagger_seconds"),
        *("agents.restart_burst_threshold", "agents.restart_burst_window", "agents.restart_pause_seconds"),
        *("agents.grader_pending_max_age", "agents.min_clean_runtime_seconds"),
        *(f"agents.runtime_options.{name}" for name in ("command", "add_dirs", "fast_mode", "personality")),
        *(f"agents.runtime_options.{name}" for name in ("model_reasoning_effort", "web_search", "mode")),
        *(
            f"agents.runtime_options.{name}"
            for name in ("stream_partial_output", *BuiltinOptions.model_fields)
        ),
        *("agents.heartbeat", "agents.reflect_every", "agents.heartbeat_every", "agents.warmstart.enabled"),
        *("agents.binding", "agents.isolate_user", "grader.models", "workspace.base_dir"),
        *(f"agents.gateway.{name}" for name in GatewaySection.model_fields),
        *(f"agents.sandbox.{name}" for name in SrtSection.model_fields),
        *(f"islands.migration.{name}" for name in Migration.model_fields),
        *("islands.count", "sharing.attempts", "sharing.notes", "sharing.skills"),
        *("sandbox.python", "sandbox.agents_add_packages", "run.session", "run.verbose", "run.ui"),
        *("workspace.setup", "sandbox.packages.apt", "sandbox.packages.pip"),
        *("run.stop.score_threshold", "run.stop.max_real_attempts", "run.stop.max_seconds"),
    }
)

_Rule = Callable[[Any, Settings], Iterable[Request]]


def above(setting: str, purpose: str, show: Callable[[Any], str] = "{:g}".format) -> _Rule:
    def rule(value: Any, settings: Settings) -> Iterator[Request]:
        if value is not None and value > (own := getattr(settings, setting)):
            yield Request(
                "limit",
                f"{setting}={show(value)}",
                f"{purpose.format(show(value))}; your limit is {show(own)}",
            )

    return rule


def _each(kind: str, purpose: str) -> _Rule:
    return lambda value, _: (
        Request(kind, str(item), purpose) for item in (value if isinstance(value, list) else [value]) if item
    )


GRANTABLE: dict[str, _Rule] = {
    "grader.trust_submission": lambda trusted, _: (
        [Request("grading", "unsealed", "run submitted code beside the private files")] if trusted else []
    ),
    "grader.parallel.max_workers": above("max_grading_workers", "grade {} attempts at once"),
    "agents.research": lambda wanted, _: (
        [Request("research", "web", "let the model's provider search the web, fetch pages and run code")]
        * wanted
    ),
    "run.stop.max_cost_usd": above("max_cost_usd", "spend up to ${} on models"),
    "run.stop.max_tokens": above("max_tokens", "use up to {} tokens", str),
    "sandbox.image": _each("image", "use an image of its own choosing"),
    "run.docker_image": _each("image", "use an image of its own choosing"),
    "sandbox.cpus": above("cpus", "give each sandbox {} CPUs"),
    "sandbox.memory": above("memory", "give each sandbox {} of memory", format_size),
    "sandbox.pids": above("pids", "give each sandbox {} processes"),
    "sandbox.disk": above("disk", "give each sandbox {} of disk", format_size),
    "sandbox.gpus": lambda gpus, _: (
        [Request("gpus", "all" if gpus < 0 else str(gpus), "use GPUs")] if gpus else []
    ),
    "sandbox.allow_hosts": _each("host", "let agents and set-up commands connect to this host"),
    "sandbox.secrets": _each("secret", "give agents this variable from your environment"),
}


NESTED_KEYS = (
    "grader.sandboxes",
    *("agents.count", "agents.runtime", "agents.assignments"),
    *("agents.runtime_options.mounts", "agents.runtime_options.role_file"),
)
"""Grantable too, but what they ask for lies in their items, or depends on other keys."""


def _of_team(definition: Definition, settings: Settings) -> Iterator[tuple[str, Iterable[Request]]]:
    agents = definition.agents
    size_key = "agents.assignments" if agents.assignments else "agents.count"
    yield size_key, above("max_agents", "run {} agents")(definition.size, settings)
    members = [agent.assignment for agent in definition.swarm.agents] if definition.swarm else []
    for index, group in enumerate(members or [group for group, _ in assignments(agents)]):
        if group.runtime in HARNESSES and (login := login_of(harness_for(definition, group))):
            listed = agents.assignments and agents.assignments[index].runtime
            key = (
                "sandbox.secrets" if login.optional else "agents.assignments" if listed else "agents.runtime"
            )
            yield (
                key,
                [Request("host", host, f"let {group.runtime} talk to its maker") for host in login.hosts],
            )
            if not login.optional:
                yield key, [Request("secret", login.secret, f"give {group.runtime} agents this key of yours")]


def _of_plugins(definition: Definition) -> Iterator[Request]:
    for plugin in definition.swarm.plugins if definition.swarm else ():
        for kind, values, purpose in (
            ("host", plugin.allow_hosts, "let the plugin {} connect to this host"),
            ("secret", plugin.secrets, "give the plugin {} this variable from your environment"),
            ("service", plugin.services, "let the plugin {} call this service with your key"),
        ):
            yield from (
                Request.named(plugin.grant(kind, value), purpose.format(plugin.id)) for value in values
            )


def _reads(places: Places, paths: Iterable[Path | None], purpose: str) -> Iterator[Request]:
    for path in paths:
        if path and not path.is_relative_to(places.folder):
            yield Request("path", str(path), purpose)


def _writes(places: Places, path: Path | None) -> Iterator[Request]:
    """Results may go below the current folder or the task's, though not into a hidden folder such as .ssh."""
    homes = [home for home in (Path.cwd().resolve(), places.folder) if home.parent != home]
    below = [path.relative_to(home).parts for home in homes if path and path.is_relative_to(home)]
    if path and all(any(part.startswith(".") for part in parts) for parts in below):
        yield Request("path", str(path), "keep its runs here")


HOST_PATHS: dict[str, Callable[[Places], Iterable[Request]]] = {
    "grader.private": lambda places: _reads(places, places.private.values(), "give this to its grader"),
    "grader.holdout.private": lambda places: _reads(
        places, places.holdout.values(), "give this to its grader"
    ),
    "workspace.repo_path": lambda places: _reads(places, [places.repo], "copy this for its agents"),
    "workspace.data": lambda places: _reads(places, places.data.values(), "show this to its agents"),
    "agents.skills": lambda places: _reads(places, places.skills.values(), "give this skill to its agents"),
    "preset": lambda places: _reads(places, [places.preset], "take settings from this file"),
    "workspace.results_dir": lambda places: _writes(places, None if places.run_dir else places.results),
    "workspace.run_dir": lambda places: _writes(places, places.run_dir),
}


def requests_of(
    definition: Definition, origins: Origins, settings: Settings, places: Places | None
) -> list[Request]:
    """Without `places`, as at `resume`, no host path is read and none is asked for."""
    by_key = {
        key: rule(functools.reduce(getattr, key.split("."), definition), settings)
        for key, rule in GRANTABLE.items()
    }
    by_key |= {key: rule(places) for key, rule in HOST_PATHS.items() if places}
    found = [
        replace(request, overridden=origins.override_of(tuple(key.split("."))) is not None)
        for key, requests in (*by_key.items(), *_of_team(definition, settings))
        for request in requests
    ]
    found += [
        replace(request, overridden=origins.override_of(("grader", "sandboxes", name, "image")) is not None)
        for name, extra in definition.grader.sandboxes.items()
        for request in GRANTABLE["sandbox.image"](extra.image, settings)
    ]
    found += [
        replace(request, overridden=origins.override_of(key) is not None)
        for key, source in extras_of(definition.agents)
        if places
        for request in _reads(places, [places.extras[source]], "copy this for its agents")
    ]
    found += _of_plugins(definition)
    return [*dict.fromkeys(found), *(_indirect_reads(places) if places else ())]


def _indirect_reads(places: Places) -> Iterator[Request]:
    yield from _reads(places, (places.seed, places.eval), "follow a link in its folder to here")
    if places.repo and (repository := Repository.at(places.repo)):
        found = sorted(path for path in repository.places() if not path.is_relative_to(places.repo))
        outermost = [path for path in found if not set(path.parents) & set(found)]
        yield from _reads(places, outermost, "read the Git data that its repository points to")


@dataclass(frozen=True)
class Consent:
    yes: bool = False
    named: Sequence[str] = ()
    ask: Callable[[str], bool] | None = None
    """Shows a list of requests to the operator. Without it, nobody is there and the answer is no."""
    given: Mapping[str, How] | None = None
    """The answers so far, if the overrides are a file's and so count for nothing."""

    def decide(
        self, requests: Iterable[Request], granted: Mapping[str, str], asker: str = "task"
    ) -> dict[str, How]:
        """The new grants by name. Raises unless every request is granted."""
        answers: dict[str, How] = {}
        unanswered = []
        for request in requests:
            if any(map(request.is_named_by, self.named)):
                answers[request.name] = "named"
            elif self.given and request.name in self.given:
                answers[request.name] = self.given[request.name]
            elif request.overridden and self.given is None:
                answers[request.name] = "override"
            elif request.name in granted or request.is_optional:
                continue
            elif self.yes and not request.needs_naming:
                answers[request.name] = "yes"
            else:
                unanswered.append(request)
        if not unanswered:
            return answers
        listing = f"This {asker} asks to:\n" + "\n".join(
            f"  - {r.purpose} ({repr(r.name)[1:-1]})" for r in unanswered
        )
        if self.ask and self.ask(listing):
            return answers | {request.name: "prompt" for request in unanswered}
        flags = dict.fromkeys(f"--grant {quote(r.name)}" if r.needs_naming else "--yes" for r in unanswered)
        raise CoralError(
            ("" if self.ask else listing + "\n")
            + f"That was not granted. To allow it, add: {' '.join(flags)}"
        )
