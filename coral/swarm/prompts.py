"""What a swarm's agent is given in a turn: the facts for its composer, and the text for its harness."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from coral.blueprint.swarm import Swarm
from coral.sandbox.paths import DISCARDED, PUBLIC, WORKSPACE
from coral.swarm.composing import Composition

_PROPOSING = """\
- `coral propose --file FILE --reason TEXT` asks a human to change the swarm itself: its agents and routes.
  Start from `coral definition > /tmp/next.json`. To add an agent, write
  {"definition": ..., "addedAgents": {"ID": "FOLDER with its AGENTS.md"}}. You may propose once a turn.
"""


def swarm_facts(swarm: Swarm, agent_id: str, source: dict[str, str], scope: dict[str, str]) -> dict[str, Any]:
    stored = swarm.stored()
    agents = [
        {
            **entry,
            "self": entry["id"] == agent_id,
            "receives": swarm.receives(entry["id"]),
            "sendsTo": swarm.sends_to(entry["id"]),
            "receivesFromPlugins": [e.plugin for e in swarm.plugin_ingress if e.ingress_to == entry["id"]],
        }
        for entry in stored["agents"]
    ]
    return {
        "self": agent_id,
        "source": source,
        "scope": scope,
        "routes": stored["routes"],
        "agents": agents,
        "plugins": [],
    }


def turn_text(
    turn_id: str, composition: Composition, notices: Sequence[str], swarm: Swarm, agent_id: str, in_fork: bool
) -> str:
    if composition.fault:
        stand_in = f"that of the commit {composition.commit[:12]}" if composition.commit else "coral's own"
        notices = [
            *notices,
            f"Your composer is broken, so {stand_in} made this prompt: {composition.fault}. Fix it, and "
            f"commit.",
        ]
    peers = ", ".join(f"{PUBLIC}/heads/{agent.id}" for agent in swarm.agents if agent.id != agent_id)
    routes = ", ".join(swarm.sends_to(agent_id))
    guidance = f"""\
You are {agent_id}, an agent of a swarm. Nobody reads your final answer, so act through commits and commands.
- Your workspace is the Git repository {WORKSPACE}. What you commit there is yours from the next turn on: your
  instructions, memory, skills and composer (context.py or context.ts). Add commits on top of HEAD, with no
  merge, amend or reset. When the turn ends, uncommitted changes are dropped and your processes are killed.
- Your peers' workspaces, read-only: {peers or "none"}.
- `coral send --to AGENT --text TEXT` (/opt/coral/bin/coral) sends a message when this turn ends. You can
  send to: {routes or "nobody"}. Send nothing just to acknowledge.
- `coral review --agent self|AGENT|all --recent --number 10` lists events. `coral review --event ID` prints
  one, and `coral review --turn ID` what was said and run in a turn.
{"" if in_fork else _PROPOSING}"""
    parts = [f"[{message.role}]\n{message.content}" for message in composition.messages]
    text = "\n\n".join(
        [f'<coral-turn id="{turn_id}">', *parts, *(f"[coral]\n{each}" for each in (*notices, guidance))]
    )
    return text.encode(errors="replace").decode()


def left_behind(commit: str) -> str:
    if commit == DISCARDED:
        return f"Git could not take the uncommitted work of your last turn, so it was moved to {DISCARDED}."
    return (
        f"Work of your last turn was dropped. It is kept in the commit {commit}: `git show {commit[:12]}` "
        f"shows it, and `git checkout {commit[:12]} -- .` brings it back."
    )
