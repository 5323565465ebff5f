"""The operator's terminal while a run is prepared and runs: progress, questions, and Ctrl-C."""

from __future__ import annotations

import contextlib
import queue
import signal
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coral.blueprint.grants import Consent
from coral.host.host import Host
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.progress import Progress
from coral.runs import report
from coral.runs.trajectory import read_entries, render
from coral.sandbox.channel import start_thread
from coral.text import count, format_duration, inert, one_line

if TYPE_CHECKING:
    from rich.status import Status

_BACKLOG = 1000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class LineProgress(Progress):
    """Plain lines on standard error, which leaves standard output to the command's result."""

    def step(self, title: str) -> None:
        self.note(f"{one_line(title, 200)}...")

    def note(self, text: str) -> None:
        # A run must not end because nobody reads its progress any more.
        with contextlib.suppress(OSError):
            print(inert(text), file=sys.stderr, flush=True)

    def pause(self) -> None:
        """Makes way for other output."""


class SpinnerProgress(LineProgress):
    def __init__(self) -> None:
        self._status: Status | None = None

    def step(self, title: str) -> None:
        from rich.console import Console

        self.pause()
        super().step(title)
        self._status = Console(stderr=True).status("")
        self._status.start()

    def detail(self, line: str) -> None:
        from rich.text import Text

        if self._status:
            self._status.update(Text(one_line(line, self._status.console.width - 4), "dim"))

    def note(self, text: str) -> None:
        self.pause()
        super().note(text)

    def pause(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None


def _has_screen() -> bool:
    return sys.stdout.isatty() and sys.stderr.isatty()


@contextlib.contextmanager
def session(yes: bool = False, grants: list[str] | None = None) -> Iterator[tuple[Consent, LineProgress]]:
    progress = SpinnerProgress() if _has_screen() else LineProgress()

    def ask(listing: str) -> bool:
        progress.note(listing)
        print("Grant all of this? [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield Consent(yes, grants or (), ask if can_ask else None), progress
    finally:
        progress.pause()


def follow(host: Host, progress: LineProgress) -> None:
    """Runs the host in the foreground, showing what happens, until it stops."""
    progress.note(
        f"Running {count(host.context.definition.agents.total, 'agent')} in {host.context.folder.path}"
    )
    _stop_on_signals(host, progress)
    verbose = host.context.definition.run.verbose
    if _has_screen() and not verbose:
        from coral.cli.live import live_view

        with live_view(host):
            host.run()
        return
    # A listener runs under the ledger's lock, and a slow pipe must not hold that.
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def on_event(event: events.Event, _envelope: Envelope) -> None:
        if line := _describe(host, event):
            lines.put(f"{time.strftime('%H:%M:%S')} {line}")

    def print_lines() -> None:
        while line := lines.get():
            progress.note(line)

    def echo(agent_id: str, since: float) -> None:
        entries = read_entries(host.context.folder.trajectory(agent_id), printer.is_alive)
        for entry in (entry for entry in entries if entry["time"] >= since):
            while lines.qsize() > _BACKLOG and printer.is_alive():
                time.sleep(0.1)
            if text := "".join(render([entry], full=False)).strip("\n"):
                lines.put(textwrap.indent(text, f"{agent_id} | "))

    host.context.ledger.listen(on_event)
    printer = start_thread(print_lines)
    for agent in host.context.state.agents() if verbose else ():
        start_thread(echo, agent.id, time.time())
    try:
        host.run()
    finally:
        lines.put(None)
        printer.join()


def _stop_on_signals(host: Host, progress: Progress) -> None:
    received: queue.SimpleQueue[int] = queue.SimpleQueue()  # Its `put` is safe inside a signal handler.

    def act() -> None:
        received.get()
        host.stop()
        if not _has_screen():
            progress.note("Stopping. A second Ctrl-C stops at once; nothing is lost either way.")
        received.get()
        host.stop(now=True)

    start_thread(act)
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _frame: received.put(number))


def _describe(host: Host, event: events.Event) -> str | None:
    if isinstance(event, events.AttemptGraded):
        attempt = host.context.state.find_attempt(event.commit_hash)
        result = f"{report.score_text(attempt)} {report.status_text(attempt)}"
        return f"{attempt.agent_id} {attempt.commit_hash[: report.SHORT]} {result}: {one_line(attempt.title)}"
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
    if isinstance(event, events.ConnectionRefused):
        return f"{event.agent_id} was refused {event.target}: {event.reason}"
    return None
