"""Signed heads and archives: whatever is done to one is found, and a hostile one is refused."""

import contextlib
import hashlib
import io
import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral import api, signing
from coral.blueprint.definition import Definition
from coral.errors import CoralError, Refused
from coral.host import creation
from coral.host.adoption import adopt_if_copied, check_if_touched, sealed_ledger
from coral.ledger import events, outlines
from coral.ledger.chain import canonical, with_identity
from coral.ledger.replay import rebuild
from coral.runs import archives
from coral.runs.folder import RunFolder
from coral.runs.status import status_of
from coral.runs.stores import locate
from coral.sandbox import files
from coral.sharing.documents import Document
from coral.store.git import make_bare_repository
from coral.store.repository import GitStore
from coral.store.seeds import import_seed
from coral.types import Attempt
from tests.benchmarks.growth import grow
from tests.lab import write_files

CHAT, TRACEBACK = "my PIN is 4711", "KeyError: the-answer"


@pytest.fixture(scope="module", autouse=True)
def own_config(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(tmp_path_factory.mktemp("config"))):
        yield


def make_run(path):
    (folder := RunFolder(path)).path.mkdir()
    write_files(path.parent / "seed", {"value.txt": "1"})
    seed = import_seed(creation._lay_out(folder), None, path.parent / "seed", lambda _: lambda _: False)
    with creation._first_events(
        folder, path, Definition(task={"name": "T", "description": "D"}), seed, {}
    ) as first:
        first.append(events.WorkspaceInitialized(agent_id="agent-1", commit=seed), "host")
    write_files(folder.private, {"eval/answers": "the-answer"})
    grow(path, 4)
    with sealed_ledger(folder) as ledger:
        for _ in range(2):
            ledger.append(events.MessageSent.of_text("human/a", ["agent-1"], CHAT), "human/a", evidence=CHAT)
        ledger.append(events.SeedGraded(commit_hash=seed, diagnostics=TRACEBACK), "grader")
        ledger.append(events.RunStopped(reason="operator", detail="", seconds=1), "host")
    return api.Run(path)


