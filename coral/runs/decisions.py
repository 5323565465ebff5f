"""What a decision on a Fork must satisfy. The host checks it again as it records one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from coral.errors import Refused
from coral.ledger.lineage import Fork, Lineage
from coral.runs import changes, trials
from coral.text import count

MAX_REASON = 4000


@dataclass(frozen=True)
class Decision:
    fork_id: str
    frontier: int
    human: str
    reason: str = ""
    override: bool = False
    restore_workspaces: bool = False


def check_approval(lineage: Lineage, decision: Decision, running: Mapping[str, int]) -> str | None:
    """Refuses, or returns what the override is for. `running` counts the mail that turns have in hand."""
    state = lineage.state
    with state.lock:
        fork, active = open_fork(lineage, decision), lineage.active()
        source = lineage.source(fork.source_id)
        base = base_of(lineage, fork)
        if base != active.id:
            since = changes.summary(lineage.source(base).definition, active.definition)
            fix = "It must be proposed anew." if source.kind == "proposal" else "Fork it anew."
            raise Refused(
                "\n  ".join(
                    [
                        f"{source.id} was tried against {base}, but {active.id} is active now. What changed "
                        f"since:",
                        *(since or ["only workspaces"]),
                    ]
                )
                + f"\n{fix}"
            )
        if decision.restore_workspaces and source.kind != "revision":
            raise Refused("Workspaces can be restored only with a Fork of a Revision.")
        for agent_id, size in state.mailbox_sizes().items():
            if agent_id not in source.agents and (queued := size - running.get(agent_id, 0)) > 0:
                raise Refused(
                    f"It removes {agent_id}, which has {count(queued, 'message')} queued. Approve it once "
                    f"they have run."
                )
        objection = trials.objection(lineage, fork, trials.results(lineage, fork))
    if objection and not decision.override:
        raise Refused(f"{objection} To approve it all the same, add --override, which is recorded.")
    return objection


def base_of(lineage: Lineage, fork: Fork) -> str:
    """The Revision that must be active for it to be approved."""
    return str(lineage.source(fork.source_id).base) if fork.source_id.startswith("proposal") else fork.base


def open_fork(lineage: Lineage, decision: Decision) -> Fork:
    fork, name = lineage.fork(decision.fork_id), decision.human.removeprefix("human/")
    if not name.strip() or name.strip().lower().startswith("agent/"):
        raise Refused("Only a human can decide, and must give a name.")
    if len(decision.reason) > MAX_REASON:
        raise Refused(f"A reason holds at most {MAX_REASON:,} characters.")
    if fork.baseline_of:
        raise Refused(f"{fork.id} is a throwaway Fork of Main, made for comparison with {fork.baseline_of}.")
    if fork.verdict:
        raise Refused(f"{fork.id} has been {fork.verdict} already.")
    if fork.frontier != decision.frontier:
        raise Refused(
            f"The frontier of {fork.id} is not {decision.frontier}. See what it is now, and what led there: "
            f"coral proposals {fork.id}"
        )
    return fork
