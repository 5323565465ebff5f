"""The operator's terminal while a run is prepared and runs: progress, questions, and Ctrl-C."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coral.blueprint.grants import Consent
from coral.cli.news import describe
from coral.host.host import Host
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.progress import Progress
from coral.runs.trajectory import read_entries, render
from coral.sandbox.channel import start_thread
from coral.text import count, inert, one_line
from coral.web.launch import served_beside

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


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def session(yes: bool = False, grants: list[str] | None = None) -> Iterator[tuple[Consent, LineProgress]]:
    _import_structlog_alone()
    progress = SpinnerProgress() if _has_screen() else LineProgress()

    def ask(listing: str) -> bool:
        progress.note(listing)
        return confirm("Grant all of this?")

    can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    for number in (signal.SIGINT, signal.SIGTERM):  # A script's `&` would have the first ignored.
        signal.signal(number, signal.default_int_handler)
    _wake_at_signals()
    try:
        yield Consent(yes, grants or (), ask if can_ask else None), progress
    finally:
        progress.pause()


def _import_structlog_alone() -> None:
    """It loads rich if it can, for a renderer that coral does not use. That is a tenth of all imports."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        import structlog  # noqa: F401

        del sys.modules["rich"]


def _wake_at_signals() -> None:
    """Handlers run in the main thread, which sleeps on if the kernel gives a signal to another."""

    def nudge(main: int) -> None:
        while True:
            if os.read(heard, 1)[0] != signal.SIGURG:
                signal.pthread_kill(main, signal.SIGURG)

    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.signal(signal.SIGURG, lambda *_: None)
    signal.set_wakeup_fd(told)
    start_thread(nudge, threading.get_ident())


def follow(host: Host, progress: LineProgress, view_port: int | None) -> None:
    """Runs the host in the foreground, showing what happens, until it stops."""
    with contextlib.ExitStack() as stack:
        if view_port is not None:
            progress.note(
                f"Dashboard: {stack.enter_context(served_beside(host.context.folder.path, view_port))}"
            )
        _follow(host, progress)


def _follow(host: Host, progress: LineProgress) -> None:
    progress.note(f"Running {count(host.context.definition.size, 'agent')} in {host.context.folder.path}")
    _stop_on_signals(host, progress)
    verbose = host.context.definition.run.verbose
    if _has_screen() and not verbose and not host.context.definition.swarm:
        from coral.cli.live import live_view

        with live_view(host):
            host.run()
        return
    # A listener runs under the ledger's lock, and a slow pipe must not hold that.
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def on_event(event: events.Event, envelope: Envelope) -> None:
        if line := describe(host.context.state, event, envelope):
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

    host.context.ledger.listen(on_event, everywhere=True)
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
