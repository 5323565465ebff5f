"""The format in which files cross a channel, and the one place that writes them to a disk.

An entry is a kind (1 byte), a path length (2), a size (8), the path and the content. The receiver
trusts none of it: paths stay under its root, no link is followed, and sizes are checked first.
"""

from __future__ import annotations

import io
import os
import stat
import struct

from coral.errors import Refused
from coral.sandbox.wire import CHUNK, Malformed, Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO

FILE, EXECUTABLE, LINK, FOLDER, REMOVE, END = range(6)
MAX_DEPTH = 100

_ENTRY = struct.Struct(">BHQ")
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class FileSender:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._pending = bytearray()

    def add(self, kind: int, path: str, size: int = 0, read: Callable[[int], bytes] = bytes) -> None:
        name = os.fsencode(path)
        self._pending += _ENTRY.pack(kind, len(name), size) + name
        while size:
            # The size is already promised, so a file that shrinks meanwhile is padded.
            chunk = read(min(size, CHUNK)) or bytes(min(size, CHUNK))
            self._pending += chunk
            size -= len(chunk)
            if len(self._pending) >= CHUNK:
                self._flush()

    def add_bytes(self, path: str, content: bytes, kind: int = FILE) -> None:
        self.add(kind, path, len(content), io.BytesIO(content).read)

    def add_file(self, path: str, source: str) -> None:
        """Adds `source` if it is a regular file that can be read."""
        try:
            descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                kind = EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE
                self.add(kind, path, status.st_size, lambda size: os.read(descriptor, size))
        finally:
            os.close(descriptor)

    def finish(self) -> None:
        self.add(END, "")
        self._flush()

    def _flush(self) -> None:
        self._write(bytes(self._pending))
        self._pending.clear()


def walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """`path` and all below it, parents first, without following links."""
    waiting = [path]
    while waiting:
        path = waiting.pop()
        try:
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                waiting.extend(f"{path}/{name}" for name in os.listdir(path))
        except OSError:
            continue


def any_link(path: str, target: str) -> bool:
    return True


def no_link(path: str, target: str) -> bool:
    return False


def inner_link(path: str, target: str) -> bool:
    """Whether a link stays under the root, given that every other link there does too.

    It may climb only at its start: a `..` after another link would climb from where that one leads.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    return not target.startswith("/") and parts[:climbs] == [".."] * climbs and climbs <= path.count("/")


def receive_files(
    wire: Wire,
    root: str,
    *,
    keep_link: Callable[[str, str], bool] = no_link,
    accept: Callable[[int, str], bool] = lambda kind, path: True,
    written: Callable[[str, os.stat_result], None] | None = None,
    max_bytes: float = float("inf"),
    max_files: float = float("inf"),
) -> None:
    """Writes incoming entries under `root`. Raises Refused past a limit, and OSError if the disk does."""
    total = count = 0
    folders = _Folders(root)
    try:
        while True:
            kind, length, size = _ENTRY.unpack(wire.read_exactly(_ENTRY.size))
            if kind == END:
                return
            total, count = total + size, count + 1
            if total > max_bytes or count > max_files:
                raise Refused(f"the files are over the limit of {max_bytes} bytes or {max_files} files")
            path = os.fsdecode(wire.read_exactly(length))
            *parents, name = parts = path.split("/")
            if kind > END or "\0" in path or len(parts) > MAX_DEPTH or {"", ".", ".."} & set(parts):
                raise Malformed(f"a file entry is not valid: {path!r}")
            if size > {FILE: size, EXECUTABLE: size, LINK: 4096}.get(kind, 0):
                raise Malformed(f"a file entry has an impossible size: {path!r}")
            if not accept(kind, path):
                _copy(wire, size, len)
            elif kind == FOLDER:
                folders.open(parts)
            elif kind == REMOVE:
                folders.remove_with_empty_parents(parents, name)
            elif kind == LINK:
                target = os.fsdecode(wire.read_exactly(size))
                _remove(folders.open(parents), name)
                if target and "\0" not in target and keep_link(path, target):
                    os.symlink(target, name, dir_fd=folders.open(parents))
            else:
                with open(_create(folders.open(parents), name, kind), "wb", CHUNK) as file:
                    _copy(wire, size, file.write)
                    if written:
                        file.flush()
                        written(path, os.fstat(file.fileno()))
    finally:
        folders.close()


def unspool(spool: IO[bytes], root: str, keep_link: Callable[[str, str], bool] = no_link) -> None:
    """Writes out the entries that a sender put in a file."""
    spool.seek(0)
    receive_files(Wire(spool.read, spool.write), root, keep_link=keep_link)


def _copy(wire: Wire, size: int, write: Callable[[bytes], object]) -> None:
    for offset in range(0, size, CHUNK):
        write(wire.read_exactly(min(CHUNK, size - offset)))


def _create(folder: int, name: str, kind: int) -> int:
    flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if kind == EXECUTABLE else 0o644
    try:
        return os.open(name, flags, mode, dir_fd=folder)
    except FileExistsError:
        _remove(folder, name)
        return os.open(name, flags, mode, dir_fd=folder)


def _remove(folder: int, name: str) -> None:
    try:
        os.unlink(name, dir_fd=folder)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        inner = os.open(name, _OPEN_FOLDER, dir_fd=folder)
        try:
            for child in os.listdir(inner):
                _remove(inner, child)
        finally:
            os.close(inner)
        os.rmdir(name, dir_fd=folder)


class _Folders:
    """Descriptors from the root down to the folder last used, since entries come in path order."""

    def __init__(self, root: str) -> None:
        self._descriptors = [os.open(root, _OPEN_FOLDER)]
        self._names: list[str] = []

    def open(self, names: list[str]) -> int:
        while self._names != names[: len(self._names)]:
            self._names.pop()
            os.close(self._descriptors.pop())
        for name in names[len(self._names) :]:
            parent = self._descriptors[-1]
            try:
                descriptor = os.open(name, _OPEN_FOLDER, dir_fd=parent)
            except (FileNotFoundError, NotADirectoryError):
                _remove(parent, name)
                os.mkdir(name, 0o755, dir_fd=parent)
                descriptor = os.open(name, _OPEN_FOLDER, dir_fd=parent)
            self._descriptors.append(descriptor)
            self._names.append(name)
        return self._descriptors[-1]

    def remove_with_empty_parents(self, parents: list[str], name: str) -> None:
        _remove(self.open(parents), name)
        try:
            for depth in reversed(range(len(parents))):
                os.rmdir(parents[depth], dir_fd=self.open(parents[:depth]))
        except OSError:
            pass

    def close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)
