"""A swarm's Revisions, Proposals and Forks as plain data, and the review that comes before a decision."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from coral.ledger.lineage import Fork, Lineage, Source
from coral.runs import changes, trials
from coral.runs.decisions import base_of
from coral.runs.folder import RunFolder

_WAITING = 20


def overview(lineage: Lineage, count: int = -1) -> dict[str, Any]:
    """The latest of each kind, newest first."""
    active = lineage.active().id
    return {
        "active": active,
        **{
            f"{kind}s": [source_facts(lineage, each, active) for each in lineage.sources(kind, count)]
            for kind in ("revision", "proposal")
        },
        "forks": [fork_facts(lineage, fork) for fork in lineage.forks(count=count)],
    }


def source_facts(lineage: Lineage, source: Source, active: str) -> dict[str, Any]:
    forks = lineage.forks(source.id)
    if source.kind == "revision":
        status = "active" if source.id == active else "past"
    elif any(fork.verdict == "approved" for fork in forks):
        status = "approved"
    elif forks and all(fork.verdict for fork in forks):
        status = "denied"
    else:
        status = "open" if source.base == active else "stale"
    return {
        f"{source.kind}Id": source.id,
        "id": source.id,
        "kind": source.kind,
        "seq": source.seq,
        "status": status,
        "base": source.base,
        "author": source.author,
        "reason": source.reason,
        "recordedAt": source.recorded_at,
        "fromFork": source.fork_id,
        "changes": changes.summary(lineage.source(source.base).definition, source.definition)
        if source.base
        else [],
        "requests": lineage.data(source.seq).get("requests", {}),
        "forks": [fork.id for fork in forks],
    }


def fork_facts(lineage: Lineage, fork: Fork) -> dict[str, Any]:
    baseline = lineage.baseline(fork.id)
    direction = lineage.source(fork.base).definition.get("grader", {}).get("direction", "maximize")
    decision = lineage.state.event(fork.decided) if fork.decided else None
    return {
        "forkId": fork.id,
        "frontier": fork.frontier,
        "seq": fork.seq,
        "sourceId": fork.source_id,
        "status": fork.verdict or "open",
        "stale": not fork.verdict and base_of(lineage, fork) != lineage.active().id,
        "tested": bool(fork.tested),
        "tests": (tests := trials.results(lineage, fork)),
        "objection": trials.objection(lineage, fork, tests),
        "spent": vars(lineage.state.spending(fork.id)),
        "comparison": baseline
        and {
            "fork": trials.score(lineage, fork),
            "main": trials.score(lineage, baseline),
            "baselineId": baseline.id,
            "direction": direction,
        },
        "decision": decision and {"by": decision["actor"], **decision["data"]},
    }


def review(
    folder: RunFolder, lineage: Lineage, record_id: str, *, diffs: bool = True, path: str | None = None
) -> dict[str, Any]:
    """All that a human should see of a Proposal, a Revision or a Fork."""
    from coral.runs.stores import store_of

    store = store_of(folder)
    with lineage.state.lock:
        found = lineage.find(record_id, "proposal", "revision", "fork")
        fork = lineage.fork(found) if found.startswith("fork_") else None
        if fork and fork.baseline_of:  # A throwaway Fork of Main is a part of the other's review.
            fork = lineage.fork(fork.baseline_of)
        source, active = lineage.source(fork.source_id if fork else found), lineage.active()
        # A Fork of a Revision is a rollback, and is set against the Revision that it would replace.
        base_id = fork.base if fork and source.kind == "revision" else source.base
        base = lineage.source(base_id) if base_id else None
        before = (
            base.definition
            if base
            else {name: [] for name, value in source.definition.items() if isinstance(value, list)}
        )
        facts = source_facts(lineage, source, active.id)
        undecided = not fork.verdict if fork else facts["status"] == "stale"
        stale = bool(base and undecided and base.id != active.id)
        result = {
            **facts,
            "base": base_id,
            "requests": lineage.data(fork.seq)["requests"] if fork and not stale else facts["requests"],
            "changedSince": (changes.summary(before, active.definition) or ["only workspaces"])
            if stale
            else None,
            "changes": changes.summary(before, source.definition),
            "definition": source.definition,
            "definitionDiff": changes.diff(before, source.definition),
            "workspaces": (workspaces := list(_workspaces(lineage, source, base, fork))),
            "fork": fork and fork_facts(lineage, fork),
            "forks": [fork_facts(lineage, each) for each in lineage.forks(source.id)],
        }
    for agent_id, later in changes.later_on_main(lineage, store, fork) if fork and not fork.verdict else ():
        commits = [{"commit": link.commit, "message": link.message} for link in later]
        ends = {"base": next(iter(later[0].parents), None), "head": later[-1].commit}
        workspaces.append({"agentId": agent_id, "kind": "later", **ends, "commits": commits})
    for change in workspaces if diffs else ():
        holder = store_of(folder, fork.id) if fork and change["kind"] == "fork" else store
        change["diff"] = holder.diff(change["base"], change["head"], path)
    return result


def _workspaces(
    lineage: Lineage, source: Source, base: Source | None, fork: Fork | None
) -> Iterator[dict[str, Any]]:
    def change(agent_id: str, kind: str, start: str | None, end: str) -> Iterator[dict[str, Any]]:
        if start != end:
            commits = [
                {"commit": c.commit_hash, "message": c.message} for c in lineage.commits(agent_id, end, start)
            ]
            yield {"agentId": agent_id, "kind": kind, "base": start, "head": end, "commits": commits}

    for plugin_id, pin in source.pins.items():
        yield from change(f"plugin/{plugin_id}", "plugin", base.pins.get(plugin_id) if base else None, pin)
    for agent_id, head in source.heads.items():
        if not base or base.agents.get(agent_id, {}).get("root") != source.agents[agent_id]["root"]:
            yield from change(agent_id, "seed", None, head)
        elif not (fork and source.kind == "revision"):
            yield from change(agent_id, "source", base.heads[agent_id], head)
        if fork:
            yield from change(agent_id, "fork", head, lineage.head(agent_id, fork.id))


def commit_facts(
    folder: RunFolder, lineage: Lineage, prefix: str, *, diff: bool, path: str | None
) -> dict[str, Any]:
    from coral.runs.stores import locate
    from coral.store import chains

    store, commit = locate(folder, prefix)
    (link,), known = chains.between(store, None, commit, 1), lineage.commit(commit)
    parent = next(iter(link.parents), None)
    return {
        "commit": commit,
        "parentCommit": parent,
        "message": link.message,
        "agentId": known and known.agent_id,
        "forkId": (known and known.scope) or None,
        "eventId": known and known.event_id,
        **({"diff": store.diff(parent, commit, path)} if diff else {}),
    }


def plugin_facts(lineage: Lineage, plugin: dict[str, Any], count: int) -> dict[str, Any]:
    name, draft, active = f"plugin/{plugin['id']}", lineage.draft(plugin["id"]), lineage.active()
    happened = lineage.state.events_about(name, "", count=5 * count, newest=True)
    return {
        **plugin,
        "ingressTo": [
            edge["ingressTo"] for edge in active.definition["pluginIngress"] if edge["plugin"] == plugin["id"]
        ],
        "draftCommit": draft,
        "lineage": [
            {"commit": each.commit_hash, "message": each.message, "eventId": each.event_id}
            for each in reversed(lineage.commits(name, draft, count=count))
        ],
        "setAside": [
            {
                "commit": event["data"]["discardedCommit"],
                "agentId": event["data"]["agentId"],
                "eventId": event["id"],
            }
            for event in reversed(happened)
            if event["type"] == "plugin.workspace.restored" and "discardedCommit" in event["data"]
        ][:count],
    }


def swarm_status(lineage: Lineage) -> dict[str, Any]:
    active = lineage.active()
    proposals, forks = lineage.open_proposals(active), lineage.open_forks()
    return {
        "revision": active.id,
        "definition": active.definition,
        "proposals": [source_facts(lineage, lineage.source(id), active.id) for id in proposals[:_WAITING]],
        "forks": [fork_facts(lineage, lineage.fork(id)) for id in forks[:_WAITING]],
        "moreProposals": len(proposals[_WAITING:]),
        "moreForks": len(forks[_WAITING:]),
    }
