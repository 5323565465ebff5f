"""Writes a run as one signed archive. docs/evidence.md has the format."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import coral
from coral import signing
from coral.durable import sync
from coral.errors import CoralError
from coral.json_text import leaves
from coral.ledger import outlines
from coral.ledger.chain import canonical
from coral.ledger.replay import named_commits
from coral.runs import archives
from coral.runs.run import Run
from coral.runs.stores import all_stores
from coral.sandbox import files
from coral.store.repository import GitStore
from coral.text import format_size

EXTRAS = ("private", "chat", "secrets")
_SHORTEST_SECRET = 8
_SHORTEST_TOKEN = 20


def attest(run: Run, target: Path, include: Collection[str] = ()) -> dict[str, Any]:
    """Returns the manifest."""
    if unknown := set(include) - set(EXTRAS):
        raise CoralError(f"An archive cannot include {min(unknown)}. It can: {', '.join(EXTRAS)}.")
    if run.folder.manifest.exists():
        raise CoralError("That is an archive already.")
    if target.exists() and archives.run_id_of(target) != run.state.run().id:
        raise CoralError(f"{target} is there already, and is no archive of this run. Name another file.")
    secrets = {} if "secrets" in include else _granted_secrets(run)
    if not (checked := run.verify())["ok"]:
        raise CoralError(f"The run does not verify, so it is not signed: {checked['faults'][0]}.")
    last = _last_whole_event(run, checked["events"], include)
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent) as scratch:
        parts = Path(scratch)
        commits, store = _write_ledger(run, last["seq"], include, parts), all_stores(run.folder)
        with (parts / archives.COMMITS).open("wb") as pack:
            store.write_pack(commits, pack)
        if "private" in include:
            _write_private(run, parts / archives.PRIVATE)
        _check_secrets(secrets, store, commits, parts / archives.LEDGER)
        statement = {
            "format": archives.FORMAT,
            "coral": coral.__version__,
            "run": run.state.run().id,
            "events": last["seq"],
            "head": last["hash"],
            "includes": sorted(set(include)),
            "files": {path.name: archives.part_digest(path.open("rb")) for path in sorted(parts.iterdir())},
        }
        (parts / archives.MANIFEST).write_bytes(manifest := signing.sign(statement))
        _zip(sorted(parts.iterdir()), draft := parts / "archive")
        sync(draft)
        draft.replace(target)
    return dict(json.loads(manifest))


def _last_whole_event(run: Run, seq: int, include: Collection[str]) -> dict[str, Any]:
    """An outline is vouched for by the event after it, so the archive of a live run cannot end with one."""
    while (event := run.state.event(seq)) and outlines.kind_of(event) not in (None, *include):
        seq -= 1
    assert event
    return event


def _write_ledger(run: Run, last: int, include: Collection[str], parts: Path) -> list[str]:
    """Returns the commits that it names."""
    commits: dict[str, None] = {}
    with (parts / archives.LEDGER).open("w") as file:
        for line in run.state.event_lines(last=last):
            envelope = json.loads(line)
            is_whole = outlines.kind_of(envelope) in (None, *include)
            print(line if is_whole else canonical(outlines.outline(envelope)), file=file)
            commits |= dict.fromkeys(commit for _, commit in named_commits(envelope))
    for name in (archives.DEFINITION, archives.LOCKS):
        (parts / name).write_bytes(b"".join(archives.readable_part(name, run.state, last)))
    return list(commits)


def _write_private(run: Run, target: Path) -> None:
    with target.open("wb") as file:
        sender = files.FileSender(file.write)
        for folder in (*run.folder.of_grader, run.folder.data):
            for path, status in files.walk(str(folder)):
                name = os.path.relpath(path, run.folder.path)
                if stat.S_ISLNK(status.st_mode):
                    sender.add_bytes(name, os.readlink(os.fsencode(path)), files.LINK)
                elif stat.S_ISDIR(status.st_mode):
                    sender.add(files.FOLDER, name)
                else:
                    sender.add_file(name, path)
        sender.finish()


def _granted_secrets(run: Run) -> dict[str, str]:
    granted = (json.loads(line)["data"]["request"] for line in run.state.event_lines(0, "grant.recorded"))
    names = {re.split("[:/]", request)[-1] for request in granted if request.startswith("secret:")}
    if unset := sorted(name for name in names if not os.environ.get(name)):
        raise CoralError(
            f"The run was given {', '.join(unset)}, which an agent may have committed. Export that, so that "
            "coral can look for it, or add `--include secrets`."
        )
    return {name: os.environ[name] for name in names}


def _check_secrets(values: dict[str, str], store: GitStore, commits: list[str], ledger: Path) -> None:
    forms = {
        form: name
        for name, value in values.items()
        for text in _texts_in(value)
        for form in (os.fsencode(text), json.dumps(text)[1:-1].encode())
    }
    for place, source in _contents(store, commits, ledger) if forms else ():
        tail, longest = b"", max(map(len, forms))
        while chunk := source.read(1024**2):
            tail = tail[-longest:] + chunk
            for name in (name for form, name in forms.items() if form in tail):
                raise CoralError(
                    f"The value of {name} is in {place}, which cannot be left out. Revoke that secret, "
                    "and then add `--include secrets`."
                )


def _texts_in(secret: str) -> Iterator[str]:
    """A login in JSON is written anew on its way, but its tokens stay. A very short value is in any text."""
    yield from [secret] * (len(secret) >= _SHORTEST_SECRET)
    with contextlib.suppress(ValueError):
        inner = (value for _, value in leaves(json.loads(secret)))
        yield from (text for text in inner if isinstance(text, str) and len(text) >= _SHORTEST_TOKEN)


def _contents(store: GitStore, commits: list[str], ledger: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with ledger.open("rb") as file:
        yield "an event", file
    objects = store.git.run(
        "rev-list", "--objects", "--no-object-names", "--stdin", feed="\n".join(commits).encode()
    )
    with store.git.stream("cat-file", "--batch", "--buffer", feed=objects) as output:
        yield "a commit", output


def _zip(members: Sequence[Path], target: Path, stored: Collection[str] = (archives.COMMITS,)) -> None:
    if any(path.stat().st_size > archives.MAX_BYTES for path in members):
        raise CoralError(f"No part of an archive may be over {format_size(archives.MAX_BYTES)}.")
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in members:
            archive.write(path, path.name, zipfile.ZIP_STORED if path.name in stored else None)
        packed = archive.infolist()
    # A reader would take such a part for a bomb.
    if tight := [m.filename for m in packed if archives.expands_too_far(m.file_size, m.compress_size)]:
        _zip(members, target, [*stored, *tight])
    if target.stat().st_size > archives.MAX_BYTES:
        raise CoralError(f"An archive may hold {format_size(archives.MAX_BYTES)}, and this run has more.")
