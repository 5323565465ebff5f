from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from coral.durable import sync
from coral.errors import Refused
from coral.sandbox import files
from coral.store import packs, patches
from coral.store.git import CONTENT, LISTING, Git, GitError, require_untouched
from coral.text import format_size

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"

_KINDS = {"100644": files.FILE, "100755": files.EXECUTABLE, "120000": files.LINK, "160000": files.FOLDER}
_MAX_READ = 2 * 1024**2
_UNPACK_LIMIT = 100
_ANCESTORS = 100
_MAX_LISTING = 32 * 1024**2


class Change(NamedTuple):
    path: str
    kind: int
    """A kind of entry in `sandbox.files`."""
    blob: str | None


class GitStore:
    """The commits of one scope. What comes from a sandbox is measured, then checked by Git, then kept."""

    def __init__(self, path: Path, lenders: Sequence[GitStore] = ()) -> None:
        require_untouched(path)
        self.path = path
        lent = ":".join(c_quote(str(each.path / "objects")) for each in lenders)
        self.git = Git(path, **({"GIT_ALTERNATE_OBJECT_DIRECTORIES": lent} if lent else {}))

    def admit(
        self,
        pack: IO[bytes],
        commit: str,
        *,
        base: str,
        limit: int,
        quarantine: Path,
        also: GitStore | None = None,
    ) -> list[str]:
        """Takes in a commit durably, or refuses it and keeps nothing. Returns its first-parent ancestors.

        `limit` bounds the pack's content, and also the files by which the commit differs from `base`.
        `also` gets the objects too, but lends none to the checks.
        """
        count = packs.count_objects(pack, limit)
        with tempfile.TemporaryDirectory(dir=quarantine) as incoming:
            git = self.quarantined(Path(incoming))
            try:
                unpack = ("unpack-objects", "-q") if count < _UNPACK_LIMIT else ("index-pack", "--stdin")
                git.run(*unpack, "--strict", feed=pack, bound=CONTENT)
                history = (
                    git.run("rev-list", "--first-parent", f"-{_ANCESTORS}", commit, "--").decode().split()
                )
                if history[:1] != [commit]:
                    raise Refused(f"{commit} is not a commit.")
                _check_tree(git, _changes(git, base, commit), limit)
            except GitError as error:
                raise Refused(f"Git rejects the commit: {error}") from error
            for store in filter(None, (also, self)):
                store.link_objects(Path(incoming))
        return history[1:]

    def quarantined(self, folder: Path) -> Git:
        """Git that reads this store, but writes its objects in the folder."""
        (folder / "pack").mkdir(exist_ok=True)
        alternates = c_quote(str(self.path / "objects"))
        return Git(self.path, GIT_OBJECT_DIRECTORY=str(folder), GIT_ALTERNATE_OBJECT_DIRECTORIES=alternates)

    def link_objects(self, incoming: Path) -> None:
        folders = {self.path / "objects"}
        # An index makes its pack visible, so it comes last.
        for source in sorted(incoming.glob("*/*"), key=lambda path: path.suffix == ".idx"):
            target = self.path / "objects" / source.relative_to(incoming)
            target.parent.mkdir(exist_ok=True)
            sync(source)
            with contextlib.suppress(FileExistsError):
                target.hardlink_to(source)
            folders.add(target.parent)
        for folder in folders:
            sync(folder)

    def copy_to(
        self, other: GitStore | Git, commits: Iterable[str], *, known: Iterable[str], scratch: Path
    ) -> None:
        """Gives a store or a quarantine these commits and their history. It has the `known` ones already."""
        wanted = "".join(f"{line}\n" for line in (*commits, *(f"^{commit}" for commit in known))).encode()
        with tempfile.TemporaryFile(dir=scratch) as pack:
            with self.git.stream(
                "pack-objects", "--revs", "--window=0", "-q", "--stdout", feed=wanted
            ) as output:
                shutil.copyfileobj(output, pack)
            (other if isinstance(other, Git) else other.git).run("index-pack", "--stdin", feed=pack)
        if isinstance(other, GitStore):
            sync(other.path / "objects/pack")

    def write_pack(self, commits: Iterable[str], file: IO[bytes]) -> None:
        """With all their history."""
        options = ("--revs", "--delta-base-offset", "-q", "--stdout")
        with self.git.stream("pack-objects", *options, feed=_lines(commits)) as output:
            shutil.copyfileobj(output, file)

    def unpack(self, pack: IO[bytes], limit: int) -> None:
        """Of someone else's pack, into a store that is thrown away if this raises."""
        deadline = time.thread_time() + CONTENT.seconds
        for _, size in packs.objects(pack):
            if size > limit:
                raise Refused(f"It holds a file of more than {format_size(limit)}.")
            if time.thread_time() > deadline:
                raise Refused(f"Its commits take more than {CONTENT.seconds} s to expand.")
        self.git.run("index-pack", "--stdin", "--strict", "--threads=1", feed=pack, bound=CONTENT)

    def check_size(self, base: str, commit: str, limit: int) -> None:
        _check_tree(self.git, self.changes(base, commit), limit)

    def find_commit(self, prefix: str) -> str | None:
        if not re.fullmatch("[0-9a-f]{4,40}", prefix):
            return None
        found = (
            self.git.run("cat-file", "--batch-check", feed=f"{prefix}^{{commit}}\n".encode()).decode().split()
        )
        return found[0] if found[1] == "commit" else None

    def descends(self, commit: str, ancestor: str) -> bool:
        return not self.git.run("rev-list", "-1", ancestor, f"^{commit}", "--")

    def read(self, commit: str, path: str) -> bytes | None:
        """The start of a file in a commit."""
        with self.git.stream("cat-file", "--batch", feed=f"{commit}:{path}\n".encode()) as output:
            header = output.readline().split()
            return output.read(min(int(header[2]), _MAX_READ)) if header[1:2] == [b"blob"] else None

    def mentions(self, commit: str, pattern: str, files: str) -> bool:
        with contextlib.suppress(GitError):  # It exits 1 when there is no match.
            self.git.run("grep", "--quiet", "-E", pattern, commit, "--", files)
            return True
        return False

    def changes(self, base: str, commit: str) -> list[Change]:
        """Removals first, so that a file can take a folder's place."""
        return [] if base == commit else _changes(self.git, base, commit)

    def send(self, changes: Sequence[Change], sender: files.FileSender) -> None:
        for change in changes:
            if not change.blob:
                sender.add(change.kind, change.path)
        if with_content := [change for change in changes if change.blob]:
            with self.git.stream("cat-file", "--batch", "--buffer", feed=_blob_names(with_content)) as output:
                for change in with_content:
                    header = output.readline().split()
                    if len(header) != 3:
                        raise GitError(f"{self.path} has lost the content of {change.path}.")
                    sender.add(change.kind, change.path, int(header[2]), output.read)
                    output.read(1)
        sender.finish()

    def write_files(
        self, base: str, commit: str, folder: Path, keep_link: Callable[[str, str], bool] = files.inner_link
    ) -> None:
        """Brings a folder that holds `base` to `commit`. Links that would lead out of it are left out."""
        with tempfile.TemporaryFile(dir=folder) as spool:
            self.send(self.changes(base, commit), files.FileSender(spool.write))
            files.unspool(spool, str(folder), keep_link)

    def show_head(self, folder: Path, commit: str) -> None:
        """Keeps a folder at a commit, which a file beside it names."""
        marker = folder.with_name(f"{folder.name}.commit")
        held = marker.read_text().strip() if marker.exists() else ""
        if held != commit:
            # The marker is absent while the files change, so a half-written folder is begun again.
            marker.unlink(missing_ok=True)
            if len(held) != len(commit):
                held = EMPTY_TREE
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            self.write_files(held, commit, folder)
            marker.write_text(commit + "\n")

    def diff(self, base: str | None, commit: str, path: str | None = None) -> str:
        wanted = (
            "--end-of-options",
            base or EMPTY_TREE,
            commit,
            "--",
            *([f":(literal){path}"] if path else []),
        )
        # Without -a, one NUL byte would hide a file's change. GitPython takes --text for --textconv.
        options = ("-r", "--patch", "-a", "--stat", "-M")
        with self.git.stream("diff-tree", *options, *wanted, bound=CONTENT) as output:
            file_bytes = patches.MAX_BYTES if path else patches.MAX_FILE_BYTES
            return patches.abridge(output, file_bytes, keep_binaries=bool(path))

    def patch(self, base: str, commit: str) -> bytes:
        """Whole, for `git apply`."""
        return self.git.run("diff-tree", "-r", "--binary", "-M", base, commit, bound=CONTENT)

    def set_ref(self, name: str, commit: str) -> None:
        """Refs are projections of the ledger, with one writer, so they need none of Git's locking."""
        path = self.path / "refs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".lock")
        draft.write_text(commit + "\n")
        draft.replace(path)

    def drop_ref(self, name: str) -> None:
        (self.path / "refs" / name).unlink(missing_ok=True)

    def create_branch(self, name: str, commit: str, *, force: bool) -> None:
        self.git.run("branch", *(["--force"] if force else []), "--", name, commit)

    def damage(self) -> str | None:
        """What is wrong with any object in it."""
        try:
            self.git.run("fsck", "--full", "--no-dangling", "--no-progress")
        except GitError as error:
            return str(error)
        return None

    def missing(self, commits: Collection[str]) -> list[str]:
        """Raises if all are there, but some file or ancestor is not."""
        try:
            self.git.run(
                "rev-list", "--objects", "--quiet", "--stdin", feed=_lines(f"{c}^{{commit}}" for c in commits)
            )
        except GitError:
            found = self.git.run("cat-file", "--batch-check", "--buffer", feed=_lines(commits)).splitlines()
            if lost := [
                c for c, line in zip(commits, found, strict=False) if line.split()[1:2] != [b"commit"]
            ]:
                return lost
            raise
        return []


