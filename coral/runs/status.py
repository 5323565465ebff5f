"""A run's state at a glance, now or at a past event."""

from __future__ import annotations

import contextlib
import time
from datetime import datetime
from typing import Any

from coral.errors import Refused
from coral.ledger.state import State
from coral.runs.folder import RunFolder


def status_of(folder: RunFolder, state: State, activity: dict[str, Any] | None) -> dict[str, Any]:
    """`activity` is what only a live host knows: each agent's state, and the commits being graded."""
    with state.lock:
        run, agents, mail, pending = state.run(), state.agents(), state.mailbox_sizes(), state.pending()
        best, seed, refusals = state.best(), state.attempt(run.seed), state.refusals()
    seconds = run.seconds
    if run.started_at:
        seconds += unrecorded_seconds(folder, run.started_at, live=activity is not None)
    running = (activity or {}).get("running", {})
    live = "standby" if activity and activity.get("standby") else "running"
    at_rest = "archived" if folder.manifest.exists() else "stopped" if run.stop_reason else "interrupted"
    return {
        "run": str(folder.path),
        "id": run.id,
        "task": run.definition["task"]["name"],
        "created_at": run.created_at,
        "state": live if activity else at_rest,
        "stop_reason": run.stop_reason,
        "stop_detail": run.stop_detail,
        "seconds": round(seconds, 3),
        "attempts": sum(agent.attempts for agent in agents),
        "real_attempts": sum(agent.real_attempts for agent in agents),
        "spent": vars(state.spending("run")),
        "caps": run.caps,
        "seed": seed and vars(seed),
        "best": best and vars(best),
        "holdout": best and state.data_of(best.commit_hash, "holdout"),
        "regrading": len(state.commits_where("stale")),
        "agents": [
            {
                **vars(agent),
                "spent": vars(state.spending(f"agent/{agent.id}")),
                "mail": mail.get(agent.id, 0),
                # The host may still list a turn whose record has already taken its mail.
                "running": min(running.get(agent.id, 0), mail.get(agent.id, 0)),
                "state": activity["agents"].get(agent.id, "starting") if activity else "stopped",
            }
            for agent in agents
        ],
        "queue": [
            {**vars(attempt), "grading": bool(activity and attempt.commit_hash in activity["grading"])}
            for attempt in pending
        ],
        "refused": [dict(zip(("agent_id", "target", "reason"), row, strict=True)) for row in refusals],
        "waiting_calls": state.waiting_calls() if activity else [],
        **({"harness": _harness(folder, state)} if state.harness() else {}),
        **({"swarm": _swarm(state, activity or {})} if run.revision else {}),
    }


def _harness(folder: RunFolder, state: State) -> object:
    from coral.runs.served import summary

    return summary(folder, state)


def _swarm(state: State, activity: dict[str, Any]) -> dict[str, Any]:
    from coral.ledger.lineage import Lineage
    from coral.runs.evolution import swarm_status

    with state.lock:
        live = {
            "draining": activity.get("draining", False),
            "runningForks": activity.get("forks", {}),
            "testingForks": activity.get("testing", []),
            "runningPlugins": activity.get("plugins", {}),
        }
        return swarm_status(Lineage(state)) | live


def unrecorded_seconds(folder: RunFolder, started_at: str, *, live: bool) -> float:
    """How long the current host has run. It touches its lock as it goes, so a killed one is timed too."""
    until = time.time() if live else folder.lock_file.stat().st_mtime
    return max(0.0, until - datetime.fromisoformat(started_at).timestamp())


def status_at(folder: RunFolder, state: State, seq: int) -> dict[str, Any]:
    """Just after that event. A swarm's tables keep their past; a task's are replayed."""
    if not (event := state.event(seq)):
        raise Refused(f"There is no event {seq}. The last is {state.last_seq()}.")
    moment = {"at": seq, "state": "past", "stop_detail": event["recordedAt"]}
    if not state.revision_id():
        from coral.ledger.replay import state_at

        with contextlib.closing(state_at(folder.ledger, seq)) as past:
            status = status_of(folder, past, None)
        return status | moment | {"seconds": None, "agents": [{**a, "state": "-"} for a in status["agents"]]}
    from coral.ledger.lineage import Lineage
    from coral.runs.evolution import swarm_status

    lineage, run = Lineage(state, seq), state.run()
    deployed = bool(lineage.sources("revision", 1))
    swarm = (
        swarm_status(lineage)
        if deployed
        else {"revision": None, "definition": {"agents": [], "routes": []}, "proposals": [], "forks": []}
    )
    mail = state.mailbox_sizes(seq)
    agents = [
        {"id": id, "head": lineage.head(id), "turns": lineage.turns(id), "mail": mail.get(id, 0)}
        for id in (agent["id"] for agent in swarm["definition"]["agents"])
    ]
    return {
        "run": str(folder.path),
        "id": run.id,
        "task": run.definition["task"]["name"],
        **moment,
        "agents": agents,
        "swarm": swarm,
    }
