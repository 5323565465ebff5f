"""Unpacks an archive as a run folder that can only be read. Nothing in it is trusted.

Its tables are made by replaying its events, and its parts have fixed names, so it chooses no path.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from coral import signing
from coral.errors import CoralError
from coral.janitor import temporary_folder
from coral.ledger import schema
from coral.ledger.replay import Replay, rebuild
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.runs.shapes import Verdict
from coral.runs.verifying import Known, failed, verdict
from coral.sandbox import files
from coral.sandbox.wire import Wire
from coral.sharing.history import History
from coral.store.git import make_bare_repository
from coral.store.repository import GitStore
from coral.store.seeds import MAX_SEED_BYTES
from coral.text import format_size, one_line

FORMAT = "coral-archive/1"
MANIFEST, LEDGER, COMMITS = "manifest.json", "ledger.jsonl", "commits.pack"
DEFINITION, LOCKS, PRIVATE = "definition.json", "environments.json", "private.files"
MAX_BYTES = 2 * 1024**3 - 1024**2
MAX_EVENT = 16 * 1024**2
MAX_EXPANSION = 200
_MAX_MANIFEST = _MAX_DIRECTORY = 64 * 1024
_SMALL = 64 * 1024**2
_MAX_FILES = 1_000_000
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    ValueError,
    struct.error,
)


class _Fault(CoralError):
    pass


def verify(path: Path, known: Known) -> Verdict:
    with temporary_folder() as scratch:
        return _unpack(path, RunFolder(scratch), known)


def unpack_for_process(path: Path, known: Known = Known()) -> Path:  # noqa: B008
    atexit.register((until_exit := contextlib.ExitStack()).close)
    scratch = until_exit.enter_context(temporary_folder())
    (folder := RunFolder(scratch / path.name)).path.mkdir()
    for fault in _unpack(path, folder, known)["faults"]:
        raise CoralError(f"{path} does not verify: {fault}.")
    check_room = _room_check(folder.path)
    with contextlib.closing(State(schema.connect(folder.ledger, "ro"))) as state:
        for island, checkpoints in state.checkpoints().items():
            check_room()
            history = History(folder.history(island), folder.scope(island).path)
            history.restore(GitStore(folder.public.store), checkpoints)
    return folder.path


def run_id_of(path: Path) -> str | None:
    """By its manifest alone. None for what is no archive."""
    if path.is_file():
        with contextlib.suppress(KeyError, *_UNREADABLE), zipfile.ZipFile(path) as archive:
            return (signing.read_signed(archive.open(MANIFEST).read(_MAX_MANIFEST)) or {}).get("run")
    return None


def part_digest(part: Any) -> str:
    """Of an open file, which it closes."""
    with part:
        return hashlib.file_digest(part, "sha256").hexdigest()


def expands_too_far(size: int, packed: int) -> bool:
    return size > min(MAX_BYTES, max(_SMALL, MAX_EXPANSION * packed))


def readable_part(name: str, state: State, last: int) -> Iterator[bytes]:
    """The definition and the locks are copied out of the events, for people to read."""
    encoder = json.JSONEncoder(indent=2)
    if name == DEFINITION:
        query = "SELECT max(seq) FROM events WHERE type IN ('run.created', 'run.configured') AND seq <= ?"
        event = state.event(state.rows(query, last)[0][0] or 0)
        yield from map(str.encode, encoder.iterencode(event and event["data"]["definition"]))
        yield b"\n"
        return
    query, seq = "SELECT seq FROM environments WHERE seq <= ? ORDER BY seq", 0
    for number, (seq,) in enumerate(state.rows(query, last)):
        yield b",\n  " if number else b"[\n  "
        for piece in encoder.iterencode((state.event(seq) or {})["data"]):
            yield piece.replace("\n", "\n  ").encode()
    yield b"\n]\n" if seq else b"[]\n"


def _unpack(path: Path, folder: RunFolder, known: Known) -> Verdict:
    os.umask(0o022)  # Sandboxes may run as another user. The scratch folder itself is 0700.
    with path.open("rb") as file:
        try:
            _check_directory(file)
            with zipfile.ZipFile(file) as archive:
                signed, replayed = _take_parts(archive, folder)
        except (CoralError, ConnectionError) as fault:
            return failed(one_line(str(fault), 400).removesuffix("."))
        except _UNREADABLE as error:
            return failed(f"the archive: it is damaged ({one_line(str(error), 200)})")
    with contextlib.closing(State(schema.connect(folder.ledger, "ro"))) as state:
        if replayed.events > signed["events"]:
            replayed.faults.append(f"event {signed['events'] + 1}: nobody has signed it")
        return verdict(
            folder, state, signed, replayed, known, damage=()
        )  # Git checked each object on its way in.


def _check_directory(file: IO[bytes]) -> None:
    """Python reads all of it into memory, however large."""
    if (size := file.seek(0, os.SEEK_END)) > MAX_BYTES:
        raise _Fault(f"the archive: it is over the limit of {format_size(MAX_BYTES)}")
    file.seek(max(size - 42, 0))
    tail = file.read()
    is_plain = len(tail) == 42 and tail[20:24] == b"PK\5\6" and tail[:4] != b"PK\6\7" and tail[-2:] == b"\0\0"
    if not is_plain or int.from_bytes(tail[32:36], "little") > _MAX_DIRECTORY:
        raise _Fault("the archive: it is not one of coral's, or it was cut short")


def _take_parts(archive: zipfile.ZipFile, folder: RunFolder) -> tuple[dict[str, Any], Replay]:
    members = {member.filename: member for member in archive.infolist()}
    for name, member in members.items():
        # Other methods inflate without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _Fault(f"{name}: it is not deflated or stored")
        if expands_too_far(member.file_size, member.compress_size):
            raise _Fault(
                f"{name}: it expands past the limit of {MAX_EXPANSION} times, or {format_size(MAX_BYTES)}"
            )
    signed = _manifest(archive, folder)
    if len(archive.infolist()) != len(members) or members.keys() != {MANIFEST, *signed["files"]}:
        raise _Fault("the archive: its parts are not those that its manifest lists")
    altered = [name for name, digest in signed["files"].items() if part_digest(archive.open(name)) != digest]
    check_room = _room_check(folder.path)
    with archive.open(LEDGER) as lines:
        replayed = rebuild(_lines(lines, check_room), folder.ledger)
    if altered and not replayed.faults:  # An event's fault says more exactly where.
        short = f"; it has {replayed.events:,} of {signed['events']:,} events" * (
            replayed.events != signed["events"]
        )
        raise _Fault(f"{altered[0]}: it is not what was signed{short}")
    if not replayed.faults:
        _lay_out(archive, folder, replayed, check_room)
    return signed, replayed


def _room_check(path: Path) -> Callable[[], None]:
    """A few bytes can stand for a folder or for many rows, so a part's size says little of what it takes."""
    floor = shutil.disk_usage(path).free // 2

    def check() -> None:
        if shutil.disk_usage(path).free < floor:
            raise _Fault("the archive: it takes over half of the free space. Set TMPDIR to a larger disk")

    return check


