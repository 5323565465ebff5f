"""The events that are worth a line on the operator's terminal."""

from __future__ import annotations

from coral.ledger import events, harness_events, swarm_events
from coral.ledger.chain import Envelope, scope_of
from coral.ledger.state import State
from coral.runs import report
from coral.runs.naming import short
from coral.text import format_duration, one_line


def describe(state: State, event: events.Event, envelope: Envelope) -> str | None:
    line = _of_any_run(state, event) or ("swarmRevision" in envelope and _of_swarm(event, envelope["actor"]))
    place = f"[{short(scope)}] " if (scope := scope_of(envelope)) else ""
    return place + line if line else None


def _of_swarm(event: events.Event, actor: str) -> str | None:
    who = one_line(actor.removeprefix("agent/"))
    if isinstance(event, events.MessageSent):
        text = " ".join(str(part.get("text") or part.get("type", "")) for part in event.content)
        return f"{who} -> {', '.join(event.recipients)}: {one_line(text, 200)}"
    if isinstance(event, events.TurnRecorded) and event.composer_fault:
        return f"{event.agent_id} has a broken composer: {one_line(event.composer_fault, 200)}"
    if isinstance(event, events.TurnRecorded) and event.reached_limit:
        return f"{event.agent_id} was refused a message: the exchange has reached its limit (max_deliveries)"
    if isinstance(event, events.TurnRecorded):
        return f"{event.agent_id}: a turn was {event.outcome} after {format_duration(event.seconds)}"
    if isinstance(event, swarm_events.WorkspaceCommitted):
        return f"{who} committed {event.commit[: report.SHORT]}: {one_line(event.message)}"
    if isinstance(event, swarm_events.PluginCommitted):
        return f"{who} committed to the draft of {event.plugin_id}: {one_line(event.message)}"
    if isinstance(event, swarm_events.RevisionProposed):
        return f"{who} made a Proposal. Review it with: coral proposals {short(event.proposal_id)}"
    if isinstance(event, swarm_events.ForkTested):
        return f"has run its tests. Review it with: coral proposals {short(event.fork_id)}"
    if isinstance(event, swarm_events.DecisionRecorded) and event.fork_id:
        return f"{who} {event.verdict} {short(event.fork_id)}"
    if isinstance(event, swarm_events.RevisionActivated):
        return f"{short(event.revision.id)} is active"
    return None


def _of_any_run(state: State, event: events.Event) -> str | None:
    if isinstance(event, events.AttemptGraded):
        attempt = state.find_attempt(event.commit_hash)
        result = f"{report.score_text(attempt)} {report.status_text(attempt)}"
        return f"{attempt.agent_id} {attempt.commit_hash[: report.SHORT]} {result}: {one_line(attempt.title)}"
    if isinstance(event, events.HoldoutGraded):
        result = report.result_text(event.result.model_dump(by_alias=True))
        return f"{event.result.commit_hash[: report.SHORT]} scores {result} on what was held out"
    if isinstance(event, events.AttemptInvalidated):
        return f"{event.commit_hash[: report.SHORT]} is invalidated: {one_line(event.reason, 200)}"
    if isinstance(event, events.TurnRecorded) and event.failure:
        return f"{event.agent_id} failed a turn: {one_line(event.failure, 200)}"
    if isinstance(event, events.SandboxStopped):
        return f"{event.agent_id} gets a new sandbox: {one_line(event.detail, 200)}"
    if isinstance(event, events.Migrated):
        return f"{event.agent_id} moved from {event.origin} to {event.island}"
    if isinstance(event, events.PackagesChosen):
        return (
            f"{event.agent_id} now has these added packages: "
            f"{one_line(' '.join(event.installed), 200) or 'none'}"
        )
    if isinstance(event, events.AgentPaused):
        return f"{event.agent_id} keeps crashing, and is paused for {format_duration(event.seconds)}"
    if isinstance(event, harness_events.ToolRequested) and event.call_id in (
        c["id"] for c in state.waiting_calls()
    ):
        return f"{event.agent_id} asks to call {event.tool}. See it with `coral calls`, as {event.call_id}"
    if isinstance(event, harness_events.ToolDecided) and not event.allowed:
        return f"The tool call {event.call_id} was denied: {one_line(event.reason, 200)}"
    if isinstance(event, events.ConnectionRefused):
        return f"{event.agent_id} was refused {event.target}: {event.reason}"
    return None
