"""Clears up after a kill. While this process lives, a janitor is only a shell that waits on a pipe."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def if_killed(*command: str | Path) -> Iterator[None]:
    """Runs the command if this process dies inside the block."""
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read done || exec "$@"', "coral-janitor", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as janitor:
        try:
            yield
        finally:
            janitor.communicate(b"\n")


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """For work outside a run's folder, where no `resume` sweeps."""
    folder = Path(tempfile.gettempdir(), f"coral-{os.urandom(8).hex()}").resolve()
    # After a kill, Git may still be writing there for a moment.
    with if_killed(
        "/bin/sh", "-c", 'for pause in 0 1; do sleep $pause; rm -rf "$1"; done', "coral-janitor", folder
    ):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
