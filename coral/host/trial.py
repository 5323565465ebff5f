"""Whether a runtime or a binding would work with the operator's keys. No agent is started."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from urllib3.exceptions import HTTPError

from coral.blueprint.bindings import Binding
from coral.blueprint.definition import Definition
from coral.blueprint.origins import Origins
from coral.blueprint.team import check_team, harnesses_of
from coral.errors import CoralError
from coral.gateway.upstreams import Upstream
from coral.harnesses import HARNESSES
from coral.host.readiness import check_environment
from coral.text import one_line


def survey() -> Iterator[tuple[str, str, str]]:
    for name, harness in HARNESSES.items():
        if harness.install:
            yield name, harness.default_model, fault_of(Binding(runtime=name), 0) or "yes"


def fault_of(binding: Binding, patience: float) -> str | None:
    """With any patience, its model is asked a question."""
    agents = binding.assignment()
    task = {"name": "Trial", "description": "None."}
    definition = Definition.model_validate(
        {"task": task, "agents": agents.model_dump(), "run": {"stop": {"max_seconds": 1}}}
    )
    try:
        check_team(definition, Origins("The binding"))
        check_environment(definition)
    except CoralError as error:
        return str(error)
    if (role := agents.runtime_options.role_file) and not Path(role).is_file():
        return f"There is no file {role}."
    (harness,) = harnesses_of(definition).values()
    return _ask(harness.provider, harness.models[0], patience) if patience and harness.provider else None


def _ask(provider: str, model: str, patience: float) -> str | None:
    path, limit = (
        ("messages", "max_tokens")
        if provider == "anthropic"
        else ("chat/completions", "max_completion_tokens")
    )
    body = {"model": model, limit: 16, "messages": [{"role": "user", "content": "Say hello."}]}
    upstream = Upstream(provider)
    try:
        response = upstream.post(f"/v1/{path}", {}, json.dumps(body).encode(), seconds=patience)
        said = upstream.redact(response.read(2000)).decode(errors="replace") * (response.status != 401)
    except HTTPError as error:
        return f"{upstream.url} did not answer: {one_line(str(error), 200)}"
    return (
        None
        if response.status == 200
        else f"{upstream.url} answered {response.status}. {one_line(said, 200)}"
    )
