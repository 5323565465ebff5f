"""A served harness's definition: the operator's terms, which a request's options can only narrow."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from coral.blueprint.builtin import BuiltinOptions
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent, How, requests_of
from coral.blueprint.loader import override_definition, stored_definition
from coral.blueprint.team import assignments, problems_with
from coral.errors import CoralError, NotGranted, Refused
from coral.sandbox import paths
from coral.settings import Settings
from coral.text import key_name, one_line

_BASE = {
    "task": {"name": "Harness", "description": "A harness of `coral serve`."},
    "agents": {"runtime": "builtin"},
    "sandbox": {"packages": {"pip": ["pytest"]}, "agents_add_packages": False},
}
_OF_THE_AGENT = ("model", "effort")
_OPTIONS = [name for name in BuiltinOptions.model_fields if name != "root"]
_OPERATORS_KEYS = (
    *("sandbox", "workspace.setup", "run.stop.max_cost_usd", "run.stop.max_tokens", "agents.timeout"),
    *(f"agents.{name}" for name in _OF_THE_AGENT),
    *(f"agents.runtime_options.{name}" for name in _OPTIONS),
)
# Unlike an agent in a run, it has only what it is asked to have.
_DEFAULTS = {
    "allow_shell": False,
    "allow_shell_string": False,
    "readable_paths": ["."],
    "writable_paths": ["."],
}
_PATHS = ("readable_paths", "writable_paths")
_STRICTNESS = ("none", "interactive", "deny_risky")
_SPARE_SECONDS = 60


class Terms:
    def __init__(self, overrides: Sequence[str], settings: Settings) -> None:
        self.definition, origins = override_definition(_BASE, overrides)
        for key in map(key_name, origins.overrides):
            if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _OPERATORS_KEYS):
                raise CoralError(f"{key} means nothing to a served harness. docs/serve.md lists what does.")
        agents = self.definition.agents
        self.grants: dict[str, How] = Consent(yes=True).decide(
            requests_of(self.definition, origins, settings, None), {}
        )
        self._fixed = {name: getattr(agents, name) for name in _OF_THE_AGENT if getattr(agents, name)}
        self._fixed |= agents.runtime_options.given()
        self._sets_stall_limit = ("agents", "timeout") in origins.overrides

    def definition_for(self, asked: Mapping[str, Any], root: Path | None) -> Definition:
        for name in sorted(asked.keys() - {*_OPTIONS, *_OF_THE_AGENT}):
            callback = " It is a callback, which only Python can give." * (name in ("approval", "on_event"))
            raise Refused(f"There is no option {one_line(name)}.{callback}")
        self._check_secrets(asked.get("secrets"))
        given = {name: _from_root(name, value, root) for name, value in asked.items() if value is not None}
        usual = {**_DEFAULTS, "secrets": self.definition.sandbox.secrets}
        agents = self._with({**usual, **self._fixed, **given}).agents
        chosen = {**{name: getattr(agents, name) for name in _OF_THE_AGENT}, **agents.runtime_options.given()}
        for name, limit in self._fixed.items():
            if not _is_within(name, chosen.get(name), limit):
                raise NotGranted(f"The operator has set {name}, and a request can only narrow that.")
        definition = self._with({**chosen, "secrets": usual["secrets"]})
        self._check_hosts(definition)
        self._check_detours({name: chosen.get(name) for name in given.keys() - self._fixed.keys()})
        for _, problem in problems_with(definition, next(assignments(definition.agents))[0]):
            raise Refused(problem)
        return definition

    def _with(self, options: dict[str, Any]) -> Definition:
        data = self.definition.model_dump()
        agents, patience = data["agents"], options.get("command_timeout")
        agents |= {name: options.pop(name) for name in _OF_THE_AGENT if name in options}
        agents["runtime_options"] = options
        if isinstance(patience, float) and patience < 10**8 and not self._sets_stall_limit:
            agents["timeout"] = max(agents["timeout"], int(patience) + _SPARE_SECONDS)
        try:
            return stored_definition(data, "The request")
        except CoralError as error:
            raise Refused(str(error).replace("agents.runtime_options.", "").replace("agents.", "")) from error

    def _check_secrets(self, names: object) -> None:
        """It names none of them, since a caller may have sent the values."""
        granted = self.definition.sandbox.secrets
        if names and not (isinstance(names, list) and all(name in granted for name in names)):
            raise NotGranted(
                "secrets takes names of variables, and only those in the operator's sandbox.secrets."
            )

    def _check_hosts(self, definition: Definition) -> None:
        options, granted = definition.agents.runtime_options, _names(self.definition.sandbox.allow_hosts)
        if (options.allow_network or options.adapter_url) and not granted:
            raise NotGranted(
                "The operator has granted no host (sandbox.allow_hosts), so there is no network."
            )
        adapter_host = [_host_of(options.adapter_url)] if options.adapter_url else []
        for host in (*(options.allowed_hosts or ()), *adapter_host):
            if not _is_covered(host, granted):
                raise NotGranted(f"The operator has not granted {one_line(host)} (sandbox.allow_hosts).")

    def _check_detours(self, asked: Mapping[str, Any]) -> None:
        """These options run a program, write a file or reach a host, without a tool's permission."""
        needs: list[tuple[str, str, object]] = [("default_test_command", "allow_shell", True)]
        needs += [("transcript", "writable_paths", [asked.get("transcript")])]
        if url := asked.get("adapter_url"):
            needs += [
                ("adapter_url", "allow_network", True),
                ("adapter_url", "allowed_hosts", [_host_of(url)]),
            ]
        for option, name, value in needs:
            if asked.get(option) and name in self._fixed and not _is_within(name, value, self._fixed[name]):
                raise NotGranted(f"The operator has set {name}, which rules out that {option}.")


