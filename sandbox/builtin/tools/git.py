from __future__ import annotations

import os

from coral.errors import Refused
from coral.sandbox.builtin.tools.base import Workplace, tool
from coral.sandbox.builtin.tools.running import run

_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false")
_PLAIN = ("--no-ext-diff", "--no-textconv")


@tool()
def apply_patch(place: Workplace, *, patch: str) -> str:
    """Applies a unified diff with a/ and b/ paths from the root, whole or not at all. Git's renames and
    binary patches work."""
    root, data = place.options.root, (patch if patch.endswith("\n") else patch + "\n").encode()
    apply = [*_GIT, "-C", root, "apply", "--whitespace=nowarn"]
    # A rename lists only its target, so the reverse patch names its source.
    for direction in ([], ["--reverse"]):
        listing = run(place, [*apply, *direction, "--numstat", "-z"], data, limit=2 * len(data) + 1000)
        for entry in filter(None, listing.split("\0")):
            place.writable(os.path.join(root, entry.split("\t", 2)[-1]))
    return run(place, [*apply, "--stat", "--summary", "--apply"], data)


@tool(only_reads=True)
def git_status(place: Workplace) -> str:
    """Shows the branch, and the files that have changed."""
    return _read(place, ["status", "--short", "--branch"])


@tool(only_reads=True)
def git_diff(place: Workplace, *, revision: str = "", path: str = "", staged: bool = False) -> str:
    """Shows uncommitted changes, or those since a revision."""
    return _read(place, ["diff", *_PLAIN, *["--cached"] * staged], revision, path)


@tool(only_reads=True)
def git_log(place: Workplace, *, revision: str = "", path: str = "", limit: int = 20) -> str:
    """Lists commits, newest first."""
    return _read(place, ["log", f"--max-count={limit}", "--format=%h %as %an: %s"], revision, path)


@tool(only_reads=True)
def git_show(place: Workplace, *, revision: str = "HEAD", path: str = "") -> str:
    """Shows a commit and its changes, or with REVISION:PATH a file as it was."""
    return _read(place, ["show", *_PLAIN], revision, path)


def _read(place: Workplace, command: list[str], revision: str = "", path: str = "") -> str:
    place.readable(place.options.root)  # History holds every file.
    if revision.startswith("-"):
        raise Refused("A revision cannot start with a dash.")
    paths = [place.readable(path)] if path else []
    return run(place, [*_GIT, *command, *[revision] * bool(revision), "--", *paths])
