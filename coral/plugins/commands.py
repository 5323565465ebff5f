"""Runs an agent's plugin command in the plugin's sandbox, and carries back what it exports."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from coral.blueprint.swarm import Plugin
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.sandbox import files, paths
from coral.sandbox.channel import Stream, start_thread
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import BYTES, CHUNK, STDOUT
from coral.sharing.reading import opened_within
from coral.text import format_size

MAX_EXPORTED_BYTES = 128 * 1024**2
MAX_EXPORTED_FILES = 500
_MAX_HELD = 4 * 1024**2


def run_command(
    sandbox: Sandbox,
    plugin: Plugin,
    file: str,
    arguments: Sequence[str],
    env: Mapping[str, str],
    state: Path,
    caller: Stream,
) -> None:
    interpreter = paths.NODE_PROGRAM if file.endswith(".mjs") else paths.ENVIRONMENT_PYTHON
    argv, held = [interpreter, f"{paths.PLUGIN_CODE}/{file}", *arguments], bytearray()

    def release() -> None:
        """Files go ahead of the output that names them, which the next program in a pipe may act on."""
        _export(plugin, bytes(held), state, caller)
        for offset in range(0, len(held), CHUNK):
            caller.send_packet(STDOUT, bytes(held[offset : offset + CHUNK]))
        held.clear()

    def forward(tag: int, data: bytes) -> None:
        if tag != STDOUT or not plugin.exports:
            return caller.send_packet(tag, data)
        held.extend(data)
        return release() if len(held) > _MAX_HELD else None

    try:
        process = RemoteProcess(
            sandbox.channel, argv, paths.TEMP, env={**env, "PYTHONPATH": paths.PLUGIN_CODE}
        )
        caller.on_close(lambda: start_thread(process.stream.close))
        start_thread(process.feed, _input_of(caller))
        code = process.wait(forward)
    except OSError as error:
        raise Refused(f"it was stopped: {sandbox.stopped.detail if sandbox.stopped else error}") from error
    release()
    caller.send(exit=code if code >= 0 else 128 - code)


def _input_of(caller: Stream) -> Iterator[bytes]:
    with contextlib.suppress(Refused):
        while (packet := caller.receive_packet())[0] == BYTES and packet[1]:
            yield packet[1]


def _export(plugin: Plugin, output: bytes, state: Path, caller: Stream) -> None:
    start = re.escape(f"{paths.PLUGIN_STATE}/{plugin.id}/")
    text = output.decode(errors="replace")
    escaped = []
    for quoted in re.findall(rf'"{start}(?:[^"\\\n]|\\.){{1,4096}}"', text):
        with contextlib.suppress(ValueError):
            escaped.append(json.loads(quoted).encode().decode())
    text = "\n".join([text, *escaped])
    # A path ends with its quotes or its line, or else at the first space, less any punctuation.
    ends = (r"[^\"'\\\n\0]+", r"[^\s\"'\\,;\0]*[^\s\"'\\,;\0.:)\]]")
    found = (path for end in ends for path in re.findall(f"{start}({end})", text))
    named = [
        path
        for path in dict.fromkeys(found)
        if any(paths.is_within(path, folder) for folder in plugin.exports)
    ]
    if not named:
        return
    caller.send(files=True)
    sender, room, sent = files.FileSender(caller.write), MAX_EXPORTED_BYTES, 0
    for path in (path for path in named if not {"", "."} & set(path.split("/"))):
        for file in opened_within(state, path):
            size = os.fstat(file.fileno()).st_size
            room, sent = room - size, sent + 1
            if room < 0 or sent > MAX_EXPORTED_FILES:
                sender.finish()
                raise Refused(
                    f"it names over {MAX_EXPORTED_FILES} files or {format_size(MAX_EXPORTED_BYTES)} to export"
                )
            sender.add(files.FILE, f"{plugin.id}/{path}", size, file.read)
    sender.finish()
