"""The live view of a run: leaderboard, agents and queue."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from coral.cli.status_text import agent_table, spending_text, waiting_text
from coral.host.host import Host
from coral.runs import report
from coral.text import count, format_duration, one_line
from coral.types import Attempt

_LEADERS = 5
_QUEUED = 4
_FRAME_LINES = 12
_QUICKEST_SECONDS = 0.25
_CLOCK_SECONDS = 1


@contextlib.contextmanager
def live_view(host: Host) -> Iterator[None]:
    changed, finished = threading.Event(), threading.Event()
    host.context.ledger.listen(lambda *_: changed.set())
    console = Console(stderr=True)

    def redraw(live: Live) -> None:
        with contextlib.suppress(OSError):  # The terminal may go away while the run stops.
            while not finished.is_set():
                changed.clear()
                live.update(_render(host, console.height), refresh=True)
                finished.wait(_QUICKEST_SECONDS)
                changed.wait(_CLOCK_SECONDS - _QUICKEST_SECONDS)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        thread = host.context.spawn(redraw, live)
        try:
            yield
        finally:
            finished.set()
            changed.set()
            thread.join()


def _render(host: Host, height: int) -> Text:
    status, ending = host.status(), host.context.ending
    leaders = [
        attempt for attempt in host.context.state.attempts(count=_LEADERS) if attempt.score is not None
    ]
    seed = report.score_text(Attempt(**status["seed"]))
    queue = [_queue_line(Attempt.from_dict(item), item["grading"]) for item in status["queue"]]
    # On a short screen, the leaderboard and the queue make room for the agents.
    spare = height - _FRAME_LINES - len(status["agents"])
    queued = min(max(spare - _LEADERS, 1), _QUEUED)
    leaders = leaders[: max(spare - queued, 1)]
    room = max(height - _FRAME_LINES - queued - max(len(leaders), 1), 3)
    agents = agent_table(status["agents"], report.caveats(leaders[0]) if leaders else []).splitlines()
    sections = {
        "Leaderboard": report.attempt_table(leaders).splitlines() if leaders else ["No score yet."],
        "Agents": _at_most(agents, room + 1, "agent"),
        "Queue": _at_most(queue, queued, "attempt") or ["Empty."],
    }
    text = Text(no_wrap=True, overflow="ellipsis")
    text.append(f"\n{one_line(status['task'])}", "bold")
    text.append(
        f"   {format_duration(status['seconds'])}   {count(status['attempts'], 'attempt')}   seed {seed}"
    )
    text.append(f"   {spending_text(status)}\n")
    for title, lines in sections.items():
        text.append(f"\n{title}\n", "bold cyan")
        for number, line in enumerate(lines):
            is_best = title == "Leaderboard" and number == 1
            text.append(
                line + "\n", "green" if is_best else "dim" if number == 0 and title != "Queue" else ""
            )
    if waiting := waiting_text(status):
        text.append(f"\nWaiting: {waiting}", "yellow")
    if ending.haste:
        text.append(
            f"\nStopping, because {one_line(ending.detail)}. Ctrl-C hurries it; nothing is lost.", "yellow"
        )
    else:
        text.append("\nCtrl-C stops the run; `coral resume` carries on.", "dim")
    return text


def _queue_line(attempt: Attempt, grading: bool) -> str:
    state = "grading" if grading else "waiting"
    return f"{state}  {attempt.commit_hash[: report.SHORT]}  {attempt.agent_id}  {one_line(attempt.title)}"


def _at_most(lines: list[str], limit: int, noun: str) -> list[str]:
    return (
        lines
        if len(lines) <= limit
        else [*lines[: limit - 1], f"{'and ' * (limit > 1)}{count(len(lines) - limit + 1, noun)}"]
    )