def _changes(git: Git, base: str, commit: str) -> list[Change]:
    with git.stream("diff-tree", "-r", "-z", "--raw", base, commit, bound=LISTING) as output:
        listing = output.read(_MAX_LISTING)
    if len(listing) == _MAX_LISTING:
        raise Refused("The commit has too many files.")
    fields = os.fsdecode(listing).split("\0")
    changes = []
    for summary, path in zip(fields[::2], fields[1::2], strict=False):
        _, mode, _, blob, _ = summary.split()
        kind = _KINDS.get(mode, files.REMOVE)
        changes.append(Change(path, kind, None if kind in (files.REMOVE, files.FOLDER) else blob))
    return sorted(changes, key=lambda change: change.kind != files.REMOVE)


def _check_tree(git: Git, changes: list[Change], limit: int) -> None:
    """A few small trees can name one blob millions of times."""
    if len(changes) > packs.MAX_OBJECTS:
        raise packs.too_large(limit)
    with_content = [change for change in changes if change.blob]
    sizes = git.run(
        "cat-file", "--batch-check=%(objectsize)", "--buffer", feed=_blob_names(with_content)
    ).split()
    if not all(map(bytes.isdigit, sizes)):
        raise Refused("The commit names content that was not sent.")
    if sum(map(int, sizes)) > limit:
        raise packs.too_large(limit)
    long_links = (
        c for c, size in zip(with_content, sizes, strict=True) if c.kind == files.LINK and int(size) > 4000
    )
    for change in (*long_links, *(change for change in changes if not is_storable(change.path))):
        raise Refused(f"The commit holds a path that no checkout could: {change.path[:200]!r}.")


def is_storable(path: str) -> bool:
    name = os.fsencode(path)
    parts = name.lower().split(b"/")
    within_limits = len(name) < 4000 and len(parts) <= files.MAX_DEPTH - 1 and max(map(len, parts)) <= 255
    return within_limits and not {b"", b".", b"..", b".git"} & set(parts)


def _blob_names(changes: Iterable[Change]) -> bytes:
    return _lines(change.blob for change in changes)


def _lines(names: Iterable[object]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def c_quote(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
