"""Regrading and invalidating. Both add events, so the earlier results stay in the ledger."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from coral.context import RunContext
from coral.durable import sync
from coral.errors import Refused
from coral.grading.grader import Grader
from coral.grading.queue import ACTOR, record
from coral.grading.runner import Cancelled
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.attempt_reducer import INVALIDATED
from coral.progress import Progress
from coral.research import prompts
from coral.research.agenda import Agenda
from coral.runs.folder import RunFolder
from coral.text import count

MAX_REASON = 2000
_NEXT = "next-grader-"


def checked_reason(reason: str) -> str:
    if not reason.strip() or len(reason) > MAX_REASON:
        raise Refused(f"A reason needs some text, and at most {MAX_REASON:,} characters.")
    return reason.strip().encode(errors="replace").decode()


def invalidate(context: RunContext, agenda: Agenda, prefixes: Sequence[str], reason: str) -> list[str]:
    state, reason = context.state, checked_reason(reason)
    with context.ledger.transaction():
        attempts = {each.commit_hash: each for each in map(state.find_attempt, prefixes)}
        for commit, attempt in attempts.items():
            objections = {"pending": "has no result yet", INVALIDATED: "is invalidated already"}
            if why := "is the seed" if commit == context.seed else objections.get(attempt.status):
                raise Refused(f"{commit[:12]} {why}.")
            # Only those who could see it are told. That comes first, since an archive ends with no message.
            agenda.correct(context.scopes.peers(attempt.agent_id), prompts.invalidated(attempt, reason))
            context.ledger.append(events.AttemptInvalidated(commit_hash=commit, reason=reason), operator())
    return list(attempts)


def finish_regrade(context: RunContext, grader: Grader, agenda: Agenda, progress: Progress) -> None:
    """Does nothing unless one was ordered. The seed goes first, since it shows if scores can be forged."""
    state = context.state
    if not (ordered := state.event(state.run().regrade or 0)):
        return
    stale = state.commits_where("stale")
    progress.step(f"Regrading {count(len(stale), 'commit')}")

    def regrade(commit: str) -> None:
        graded = grader.grade(state.as_submitted(commit))
        if context.ending.haste:
            raise Cancelled
        record(context, graded, events.AttemptRegraded, [ordered["id"]])
        progress.detail(commit[:12])
        grader.tidy()

    workers = ThreadPoolExecutor(context.definition.grader.parallel.max_workers)
    try:
        for batch in ([c for c in stale if c == context.seed], [c for c in stale if c != context.seed]):
            list(workers.map(regrade, batch))
    except BaseException as error:
        grader.close()
        if isinstance(error, Cancelled):
            raise context.ending.error or Refused(
                "The regrade was cut short. `coral resume` goes on."
            ) from None
        raise
    finally:
        workers.shutdown(cancel_futures=True)
    with context.ledger.transaction():
        agenda.correct(None, prompts.regraded(ordered["data"]["reason"]))
        context.ledger.append(events.RegradeFinished(), ACTOR, [ordered["id"]])


def order_with_grader(context: RunContext, staged: Path, order: events.RegradeOrdered) -> None:
    """Call it last in a transaction, and then `settle_grader`. The event decides which grader stands."""
    for path in staged.rglob("*"):
        if not path.is_symlink():
            sync(path)
    staged.rename(context.folder.path / f"{_NEXT}{context.state.last_seq() + 1}")
    sync(context.folder.path)
    context.ledger.append(order, operator())


def settle_grader(context: RunContext) -> None:
    """Puts a new grader in place, and keeps the one before it. After a kill, call it before any event."""
    for path in context.folder.path.glob(f"{_NEXT}*"):
        if (seq := path.name.removeprefix(_NEXT)) == str(context.state.run().regrade):
            (former := context.folder.path / "former" / seq).mkdir(parents=True, exist_ok=True)
            for new, current in zip(RunFolder(path).of_grader, context.folder.of_grader, strict=True):
                if new.exists():
                    if current.exists():
                        current.rename(former / current.name)
                    new.rename(current)
        shutil.rmtree(path)