class Attested:
    def __init__(self, folder):
        self.run, self.path, self._changed = make_run(folder / "run"), folder / "a.coral", folder / "b.coral"
        self.manifest = self.run.attest(self.path)
        with zipfile.ZipFile(self.path) as archive:
            self.parts = {name: archive.read(name) for name in archive.namelist()}
        self.lines = self.parts["ledger.jsonl"].decode().splitlines()

    def changed(self, parts, *, signed=None):
        """With `signed`, its own publisher signs it anew."""
        parts = self.parts | parts
        if signed is not None:
            hashes = {
                name: hashlib.sha256(data).hexdigest()
                for name, data in parts.items()
                if name != "manifest.json"
            }
            kept = {key: self.manifest[key] for key in ("format", "run", "events", "head")}
            parts["manifest.json"] = signing.sign({**kept, "files": hashes, **signed})
        with zipfile.ZipFile(self._changed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
        return self._changed

    def with_lines(self, lines, *, is_signed=False):
        signed = {"events": len(lines), "head": json.loads(lines[-1])["hash"]} if is_signed else None
        return self.changed({"ledger.jsonl": "".join(f"{line}\n" for line in lines).encode()}, signed=signed)


@pytest.fixture(scope="module")
def attested(tmp_path_factory):
    return Attested(tmp_path_factory.mktemp("attested"))


def rechained(envelopes):
    """As a forger would mend the chain. An outline's hash can be anything, so it keeps its own."""
    lines, previous = [], None
    for seq, envelope in enumerate(envelopes, 1):
        envelope = {key: value for key, value in envelope.items() if key != "previousOutline"}
        envelope |= {"seq": seq, "previousHash": previous and previous["hash"]}
        if link := previous and outlines.link_to(previous):
            envelope["previousOutline"] = link
        lines.append(canonical(previous := envelope if "withheld" in envelope else with_identity(envelope)))
    return lines


@st.composite
def tampering(draw, lines):
    lines, kind = list(lines), draw(st.sampled_from(["edit", "remove", "reorder", "truncate", "repeat"]))
    at, other = draw(st.lists(st.integers(0, len(lines) - 1), min_size=2, max_size=2, unique=True))
    if kind == "edit":
        envelope = json.loads(lines[at])
        place = draw(st.sampled_from([envelope, envelope["data"]]))
        key = draw(
            st.sampled_from(
                sorted(
                    place.keys()
                    - {"seq", "hash", "id", "previousHash", "previousOutline", "withheld", "data", "type"}
                )
            )
        )
        place[key] = place[key] + 1 if type(place[key]) in (int, float) else f"{place[key]}0"
        lines[at] = canonical(envelope)
    elif kind == "reorder":
        lines[at], lines[other] = lines[other], lines[at]
    else:
        lines[at:] = {"remove": lines[at + 1 :], "truncate": [], "repeat": [lines[other], *lines[at:]]}[kind]
    return lines


def test_an_archive_verifies_and_holds_no_words_or_private_files_unless_asked(attested, tmp_path):
    known = {"key": signing.own_key(), "head": attested.run.verify()["head"]}
    found = api.verify_archive(attested.path, **known)
    assert [found[key] for key in ("ok", "events", "commits", "withheld_events")] == [True, 14, 5, 3]
    assert not any(word in b"".join(attested.parts.values()) for word in (b"PIN", b"the-answer", b"salt"))
    with api.open_run(attested.path) as run:
        assert run.attempts() == attested.run.attempts() and run.status()["state"] == "archived"
        assert run.verify(**known) == found and "grown" in run.diff(None, run.attempts()[0].commit_hash)
    attested.run.attest(whole := tmp_path / "whole", ["private", "chat"])
    with api.open_run(whole) as run:
        assert list(run.events()) == list(attested.run.events()) and run.verify(**known)["ok"]
        assert (run.folder.private / "eval/answers").read_text() == "the-answer"
    assert signing.key_file().stat().st_mode & 0o777 == 0o600


@given(st.data())
def test_any_edit_removal_reordering_or_truncation_of_an_attested_ledger_is_found(attested, data):
    found = api.verify_archive(attested.with_lines(data.draw(tampering(attested.lines))))
    assert not found["ok"] and found["faults"][0].startswith(("event ", "ledger.jsonl: "))


@given(st.data())
def test_a_mended_chain_is_found_and_a_known_head_holds_even_the_signer(attested, data):
    lines = rechained(map(json.loads, data.draw(tampering(attested.lines).filter(bool))))
    assert not api.verify_archive(attested.with_lines(lines))["ok"]
    assert not api.verify_archive(attested.with_lines(lines, is_signed=True), head=attested.manifest["head"])[
        "ok"
    ]


def test_a_known_head_holds_what_an_outline_shows(attested):
    *before, seed, last = attested.lines
    changed = attested.with_lines(
        [*before, seed.replace('"score":null', '"score":9.0'), last], is_signed=True
    )
    (fault,) = api.verify_archive(changed, head=attested.manifest["head"])["faults"]
    assert fault == "event 14: it does not follow the event before it"


@settings(max_examples=60)
@given(st.data())
def test_an_archive_with_any_byte_changed_is_refused_or_holds_the_same(attested, data):
    whole = bytearray(attested.path.read_bytes())
    whole[data.draw(st.integers(0, len(whole) - 1))] ^= data.draw(st.integers(1, 255))
    (path := attested.path.with_name("flipped")).write_bytes(whole)
    if api.verify_archive(path, key=attested.manifest["key"])["ok"]:
        with zipfile.ZipFile(path) as archive:
            assert {name: archive.read(name) for name in archive.namelist()} == attested.parts


def test_a_rewrite_passes_alone_but_not_when_held_to_the_key_or_the_head(attested, tmp_path, monkeypatch):
    envelopes = list(map(json.loads, attested.lines))
    assert rechained(envelopes) == attested.lines
    envelopes[3]["data"]["score"] = 99.0
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    forged = attested.with_lines(rechained(envelopes), is_signed=True)
    assert api.verify_archive(forged)["ok"]
    for known, words in (
        ({"key": attested.manifest["key"]}, "not by the key"),
        ({"head": attested.manifest["head"]}, "no event has the hash"),
        ({"extends": envelopes[-2]["hash"]}, "withheld"),
        ({"head": envelopes[1]["hash"]}, "12 events follow"),
    ):
        assert words in api.verify_archive(forged, **known)["faults"][0]
    assert api.verify_archive(forged, extends=envelopes[1]["hash"].upper())["ok"]


def test_a_hostile_archive_is_refused_and_writes_nothing_outside(attested, tmp_path):
    sender = files.FileSender((spool := io.BytesIO()).write)
    sender.add_bytes("public/repo.git/config", b"[core]\nfsmonitor = true")
    sender.add_bytes("private", os.fsencode(tmp_path), files.LINK)
    sender.add_bytes("private/out", b"../ledger.sqlite3", files.LINK)
    sender.add_bytes("private/kept", b"")
    sender.add_bytes("private" + "/a" * 99, b"")
    sender.finish()
    with api.open_run(attested.changed({"private.files": spool.getvalue()}, signed={})) as run:
        assert [path.name for path in run.folder.private.iterdir()] == ["kept"] and run.verify()["ok"]
        with pytest.raises(CoralError, match="can only be read"):
            run.invalidate(run.attempts()[0].commit_hash, "No")
    for parts, signed, words in (
        ({"../outside": b""}, {}, "does not list"),
        ({"more": b""}, None, "not those that its manifest lists"),
        ({"ledger.jsonl": bytes(70 * 1024**2)}, None, "expands past"),
        ({"ledger.jsonl": b"[" * 10**6}, {}, "event 1: it cannot be replayed"),
        ({"ledger.jsonl": b" " * 17 * 1024**2}, {}, "an event is over the limit"),
        ({"ledger.jsonl": b""}, {}, "event 1: the ledger ends"),
        ({"commits.pack": b"PACK"}, {}, "The pack is not valid"),
        (
            {"commits.pack": (empty := b"PACK\0\0\0\2\0\0\0\0") + hashlib.sha1(empty).digest()},
            {},
            "event 1: its commit",
        ),
        ({"definition.json": b"{}\n"}, {}, "not what the events say"),
        ({"environments.json": b"[]\n[]"}, {}, "not what the events say"),
        ({}, {"format": "coral-archive/2"}, "Upgrade coral"),
        ({"manifest.json": b"[]"}, None, "signature is not valid"),
        ({str(number): b"" for number in range(3000)}, None, "not one of coral's"),
    ):
        assert words in api.verify_archive(attested.changed(parts, signed=signed))["faults"][0]
    (cut := tmp_path / "cut").write_bytes(attested.path.read_bytes()[:-5])
    assert "cut short" in api.verify_archive(cut)["faults"][0]


@pytest.mark.parametrize(
    ("seq", "change"),
    [
        (1, lambda event: event["data"]["definition"].update(task={"name": [], "description": ""})),
        (1, lambda event: event["data"]["definition"].pop("run")),
        (3, lambda event: event.update(recordedAt=None)),
        (3, lambda event: event["data"].update(commit_hash=event["data"].pop("commitHash"))),
        (4, lambda event: event["data"].update(interval=[1])),
        (4, lambda event: event["data"].pop("selfReported")),
        (14, lambda event: event["data"].update(seconds=1e308)),
    ],
)
def test_an_event_that_readers_would_trip_over_is_refused(attested, seq, change):
    envelopes = list(map(json.loads, attested.lines))
    change(envelopes[seq - 1])
    found = api.verify_archive(attested.with_lines(rechained(envelopes), is_signed=True))
    assert found["faults"][0].startswith(f"event {seq}: ")


def test_a_run_that_was_cut_short_or_lost_a_commit_says_where_and_is_not_signed_again(tmp_path):
    run = make_run(tmp_path / "run")
    commit = run.attempts(recent=True)[0].commit_hash
    (run.folder.public.store / "objects" / commit[:2] / commit[2:]).rename(tmp_path / "kept")
    assert run.verify()["faults"][0] == f"event 9: its commit {commit} is not in the store"
    (tmp_path / "kept").rename(run.folder.public.store / "objects" / commit[:2] / commit[2:])
    with contextlib.closing(sqlite3.connect(run.folder.ledger)) as database:
        database.executescript(
            "DROP TRIGGER events_stay; DELETE FROM events WHERE seq = 14;"
            "UPDATE run SET seconds = 0, stop_reason = NULL, stop_detail = NULL"
        )
    assert run.verify()["faults"] == ["event 14: the ledger ends before it, though 14 events were signed"]
    for refused in (lambda: check_if_touched(run.folder), lambda: run.attest(tmp_path / "a")):
        with pytest.raises(CoralError, match="event 14"):
            refused()
    run.folder.signed_head.unlink()
    assert "signed head: it is missing" in run.verify()["faults"][0]


def test_events_after_the_signed_head_are_counted_and_fail_a_known_key(tmp_path):
    run = make_run(tmp_path / "run")
    grow(run.folder.path, 5)
    assert [run.verify()[key] for key in ("ok", "events", "signed_events")] == [True, 16, 14]
    assert run.verify(key=signing.own_key())["faults"][0].startswith("event 15: nobody has signed it")


def copied(attested, tmp_path, script=""):
    shutil.copytree(attested.run.folder.path, tmp_path / "copy")
    with contextlib.closing(sqlite3.connect(tmp_path / "copy/ledger.sqlite3")) as database:
        database.executescript(script)
    return api.Run(tmp_path / "copy")


@contextlib.contextmanager
def files_cut_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 100])
@pytest.mark.parametrize("place", ["forks/fork_1/public/repo.git", "history/island.git"])
def test_a_store_that_a_full_disk_left_half_made_spoils_nothing(tmp_path, place, room):
    make_run(tmp_path / "run")
    run, store = api.Run(tmp_path / "run"), tmp_path / "run" / place
    with pytest.raises(OSError), files_cut_at(room):
        make_bare_repository(store)
    assert run.verify()["ok"] and locate(run.folder, run.state.run().seed)
    run.attest(tmp_path / "run.coral")
    make_bare_repository(store)
    with files_cut_at(room):
        make_bare_repository(store)
    assert not GitStore(store).damage()


