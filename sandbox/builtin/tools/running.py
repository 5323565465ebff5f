"""Runs a tool's program, within bounds on its time and its output."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence

from coral.errors import Refused
from coral.sandbox.builtin.tools.base import Workplace

_LAST_OUTPUT_SECONDS = 0.1


def run(
    place: Workplace, argv: Sequence[str], feed: bytes = b"", *, fine: Sequence[int] = (0,), limit: int = 0
) -> str:
    """Its output and errors together, less the middle if they are long. Raises unless its exit is `fine`."""
    half, seconds = (limit or place.options.max_output_bytes) // 2, place.options.command_timeout
    with open(os.memfd_create("input"), "w+b") as given:
        given.write(feed)
        given.seek(0)
        process = subprocess.Popen(
            argv,
            cwd=place.folder,
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    kept, dropped, late = bytearray(), 0, False

    def collect() -> None:
        nonlocal dropped
        assert process.stdout
        with process.stdout as output:
            while data := os.read(output.fileno(), 65536):
                kept.extend(data)
                dropped += max(len(kept) - 2 * half, 0)
                del kept[half:-half]

    def kill() -> None:
        nonlocal late
        late = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    reader, alarm = threading.Thread(target=collect, daemon=True), threading.Timer(seconds, kill)
    reader.start()
    alarm.start()
    with place.halt.by(kill):
        code = process.wait()
        alarm.cancel()
    reader.join(_LAST_OUTPUT_SECONDS)  # A child in the background may keep the pipe open for ever.
    gap = f"\n[{dropped:,} bytes left out]\n".encode() * bool(dropped)
    text = (kept[:half] + gap + kept[half:]).decode(errors="replace")
    if late or code not in fine:
        raise Refused(
            f"{text}\n[{f'Killed after {seconds:g} s' if late else f'Exit code {code}'}]".lstrip("\n")
        )
    return text
