"""Straight lines of commits: reading one, replaying one elsewhere, and joining trees into a commit."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from coral.errors import Refused
from coral.store.git import CONTENT, LISTING, Git, GitError
from coral.store.repository import GitStore
from coral.text import one_line

MAX_MESSAGE = 4000
_NOBODY = b"author coral <coral@localhost> 0 +0000\ncommitter coral <coral@localhost> 0 +0000\n"


class Link(NamedTuple):
    commit: str
    tree: str
    parents: list[str]
    message: str


class Conflict(Refused):
    pass


def between(store: GitStore, base: str | None, head: str, count: int = -1) -> list[Link]:
    """The last commits that `head` has and `base` has not, oldest first."""
    wanted = (f"--max-count={count}", "--topo-order", head, *([f"^{base}"] if base else []), "--")
    return _links(store, store.git.run("rev-list", *wanted, bound=LISTING))


def lacking(store: GitStore, base: str, head: str) -> list[Link]:
    """The commits of `head` that `base` does not have, even as copies. Oldest first."""
    options = ("--topo-order", "--cherry-pick", "--right-only", f"{base}...{head}", "--")
    return _links(store, store.git.run("rev-list", *options, bound=CONTENT))


def _links(store: GitStore, names: bytes) -> list[Link]:
    links = []
    with store.git.stream("cat-file", "--batch", feed=names, bound=CONTENT) as output:
        for commit in names.decode().split():
            header, _, message = output.read(int(output.readline().split()[2]) + 1).partition(b"\n\n")
            lines = header.decode(errors="replace").split("\n")
            parents = [line[7:] for line in lines if line.startswith("parent ")]
            links.append(
                Link(commit, lines[0][5:], parents, message.decode(errors="replace").strip()[:MAX_MESSAGE])
            )
    return links[::-1]


def tree_of(store: GitStore, commit: str) -> str:
    return store.git.run("rev-parse", f"{commit}^{{tree}}").decode().strip()


def is_chain(links: Sequence[Link], base: str) -> bool:
    before = [base, *(link.commit for link in links)]
    return bool(links) and all(link.parents == [parent] for link, parent in zip(links, before, strict=False))


def replay(store: GitStore, links: Sequence[Link], onto: str, quarantine: Path) -> list[Link]:
    """Cherry-picks them. The new objects stay in `quarantine` until the store links them in."""
    git, made = store.quarantined(quarantine), []
    tree = git.run("rev-parse", f"{onto}^{{tree}}").decode().strip()
    for link in links:
        if not link.parents:
            raise Conflict(f"{link.commit[:12]} begins another history")
        # With the commit's parent as its own, this stand-in makes that the base of the merge.
        ours, output = _commit(git, tree, link.parents, _NOBODY + b"\n"), b""
        options = ("--write-tree", "--name-only", "--no-messages", "-z")
        with (
            contextlib.suppress(GitError),
            git.stream("merge-tree", *options, ours, link.commit, bound=CONTENT) as out,
        ):
            output = out.read()  # It exits 1 at a conflict, which its output names.
        tree, *conflicts = output.decode(errors="replace").rstrip("\0").split("\0")
        if not tree:
            raise Refused(f"Git could not replay {link.commit[:12]}. That takes Git 2.38 or later.")
        if conflicts:
            raise Conflict(f"{link.commit[:12]} conflicts in {one_line(', '.join(conflicts), 200)}")
        header, _, message = git.run("cat-file", "commit", link.commit).partition(b"\n\n")
        people = b"".join(re.findall(rb"(?m)^(?:author|committer|encoding) .*\n", header + b"\n"))
        made.append(Link(_commit(git, tree, [onto], people + b"\n" + message), tree, [onto], link.message))
        onto = made[-1].commit
    return made


def assemble(
    store: GitStore, folder: str, commits: Mapping[str, str], files: Mapping[str, bytes], scratch: Path
) -> str:
    """A commit with these files, and with each commit's tree by its name under `folder`."""
    with tempfile.TemporaryDirectory(dir=scratch) as quarantine:
        git = store.quarantined(Path(quarantine))

        def write(*arguments: str, feed: bytes = b"") -> str:
            return git.run(*arguments, feed=feed).decode().strip()

        inner = "".join(
            f"040000 tree {write('rev-parse', c + '^{tree}')}\t{name}\n" for name, c in commits.items()
        )
        entries = [f"040000 tree {write('mktree', feed=inner.encode())}\t{folder}\n"]
        for name, content in files.items():
            entries.append(f"100644 blob {write('hash-object', '-w', '--stdin', feed=content)}\t{name}\n")
        commit = _commit(git, write("mktree", feed="".join(entries).encode()), [], _NOBODY + b"\n")
        store.link_objects(Path(quarantine))
    return commit


def _commit(git: Git, tree: str, parents: Sequence[str], rest: bytes) -> str:
    start = f"tree {tree}\n" + "".join(f"parent {parent}\n" for parent in parents)
    return (
        git.run("hash-object", "-w", "-t", "commit", "--stdin", feed=start.encode() + rest).decode().strip()
    )