def test_a_turn_that_was_just_recorded_no_longer_counts_as_running(attested):
    run, agent = attested.run, attested.run.state.agents()[0].id
    activity = {"agents": {}, "grading": [], "running": {agent: 99}}
    shown = status_of(run.folder, run.state, activity)["agents"][0]
    assert shown["running"] == shown["mail"]


def test_an_outline_cannot_stand_for_the_signed_head(attested, tmp_path):
    """Its hash can be anything, so it would lend a real signature to a made-up ledger."""
    folder, envelopes = copied(attested, tmp_path).folder, list(map(json.loads, attested.lines))
    envelopes[3]["data"]["score"] = 99.0
    last = {**envelopes[-3], "hash": (head := attested.manifest["head"]), "id": f"event_14_{head[:12]}"}
    for path in folder.path.glob("ledger.sqlite3*"):
        path.unlink()
    assert not rebuild(rechained([*envelopes[:-1], last]), folder.ledger).faults
    folder.manifest.write_bytes(attested.parts["manifest.json"])
    (fault,) = api.Run(folder.path).verify(key=attested.manifest["key"])["faults"]
    assert fault.startswith("event 14: it was signed, but its words are withheld")


REDEFINE = "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = replace(sql, {!r}, {!r}); "
REDEFINE += "PRAGMA writable_schema = RESET;"


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("CREATE TRIGGER keep BEFORE DELETE ON grants BEGIN SELECT RAISE(IGNORE); END", "its trigger keep"),
        (REDEFINE.format("stamp TEXT NOT NULL", "stamp") + "UPDATE run SET stamp = NULL", "its table run"),
        (
            REDEFINE.format("(budget_class, merit DESC,", "(budget_class, merit ASC,")
            + "REINDEX;"
            + REDEFINE.format("(budget_class, merit ASC,", "(budget_class, merit DESC,"),
            "index attempts_by_class",
        ),
    ],
)
def test_a_copy_whose_database_would_keep_its_grants_or_misrank_is_refused(attested, tmp_path, script, fault):
    (folder := copied(attested, tmp_path, script).folder).origin.unlink()
    with pytest.raises(CoralError, match=fault):
        adopt_if_copied(folder)