def reachable(definition: Definition) -> Definition:
    """With only the hosts that the harness asked for, so that its programs are held to those too."""
    options, entries = definition.agents.runtime_options, definition.sandbox.allow_hosts
    listed = _names(entries) if options.allowed_hosts is None else options.allowed_hosts
    wanted = [*(listed if options.allow_network else ()), _host_of(options.adapter_url or "")]
    hosts = [
        host + entry.removeprefix(name)
        for entry, name in zip(entries, _names(entries), strict=True)
        for host in map(str.lower, wanted)
        if _is_covered(host, [name])
    ]
    return definition.model_copy(
        update={"sandbox": definition.sandbox.model_copy(update={"allow_hosts": hosts})}
    )


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        raise Refused("adapter_url is not a URL.") from None


def _names(entries: Sequence[str]) -> list[str]:
    return [entry.partition(":")[0] for entry in entries]


def _is_covered(host: str, patterns: Sequence[str]) -> bool:
    host = host.lower()
    return any(
        host == each or (each.startswith("*.") and host.endswith(each[1:]))
        for each in map(str.lower, patterns)
    )


def _from_root(name: str, value: Any, root: Path | None) -> Any:
    """A caller knows the root by its path on the host."""
    if name in _PATHS and isinstance(value, list):
        return [_from_root("cwd", each, root) for each in value]
    if name == "cwd" and root and isinstance(value, str) and Path(value).is_relative_to(root):
        return str(Path(value).relative_to(root))
    return value


def _place(path: str) -> Path:
    return Path(os.path.normpath(os.path.join(paths.WORKSPACE, path)))


def _is_within(name: str, value: Any, limit: Any) -> bool:
    if name in _PATHS:
        return all(any(_place(path).is_relative_to(_place(folder)) for folder in limit) for path in value)
    if name == "allowed_hosts":
        return all(_is_covered(host, limit) for host in value)
    if name == "allowed_tools":
        return limit == "all" or (value != "all" and set(value) <= set(limit))
    if name == "approval_mode":
        return _STRICTNESS.index(value) >= _STRICTNESS.index(limit)
    return bool(value <= limit if isinstance(limit, (int, float)) else value == limit)
