"""Commands for a swarm's plugins."""

import contextlib
import sys
import threading
import time
from typing import Annotated

from typer import Argument, Exit, Option

from coral.api import Run
from coral.cli import swarm_text
from coral.cli.options import Json, RunOption, TaskOption, finite
from coral.errors import Refused
from coral.runs import report
from coral.text import inert, one_line

_POLL_SECONDS = 0.3


def plugins(
    id: Annotated[str | None, Argument(help="One to see in full.")] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List a swarm's plugins, or show one's pin, draft, lineage and diff, and where it takes input."""
    from coral.web.launch import input_path

    with Run.find(run, task) as found:
        if id is None:
            listed = found.plugins()
            print(report.as_json(listed) if json else swarm_text.plugin_table(listed))
        else:
            plugin = {**found.plugin(id), "inputPath": None}
            if not found.folder.manifest.exists():
                plugin["inputPath"] = input_path(found.folder.path, id, found.input_key(id))
            print(report.as_json(plugin) if json else swarm_text.plugin_text(plugin))


def chat(
    conversation: Annotated[str, Option(help="Its name.")] = "main",
    run: RunOption = None,
    task: TaskOption = None,
) -> None:
    """Talk to a swarm through its chat plugin, a message a line. At the end, wait for the answers."""
    from coral.api.chatting import Conversation

    def show(messages: list[dict[str, str]]) -> None:
        for message in messages:
            text = inert(message["text"]).replace("\n", "\n       ")
            print(f"{'  you' if message['direction'] == 'in' else 'swarm'}: {text}", flush=True)

    with Run.find(run, task) as found, contextlib.suppress(KeyboardInterrupt):
        talk, lines, failed = Conversation(found, conversation), list[str](), False
        earlier = talk.news()
        show(earlier[-10:] if sys.stdin.isatty() else [])
        reader = threading.Thread(target=_read, args=[lines], daemon=True)
        reader.start()
        while True:
            typing, awaited, faults = reader.is_alive() or bool(lines), talk.is_awaited(), talk.faults()
            while lines:
                try:
                    talk.say(lines.pop(0))
                except Refused as refusal:
                    faults.append(f"Not sent. {refusal}")
            show([message for message in talk.news() if message["direction"] == "out"])
            for fault in faults:
                print(one_line(fault, 400), file=sys.stderr, flush=True)
            failed = failed or bool(faults)
            if not typing and (faults or not awaited):
                raise Exit(int(failed))
            time.sleep(_POLL_SECONDS)


def screen(
    every: Annotated[float, Option(callback=finite, min=0.1, help="Seconds between two frames.")] = 2,
    monitor: Annotated[int, Option(min=0, help="Which one. 0 is all of them.")] = 1,
    frames: Annotated[int | None, Option(min=1, help="Stop after this many.")] = None,
    run: RunOption = None,
    task: TaskOption = None,
) -> None:
    """Show your screen to a swarm's screen plugin, and so to its agents and their model, until Ctrl-C."""
    from coral.api.capturing import capture

    with Run.find(run, task) as found, contextlib.suppress(KeyboardInterrupt):
        print(
            "Capturing. Agents and their model can read all that is on this screen. Ctrl-C ends it.",
            flush=True,
        )
        capture(found, monitor, every, frames)


def _read(lines: list[str]) -> None:
    # A stream of its own, since Python cannot exit while a thread is reading sys.stdin.
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as typed:
        for line in filter(None, map(str.strip, typed)):
            lines.append(line)