def _manifest(archive: zipfile.ZipFile, folder: RunFolder) -> dict[str, Any]:
    if MANIFEST not in archive.namelist():
        raise _Fault("the archive: it has no manifest, so it is not one of coral's")
    with archive.open(MANIFEST) as file:
        signed = signing.read_signed(data := file.read(_MAX_MANIFEST))
    if not signed:
        raise _Fault(f"{MANIFEST}: its signature is not valid")
    if signed.get("format") != FORMAT:
        raise _Fault(f"its format is {signed.get('format')}, and this coral reads {FORMAT}. Upgrade coral")
    listed = signed.get("files")
    if not isinstance(listed, dict) or listed.keys() - {PRIVATE} != {LEDGER, COMMITS, DEFINITION, LOCKS}:
        raise _Fault(f"{MANIFEST}: it does not list an archive's parts")
    if type(signed.get("events")) is not int or signed["events"] < 1:
        raise _Fault(f"{MANIFEST}: it signs no event")
    folder.manifest.write_bytes(data)
    return signed


def _lines(file: IO[bytes], check_room: Callable[[], None]) -> Iterator[str]:
    while line := file.readline(MAX_EVENT):
        check_room()
        if len(line) >= MAX_EVENT:
            raise _Fault(f"{LEDGER}: an event is over the limit of {format_size(MAX_EVENT)}")
        yield line.removesuffix(b"\n").decode(errors="replace")


def _lay_out(
    archive: zipfile.ZipFile, folder: RunFolder, replayed: Replay, check_room: Callable[[], None]
) -> None:
    with contextlib.closing(State(schema.connect(folder.ledger, "ro"))) as state:
        forks, last = [fork for (fork,) in state.rows("SELECT id FROM forks")], state.event(replayed.events)
        for name in (DEFINITION, LOCKS) if last else ():  # A known head vouches for the events alone.
            with archive.open(name) as part:
                pieces = readable_part(name, state, replayed.events)
                if any(part.read(len(piece)) != piece for piece in pieces) or part.read(1):
                    raise _Fault(f"{name}: it is not what the events say")
    folder.public.make()
    make_bare_repository(folder.public.store)
    with archive.open(COMMITS) as part, tempfile.TemporaryFile(dir=folder.path) as pack:
        shutil.copyfileobj(part, pack)
        GitStore(folder.public.store).unpack(pack, MAX_SEED_BYTES)
    for fork in forks:
        check_room()
        make_bare_repository(path := RunFolder(folder.path, fork).public.store)
        GitStore(path).link_objects(folder.public.store / "objects")
    for inner in folder.of_grader:
        inner.mkdir()
    if PRIVATE in archive.namelist():
        with archive.open(PRIVATE) as part:
            _take_private(part, folder, check_room)
    folder.lock_file.touch()
    with contextlib.suppress(ValueError, TypeError, OverflowError):  # It times a run that had not stopped.
        os.utime(
            folder.lock_file, (datetime.fromisoformat((last or {}).get("recordedAt", "")).timestamp(),) * 2
        )


def _take_private(part: IO[bytes], folder: RunFolder, check_room: Callable[[], None]) -> None:
    tops = [f"{inner.relative_to(folder.path)}/" for inner in (*folder.of_grader, folder.data)]

    def within(path: str) -> str:
        return next((path.removeprefix(top) for top in tops if path.startswith(top)), "")

    def accept(kind: int, path: str) -> bool:
        check_room()
        has_folder = os.path.isdir((folder.path / path).parent)  # Else one entry could make a hundred.
        return bool(within(path)) and kind != files.REMOVE and has_folder

    files.receive_files(
        Wire(part.read, len),
        str(folder.path),
        accept=accept,
        keep_link=lambda path, target: files.inner_link(within(path), target),
        max_files=_MAX_FILES,
    )
