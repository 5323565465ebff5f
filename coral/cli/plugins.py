"""Commands for a swarm's plugins."""

import contextlib
import json as json_format
import sys
import threading
import time
from typing import Annotated, Any
from urllib.parse import urlencode

from typer import Argument, Option

from coral.api import Run
from coral.cli import swarm_text
from coral.cli.options import Json, RunOption, TaskOption
from coral.errors import CoralError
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
            plugin = {**found.plugin(id), "inputPath": input_path(found.folder.path, id, found.input_key(id))}
            print(report.as_json(plugin) if json else swarm_text.plugin_text(plugin))


def chat(
    conversation: Annotated[str, Option(help="Its name.")] = "main",
    run: RunOption = None,
    task: TaskOption = None,
) -> None:
    """Talk to a swarm through its chat plugin, a message a line. At the end, wait for the answers."""
    with Run.find(run, task) as found:
        shown: set[str] = set()

        def show(most: int, directions: tuple[str, ...] = ("out",)) -> None:
            for message in _messages(found, conversation)[-most:]:
                if message["id"] not in shown and message["direction"] in directions:
                    text = inert(message["text"]).replace("\n", "\n       ")
                    print(f"{'  you' if message['direction'] == 'in' else 'swarm'}: {text}", flush=True)
                shown.add(message["id"])

        if sys.stdin.isatty():
            show(10, ("in", "out"))
        shown.update(message["id"] for message in _messages(found, conversation))
        lines: list[str] = []
        reader = threading.Thread(target=_read, args=[lines], daemon=True)
        reader.start()
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                busy = reader.is_alive() or bool(lines or found.state.mailbox_sizes())
                while lines:
                    found.act_on_plugin(
                        "chat", "send", urlencode({"conversationId": conversation, "text": lines.pop(0)})
                    )
                show(1000)
                if not busy:
                    return
                time.sleep(_POLL_SECONDS)


def screen(
    every: Annotated[float, Option(min=0.1, help="Seconds between two frames.")] = 2,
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


def _messages(run: Run, conversation: str) -> list[dict[str, str]]:
    body = run.read_plugin("chat", "messages").body
    try:
        listed: Any = json_format.loads(body)
        keys = ("id", "direction", "text")
        return [
            {key: str(each[key]) for key in keys} for each in listed if each["conversationId"] == conversation
        ]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CoralError(
            f"The chat plugin's messages cannot be read: {one_line(body[:200].decode(errors='replace'))}"
        ) from error
