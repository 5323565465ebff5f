"""How a Fork did in its tests. It is derived from the Fork's events, and never stored."""

from __future__ import annotations

from typing import Any

from coral.ledger.lineage import Fork, Lineage

_TURN = "agent.turn.recorded"


def thread_of_test(fork_id: str, test: dict[str, Any], definition: dict[str, Any]) -> str:
    """A test of the active Revision's may have the same id as a different one of the Fork's own."""
    clashes = any(own["id"] == test["id"] and own != test for own in definition["tests"])
    return f"{fork_id}{'+active' * clashes}/{test['id']}"


def results(lineage: Lineage, fork: Fork) -> list[dict[str, Any]]:
    definition = lineage.source(fork.source_id).definition
    return [_result(lineage, test, thread_of_test(fork.id, test, definition)) for test in definition["tests"]]


def objection(lineage: Lineage, fork: Fork, tests: list[dict[str, Any]]) -> str | None:
    """Why approving it takes an override."""
    if failed := [test["id"] for test in tests if test["status"] == "failed"]:
        return f"It failed these tests: {', '.join(failed)}."
    if not fork.tested or any(test["status"] != "passed" for test in tests):
        return "Its tests have not all run."
    if spoiled := [test["id"] for test in tests if test["failedTurns"]]:
        return f"A turn failed in these tests: {', '.join(spoiled)}."
    if lineage.state.within(fork.id).mailbox_sizes(lineage.at):
        return "It has messages that have not run."
    scored = score(lineage, fork)
    return (
        f"The grader gave it no score ({scored['failure']})." if scored and scored["score"] is None else None
    )


def score(lineage: Lineage, fork: Fork) -> dict[str, Any] | None:
    if not fork.graded:
        return None
    graded = lineage.data(fork.graded)
    return {**graded["result"], "spent": graded["spent"], "gradedBy": graded["gradedBy"]}


def _result(lineage: Lineage, test: dict[str, Any], thread: str) -> dict[str, Any]:
    happened = lineage.state.events_about(f"thread/{thread}", last=lineage.at)
    turns = [event["data"] for event in happened if event["type"] == _TURN]
    spoiled = {turn["turnId"] for turn in turns if turn["outcome"] != "completed"}
    # What descends from the inputs by way of completed turns alone.
    sound, expected, found = set(), test["expect"]["eventType"], None
    for event in happened:
        if event["actor"].startswith("test/"):
            sound.add(event["id"])
        elif sound.intersection(event["causation"]) and event["data"].get("turnId") not in spoiled:
            sound.add(event["id"])
            found = found or (event["id"] if event["type"] == expected else None)
    waiting = lineage.deliveries(thread) - sum(
        len(turn["inputEventIds"]) for turn in turns if turn["consumed"]
    )
    if not happened:
        status, why = "unrun", ""
    elif any(turn.get("reachedLimit") for turn in turns):
        status, why = "failed", "its messages reached the limit on deliveries"
    elif waiting:
        status, why = "running", ""
    else:
        status, why = ("passed", "") if found else ("failed", f"no completed turn led to {expected}")
    problems = [
        f"{turn['agentId']}: {text}"
        for turn in turns
        for text in (turn["failure"], turn.get("composerFault"))
        if text
    ]
    return {
        "id": test["id"],
        "status": status,
        "why": why,
        "expects": expected,
        "evidence": found,
        "thread": thread,
        "turns": len(turns),
        "failedTurns": sum(turn["outcome"] == "failed" for turn in turns),
        "problems": list(dict.fromkeys(problems)),
    }
