"""The files that `workspace.setup` made or changed in the seed. The image holds them for every checkout."""

from __future__ import annotations

import os
import stat

from coral.sandbox import files, paths


def copy_setup_output() -> list[str]:
    """Lays them over the checkout, and returns the regular files among them."""
    found = list(files.walk(paths.SETUP_OUTPUT))
    for source, status in found:
        _copy(source, status)
    return [_target(source) for source, status in found if stat.S_ISREG(status.st_mode)]


def restore_missing() -> None:
    """Git removes a file that the commit it leaves had changed, and the one it goes to had not."""
    for added in added_paths():
        for source, status in files.walk(f"{paths.SETUP_OUTPUT}/{added.rstrip('/')}"):
            if not os.path.lexists(_target(source)):
                _copy(source, status)


def added_paths() -> list[str]:
    """Those that are new and not ignored. A wholly new folder is named once."""
    if not os.path.exists(paths.SETUP_OUTPUT + ".list"):
        return []
    with open(paths.SETUP_OUTPUT + ".list", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def is_as_made(path: str) -> bool:
    try:
        made, now = os.lstat(f"{paths.SETUP_OUTPUT}/{path}"), os.lstat(f"{paths.WORKSPACE}/{path}")
    except OSError:
        return False
    return (made.st_size, made.st_mtime_ns) == (now.st_size, now.st_mtime_ns)


def _target(source: str) -> str:
    return paths.WORKSPACE + source.removeprefix(paths.SETUP_OUTPUT)


def _copy(source: str, status: os.stat_result) -> None:
    import shutil

    target = _target(source)
    os.makedirs(target if stat.S_ISDIR(status.st_mode) else os.path.dirname(target), exist_ok=True)
    if not stat.S_ISDIR(status.st_mode):
        if os.path.lexists(target):
            os.unlink(target)
        shutil.copy2(source, target, follow_symlinks=False)
