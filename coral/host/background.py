"""Hands a prepared run to a process of its own."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from coral.errors import CoralError
from coral.runs.folder import RunFolder


def resume_in_background(path: Path, options: list[str]) -> str:
    """Returns what it has printed, once the run can be steered or has already reached a stop condition."""
    folder = RunFolder(path)
    folder.socket.unlink(missing_ok=True)
    with folder.console.open("wb") as console:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "coral", "resume", "--run", str(path), *options],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            cwd="/",
            start_new_session=True,
        )
    while process.poll() is None and not folder.socket.exists():
        time.sleep(0.01)
    if process.returncode:
        last_line = folder.console.read_text(errors="replace").strip().rpartition("\n")[2]
        raise CoralError(last_line.removeprefix("coral: ") or "The run's host ended at once.")
    return folder.console.read_text(errors="replace")
