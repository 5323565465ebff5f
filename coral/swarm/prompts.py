"""What a swarm's agent is given in a turn: the facts for its composer, and the text for its harness."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from coral.plugins.quarters import mode_of
from coral.sandbox.paths import DISCARDED, DRAFTS, PINS, PLUGIN_COMMANDS, PUBLIC, WORKSPACE
from coral.swarm.composing import Composition

if TYPE_CHECKING:
    from coral.swarm.scope import Scope

_PROPOSING = """\
- `coral propose --file FILE --reason TEXT` asks a human to change the swarm itself: its agents and routes.
  Start from `coral definition > /tmp/next.json`. To add an agent, write
  {"definition": ..., "addedAgents": {"ID": "FOLDER with its AGENTS.md"}}. You may propose once a turn.
"""


def plugin_facts(scope: Scope, agent_id: str) -> list[dict[str, Any]]:
    """Of those that are exposed to it. On Main it edits their drafts; in a Fork it reads their pins."""
    return [
        {
            "id": plugin.id,
            "command": plugin.command,
            "mode": mode_of(scope.context, plugin),
            "instructions": scope.pins[plugin.id].prompt,
            "workspace": {
                "id": plugin.id,
                "directory": f"{PINS if scope.id else DRAFTS}/{plugin.id}",
                "activeCommit": plugin.commit,
                "draftCommit": plugin.commit if scope.id else scope.lineage.draft(plugin.id),
                "writable": not scope.id,
            },
        }
        for plugin in scope.swarm.plugins
        if agent_id in plugin.exposed_to
    ]


def swarm_facts(scope: Scope, agent_id: str, plugins: Sequence[dict[str, Any]]) -> dict[str, Any]:
    swarm, stored = scope.swarm, scope.definition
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
        "source": scope.source,
        "scope": scope.label,
        "routes": stored["routes"],
        "agents": agents,
        "plugins": [
            {
                **{key: each[key] for key in ("id", "command", "mode")},
                **{key: each["workspace"][key] for key in ("activeCommit", "draftCommit")},
            }
            for each in plugins
        ],
    }


def turn_text(
    turn_id: str,
    composition: Composition,
    notices: Sequence[str],
    scope: Scope,
    agent_id: str,
    plugins: Sequence[dict[str, Any]],
) -> str:
    swarm = scope.swarm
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
{_plugin_lines(scope, agent_id, plugins)}{"" if scope.id else _PROPOSING}"""
    parts = [f"[{message.role}]\n{message.content}" for message in composition.messages]
    text = "\n\n".join(
        [f'<coral-turn id="{turn_id}">', *parts, *(f"[coral]\n{each}" for each in (*notices, guidance))]
    )
    return text.encode(errors="replace").decode()


def _plugin_lines(scope: Scope, agent_id: str, plugins: Sequence[dict[str, Any]]) -> str:
    lines = []
    for each in plugins:
        place = each["workspace"]
        source = (
            f"Its draft is {place['directory']}, at {place['draftCommit']}"
            if place["writable"]
            else f"Its source is {place['directory']}"
        )
        lines.append(
            f"- `{each['command']}` ({PLUGIN_COMMANDS}/{each['command']}) is the plugin {each['id']}. "
            f"{source}."
        )
    if plugins and not scope.id:
        lines.append(
            "- Commit in a draft to improve a plugin. That runs only once a later turn proposes it as the "
            "plugin's `commit`."
        )
    heard = [edge.plugin for edge in scope.swarm.plugin_ingress if edge.ingress_to == agent_id]
    lines += [
        f"- You get messages from the plugin in {PINS}/{id}."
        for id in heard
        if all(id != each["id"] for each in plugins)
    ]
    return "".join(f"{line}\n" for line in lines)


def left_behind(commit: str, plugin_id: str) -> str:
    if commit == DISCARDED:
        return f"Git could not take the uncommitted work of your last turn, so it was moved to {DISCARDED}."
    if plugin_id:
        return (
            f"Your work on the draft of {plugin_id} was dropped. It is kept in the commit {commit}. To go "
            f"on with it: `cd {DRAFTS}/{plugin_id} && git cherry-pick main..{commit[:12]}`, or rebase it."
        )
    return (
        f"Work of your last turn was dropped. It is kept in the commit {commit}: `git show {commit[:12]}` "
        f"shows it, and `git checkout {commit[:12]} -- .` brings it back."
    )