def test_a_folder_that_passes_for_an_archive_is_checked_before_it_is_reproduced(attested, tmp_path):
    run = copied(attested, tmp_path, "UPDATE attempts SET shown = json_set(shown, '$.packages', '../..')")
    run.folder.manifest.write_bytes(attested.parts["manifest.json"])
    with pytest.raises(CoralError, match="does not verify: table attempts"):
        run.reproduce()


def test_an_archive_may_take_half_of_the_free_space(attested):
    usages = (mock.Mock(free=free) for free in range(10, 0, -1))
    with mock.patch("shutil.disk_usage", side_effect=usages):
        assert "half of the free space" in api.verify_archive(attested.path)["faults"][0]


def test_an_archive_of_very_plain_data_verifies_and_replaces_no_other_zip(attested, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_SMALL", 1024**2)
    write_files((run := copied(attested, tmp_path)).folder.data, {"zeros": bytes(2 * 1024**2)})
    for _ in range(2):
        run.attest(tmp_path / "a", ["private"])
    assert api.verify_archive(tmp_path / "a")["ok"]
    zipfile.ZipFile(tmp_path / "sheet.xlsx", "w").close()
    with pytest.raises(CoralError, match="is no archive"):
        run.attest(tmp_path / "sheet.xlsx")


def test_an_archive_is_replaced_only_by_one_of_the_same_run(attested, tmp_path):
    shutil.copy(attested.path, target := tmp_path / "a.coral")
    with make_run(tmp_path / "other") as other, pytest.raises(CoralError, match="no archive of this run"):
        other.attest(target)
    assert attested.run.attest(target, ["chat"])["includes"] == ["chat"]


def test_an_archives_checkpoint_gives_only_the_plain_files_of_notes_and_skills(attested, tmp_path):
    run, tree = copied(attested, tmp_path), tmp_path / "checkpoint"
    write_files(tree, {"notes/a.md": "Kept", "skills": "Not a folder", "attempts/planted.json": "{}"})
    (tree / "notes/link.md").symlink_to("a.md")
    make_bare_repository(history := run.folder.history(""))
    checkpoint = import_seed(GitStore(history), None, tree, lambda _: lambda _: False)
    GitStore(run.folder.public.store).link_objects(history / "objects")
    with sealed_ledger(run.folder) as ledger:
        submitted = events.AttemptSubmitted(
            commit_hash=checkpoint,
            agent_id="agent-1",
            title="T",
            parent_hash=ledger.state.run().seed,
            shared_state_hash=checkpoint,
        )
        ledger.append(submitted, "agent/agent-1")
    run.attest(tmp_path / "a.coral")
    public = RunFolder(archives.unpack_for_process(tmp_path / "a.coral")).public
    inner = (public.notes, public.skills, public.attempts)
    assert [path.name for folder in inner for path in folder.iterdir()] == ["a.md"]


def test_a_claimed_change_is_measured_past_attempts_that_crashed():
    line = {"aaaaaaa": (261, None), "bbbbbbb": (None, "aaaaaaa"), "ccccccc": (222, "bbbbbbb")}

    def find(prefix):
        if prefix not in line:
            raise Refused(prefix)
        return Attempt(prefix, "agent-1", "T", score=line[prefix][0], parent_hash=line[prefix][1])

    def doubts(claimed):
        text = f"---\nevidence: {{attempt: ccccccc, score_delta: {claimed}}}\n---\n"
        return list(Document("a.md", text, 0).doubts(find))

    assert doubts(-500) == ["it claims a change of -500, and the true one is -39"] and not doubts(-39)


def test_a_run_and_its_archive_are_not_taken_for_two_without_a_word(attested):
    (row,) = api.compare([attested.run.folder.path, attested.path])
    assert row["caveats"] == ["some runs are copies of one another"] and str(attested.path) in row["scores"]


def test_a_backup_keeps_a_files_holes(attested, tmp_path):
    with ((run := copied(attested, tmp_path)).folder.public.notes / "sparse").open("wb") as file:
        file.write(b"a"), file.seek(2**24), file.write(b"b"), file.truncate(2**25)
    with mock.patch("os.sync"):
        assert run.back_up(tmp_path / "backup") == []
    kept = tmp_path / "backup/public/notes/sparse"
    assert kept.read_bytes() == b"a".ljust(2**24, b"\0") + b"b".ljust(2**24, b"\0")
    assert kept.stat().st_blocks < 1000 and api.Run(tmp_path / "backup").verify()["ok"]


def test_a_backup_keeps_modes_times_and_links_and_names_what_it_cannot_read(attested, tmp_path):
    path = copied(attested, tmp_path).folder.path
    notes, kept = path / "public/notes", tmp_path / "backup/public/notes"
    (notes / "closed").mkdir(0o644), (notes / "link").symlink_to("/nowhere"), os.mkfifo(notes / "pipe")
    (notes / "tool").touch(0o700), os.utime(notes / "tool", (5, 5)), (notes / "secret").touch(0)
    as_a_user = ["setpriv", "--inh-caps=-all", "--bounding-set=-all"] * (os.getuid() == 0)
    script = "import os, sys; os.sync = int; from coral.api import Run; "
    script += "print(Run(sys.argv[1]).back_up(sys.argv[2]))"
    said = subprocess.check_output([*as_a_user, sys.executable, "-c", script, path, tmp_path / "backup"])
    assert said == b"['public/notes/secret']\n" and not (kept / "pipe").exists()
    assert [(kept / name).stat().st_mode & 0o777 for name in ("closed", "tool")] == [0o644, 0o700]
    assert (kept / "tool").stat().st_mtime == 5 and os.readlink(kept / "link") == "/nowhere"
