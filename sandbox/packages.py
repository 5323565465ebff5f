from __future__ import annotations

import os

from coral.sandbox import paths


def use_packages(key: str | None) -> None:
    """Every Python that starts in this container from now on has that set of added packages."""
    if os.path.lexists(paths.ADDED_PACKAGES):
        os.unlink(paths.ADDED_PACKAGES)
    if key:
        os.symlink(f"{paths.PACKAGES}/{key}", paths.ADDED_PACKAGES)
