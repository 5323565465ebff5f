"""How one definition of a swarm differs from another, and what Main has done since a Fork's source."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from coral.ledger.lineage import Fork, Lineage
from coral.text import one_line

if TYPE_CHECKING:
    from coral.store.chains import Link
    from coral.store.repository import GitStore

_Definition = dict[str, Any]


def summary(before: _Definition, after: _Definition) -> list[str]:
    """One line a change. `diff` has the whole of each."""
    old, new = _parts(before), _parts(after)
    lines = [f"removes {name}" for name in old if name not in new]
    for name, value in new.items():
        if name not in old:
            lines.append(f"adds {name}")
        elif value != old[name]:
            lines.append(f"changes {name}{_keys_changed(old[name], value)}")
    return [one_line(line, 300) for line in lines]


def diff(before: _Definition, after: _Definition) -> str:
    old, new = (json.dumps(each, indent=2, ensure_ascii=False).split("\n") for each in (before, after))
    return "\n".join(difflib.unified_diff(old, new, "before/definition", "after/definition", lineterm=""))


def later_on_main(lineage: Lineage, store: GitStore, fork: Fork) -> Iterator[tuple[str, list[Link]]]:
    """Each agent that has commits on Main which the Fork's source has not, with those."""
    from coral.store.chains import lacking

    source, active = lineage.source(fork.source_id), lineage.active()
    for agent_id, agent in source.agents.items():
        # One that a rollback brings back has later commits too. A new one has only its name in common.
        known = agent_id in active.agents or source.kind == "revision"
        if (
            known
            and (now := lineage.state.agent(agent_id)).root == agent["root"]
            and now.head != agent["head"]
        ):
            yield from ((agent_id, links) for links in [lacking(store, agent["head"], now.head)] if links)


def _parts(definition: _Definition) -> dict[str, Any]:
    parts = {
        f"the {kind[:-1]} {entry['id']}": entry
        for kind in ("agents", "plugins", "tests")
        for entry in definition[kind]
    }
    parts |= {f"the route {route['from']} -> {route['to']}": None for route in definition["routes"]}
    parts |= {
        f"the ingress {edge['plugin']} -> {edge['ingressTo']}": None for edge in definition["pluginIngress"]
    }
    parts |= {f"sandbox.{key}": value for key, value in definition.get("sandbox", {}).items()}
    return parts | {
        name: definition[key]
        for key, name in (("grader", "the grader"), ("research", "web research"))
        if key in definition
    }


def _keys_changed(old: Any, new: Any) -> str:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return f": {_value(old)} to {_value(new)}"
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    plain = [
        key for key in changed if not any(isinstance(each.get(key), (dict, list)) for each in (old, new))
    ]
    return ": " + ", ".join(
        f"{key} {_value(old.get(key))} to {_value(new.get(key))}" if key in plain else key for key in changed
    )


def _value(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)
