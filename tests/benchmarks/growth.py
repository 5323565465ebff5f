"""Grows a stopped run to a given number of attempts, leaving on disk what real ones would."""

import contextlib
import hashlib
import random
import zlib

from coral.ledger import events
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.report import as_json
from coral.store.repository import GitStore


def _write_object(store, kind, content):
    data = b"%s %d\0%s" % (kind, len(content), content)
    digest = hashlib.sha1(data)
    path = store / "objects" / digest.hexdigest()[:2] / digest.hexdigest()[2:]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(zlib.compress(data, 1))
    return digest


def grow(path, attempts):
    """One long chain of loose commits by agent-1. Returns its last commit."""
    folder, chance = RunFolder(path), random.Random(attempts)
    store = GitStore(folder.public.store)
    with contextlib.closing(Ledger(folder.ledger)) as ledger, ledger.transaction():
        agent = ledger.state.agents()[0]
        head = agent.head
        for number in range(agent.attempts, attempts):
            blob = _write_object(folder.public.store, b"blob", b"grown %d\n" % number)
            tree = _write_object(folder.public.store, b"tree", b"100644 value.txt\0" + blob.digest())
            who = f"agent-1 <agent-1@coral.invalid> {number} +0000"
            text = f"tree {tree.hexdigest()}\nparent {head}\nauthor {who}\ncommitter {who}\n\nGrown\n"
            parent, head = head, _write_object(folder.public.store, b"commit", text.encode()).hexdigest()
            title = f"Try variant {number} with a different schedule"
            ledger.append(
                events.AttemptSubmitted(commit_hash=head, agent_id=agent.id, title=title, parent_hash=parent),
                "agent/agent-1",
            )
            score = chance.random()
            ledger.append(
                events.AttemptGraded(
                    commit_hash=head, score=score, scores={"eval": score}, feedback="All checks passed. " * 4
                ),
                "grader/runtime",
            )
            (folder.public.attempts / f"{head}.json").write_text(as_json(ledger.state.attempt(head)))
            store.set_ref(f"attempts/{head}", head)
    return head


def grow_swarm(path, total):
    """Exchanges between the first two agents."""
    folder = RunFolder(path)
    with contextlib.closing(Ledger(folder.ledger)) as ledger, ledger.transaction():
        heads = ledger.state.heads()
        first, second = list(heads)[:2]
        while (number := ledger.state.last_seq()) < total:
            text = f"Please look into item {number}, and say what you find. " * 4
            cause = ledger.append(
                events.MessageSent.of_text("human/operator", [first], text), "human/operator"
            )
            thread = cause["id"]
            for agent in (first, second):
                turn = events.TurnRecorded(
                    turn_id=f"{number}-{agent}",
                    agent_id=agent,
                    input_event_ids=[cause["id"]],
                    outcome="completed",
                    seconds=1,
                    workspace_commit=heads[agent],
                )
                cause = ledger.append(turn, "agent/runtime", [cause["id"]], correlation=thread)
                if agent == first:
                    message = events.MessageSent.of_text(f"agent/{first}", [second], text)
                    cause = ledger.append(message, f"agent/{first}", [cause["id"]], correlation=thread)
