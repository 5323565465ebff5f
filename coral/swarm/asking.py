"""The grants that a swarm's definition needs, and its active Revision does not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from coral.blueprint.definition import Definition
from coral.blueprint.grants import Request, requests_of
from coral.blueprint.loader import stored_definition
from coral.blueprint.origins import Origins
from coral.blueprint.swarm import Swarm
from coral.ledger import events
from coral.ledger.lineage import Lineage, Source
from coral.settings import Settings


def new_requests(lineage: Lineage, swarm: dict[str, Any], settings: Settings) -> dict[str, str]:
    """By name, with the purpose of each."""
    run = stored_definition(lineage.state.run().definition)
    wanted, held = (_requests(run, each, settings) for each in (swarm, lineage.active().definition))
    return {name: purpose for name, purpose in wanted.items() if name not in held}


def still_to_grant(lineage: Lineage, source: Source, settings: Settings) -> dict[str, str]:
    """A grant holds for later Forks of the same source, and for no other."""
    granted = lineage.state.grants() if lineage.forks(source.id, 1) else {}
    return {
        name: why
        for name, why in new_requests(lineage, source.definition, settings).items()
        if (f"{source.id} {name}" if is_plugin_key(name) else name) not in granted
    }


def grant_changes(lineage: Lineage, source: Source, settings: Settings) -> Iterator[events.Event]:
    """At its approval, plugins' keys that were granted for it begin, and those that it drops end."""
    granted = lineage.state.grants()
    wanted = _requests(stored_definition(lineage.state.run().definition), source.definition, settings)
    for name in wanted:
        if how := granted.get(f"{source.id} {name}"):
            yield events.Granted.model_validate({"request": name, "how": how})
    yield from (
        events.GrantEnded(request=name) for name in granted if is_plugin_key(name) and name not in wanted
    )


def is_plugin_key(name: str) -> bool:
    return Request.named(name, "").is_optional


def _requests(run: Definition, swarm: dict[str, Any], settings: Settings) -> dict[str, str]:
    definition = run.with_swarm(Swarm.model_validate(swarm))
    return {request.name: request.purpose for request in requests_of(definition, Origins(""), settings, None)}
