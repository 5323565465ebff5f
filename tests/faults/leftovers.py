"""Finds the processes and files that a host left behind."""

import contextlib
import ctypes
import os
from pathlib import Path

from tests.lab import eventually

_SET_CHILD_SUBREAPER = 36
_DRAFTS = ("*.new", "*.draft*", "tmp_*", "*.lock", "control.sock")
_WRITTEN_BY_SANDBOXES = {"agents", "state"}


def adopt_orphans():
    """Whatever outlives a host then becomes a child of this process, wherever it has moved."""
    assert ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def children():
    """Their command lines. Call it only once every host has been waited for, since it reaps."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((process / "stat").read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.append((process / "cmdline").read_text().replace("\0", " "))
    return found


def await_no_process(*, janitors_too):
    """A janitor makes its last round some seconds after a kill."""
    await_none(lambda: [line for line in children() if janitors_too or "janitor" not in line])


def await_none(find):
    with contextlib.suppress(AssertionError):
        eventually(lambda: not find(), 30)
        return
    raise AssertionError(f"left behind: {find()}")


def stray_files(run):
    """In the folder of a run that was stopped in good order."""
    found = [*(run / "tmp").iterdir(), *(run / "calls").iterdir()]
    drafts = {path for pattern in _DRAFTS for path in run.rglob(pattern)} - {run / "coral.lock"}
    return found + [
        path for path in drafts if _WRITTEN_BY_SANDBOXES.isdisjoint(path.relative_to(run).parts[:-1])
    ]
