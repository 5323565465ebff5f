import hashlib
import os
import struct
import tempfile
import zlib
from unittest import mock

import pytest

from coral.errors import CoralError, Refused
from coral.store.git import GitError, make_bare_repository
from coral.store.repository import EMPTY_TREE, GitStore
from coral.store.seeds import import_checkout, import_seed
from tests.lab import git, write_files

COMMIT, TREE, BLOB = 1, 2, 3


@pytest.fixture
def store(tmp_path):
    make_bare_repository(tmp_path / "store")
    return GitStore(tmp_path / "store")


def seed_of(store, repo=None, overlay=None):
    commit = import_seed(store, repo, overlay, lambda root: lambda path: False)
    with tempfile.TemporaryDirectory() as folder:
        store.write_files(EMPTY_TREE, commit, store.path.parent / folder)
        root = store.path.parent / folder
        return commit, {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_a_seed_keeps_its_bytes_and_names_and_leaves_out_what_is_ignored(store, tmp_path, monkeypatch):
    (
        monkeypatch.setenv("GIT_INDEX_FILE", "/nowhere/index"),
        monkeypatch.setenv("GIT_OBJECT_DIRECTORY", "/nowhere"),
    )
    kept = {
        'é "a"\\ b\n.txt': b"\xef\xbb\xbfline\r\n",
        "nested/x": b"\0",
        ".gitignore": b"*.log",
        ".gitattributes": b"* text",
    }
    write_files(tmp_path / "seed", {**kept, "a.log": "", ".env": "KEY=1", "__pycache__/a.pyc": ""})
    git(tmp_path / "seed/nested", "init"), os.mkfifo(tmp_path / "seed/pipe")
    commit, content = seed_of(store, overlay=tmp_path / "seed")
    assert content == kept and seed_of(store, overlay=tmp_path / "seed")[0] == commit


@pytest.mark.parametrize("state", ["loose", "packed", "detached", "worktree"])
def test_a_repository_gives_its_last_commit_and_no_history(store, tmp_path, state):
    repo = tmp_path / "repo"
    write_files(tmp_path, {"repo/a": "old answer", "seed/b": "laid over"})
    git(repo, "init"), git(repo, "add", "."), git(repo, "commit", "-m", "1")
    write_files(repo, {"a": "new", "b": "under"})
    git(repo, "add", "."), git(repo, "commit", "-m", "2")
    write_files(repo, {"a": "uncommitted"})
    git(
        repo,
        *{
            "loose": ["status"],
            "packed": ["gc"],
            "detached": ["checkout", "--detach"],
            "worktree": ["worktree", "add", "../linked"],
        }[state],
    )
    assert seed_of(store, tmp_path / "linked" if state == "worktree" else repo, tmp_path / "seed")[1] == {
        "a": b"new",
        "b": b"laid over",
    }
    everything = git(store.path, "cat-file", "--batch-all-objects", "--batch")
    assert b"old answer" not in everything and b"under" not in everything


def test_a_repository_that_lacks_its_objects_is_named(store, tmp_path):
    write_files(tmp_path, {"repo/.git/HEAD": "1" * 40})
    with pytest.raises(CoralError, match="cannot be read"):
        seed_of(store, tmp_path / "repo")


class Pack:
    def __init__(self):
        self.objects = []

    def add(self, kind, content, size=None):
        size = len(content) if size is None else size
        header, size = [kind << 4 | size & 15], size >> 4
        while size:
            header[-1] |= 128
            header.append(size & 127)
            size >>= 7
        self.objects.append(bytes(header) + zlib.compress(content))
        name = {COMMIT: b"commit", TREE: b"tree"}.get(kind, b"blob")
        return hashlib.sha1(b"%s %d\0%s" % (name, len(content), content)).digest()

    def tree(self, mode, target, names):
        return self.add(TREE, b"".join(b"%s %s\0%s" % (mode, name, target) for name in names))

    def commit(self, tree, extra=b""):
        who = b"a <a@b> 0 +0000"
        return self.add(
            COMMIT, b"tree %s\n%sauthor %s\ncommitter %s\n\nm\n" % (tree.hex().encode(), extra, who, who)
        )

    def offer(self, store, commit, also=None):
        body = struct.pack(">4sII", b"PACK", 2, len(self.objects)) + b"".join(self.objects)
        with tempfile.TemporaryFile() as file:
            file.write(body + hashlib.sha1(body).digest())
            return store.admit(
                file, commit.hex(), base=EMPTY_TREE, limit=1 << 20, also=also, quarantine=store.path.parent
            )


@pytest.mark.parametrize("count", [1, 150])
def test_a_good_pack_is_kept(store, count):
    pack = Pack()
    entries = b"".join(b"100644 f%03d\0%s" % (n, pack.add(BLOB, b"%d" % n)) for n in range(count))
    commit = pack.commit(pack.add(TREE, entries))
    assert pack.offer(store, commit) == []
    assert (
        len(store.changes(EMPTY_TREE, commit.hex())) == count
        and not store.missing([commit.hex()])
        and not store.damage()
    )


def tree_bomb(pack):
    tree = pack.tree(b"100644", pack.add(BLOB, b""), [b"%d" % n for n in range(10)])
    for _ in range(9):
        tree = pack.tree(b"40000", tree, [b"%d" % n for n in range(10)])
    return pack.commit(tree)


def one_file(name=b"f", mode=b"100644", content=b"x"):
    return lambda pack: pack.commit(pack.tree(mode, pack.add(BLOB, content), [name]))


HOSTILE = {
    "a billion files": tree_bomb,
    "dot dot": one_file(b".."),
    "a git folder": one_file(b".GIT"),
    "a name too long": one_file(b"n" * 300),
    "a link too long": one_file(mode=b"120000", content=b"t" * 5000),
    "a large blob": one_file(content=bytes(2 << 20)),
    "a missing blob": lambda pack: pack.commit(pack.tree(b"100644", bytes(range(20)), [b"f"])),
    "a missing parent": lambda pack: pack.commit(pack.add(TREE, b""), b"parent %s\n" % (b"1" * 40)),
    "a blob for a commit": lambda pack: pack.add(BLOB, b"x"),
    "a commit that was not sent": lambda pack: bytes(range(20)),
    "a delta": lambda pack: (pack.add(7, b"x"), one_file()(pack))[1],
    "a size that lies": lambda pack: (pack.add(BLOB, bytes(10**8), size=1), one_file()(pack))[1],
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_pack_is_refused_and_leaves_nothing(store, kind):
    pack = Pack()
    commit = HOSTILE[kind](pack)
    with pytest.raises(Refused):
        pack.offer(store, commit)
    assert not [
        path
        for path in store.path.parent.rglob("*")
        if path.is_file() and path.name not in ("HEAD", "config")
    ]


def test_a_lost_commit_or_altered_object_is_a_fault(store):
    pack = Pack()
    blob = pack.add(BLOB, b"true")
    commit = pack.commit(pack.tree(b"100644", blob, [b"f"]))
    pack.offer(store, commit)
    assert store.missing([commit.hex(), "1" * 40, blob.hex()]) == ["1" * 40, blob.hex()]
    stored = store.path / "objects" / blob.hex()[:2] / blob.hex()[2:]
    stored.unlink(), stored.write_bytes(zlib.compress(b"blob 4\0fake"))
    assert blob.hex()[2:] in store.damage()


def test_a_commit_cannot_name_what_only_another_scope_has(store, tmp_path):
    make_bare_repository(tmp_path / "island.git")
    island, known, thief = GitStore(tmp_path / "island.git"), Pack(), Pack()
    known.offer(store, one_file(content=b"theirs")(known))
    commit = thief.commit(thief.tree(b"100644", Pack().add(BLOB, b"theirs"), [b"stolen"]))
    with pytest.raises(Refused):
        thief.offer(island, commit, also=store)
    thief.offer(store, commit)


def test_a_checkout_is_copied_as_git_would_add_it(tmp_path):
    top, names = tmp_path / "top", ("kept.log", "new.log", "secret.key", "new.txt", "gone", "moved/key")
    write_files(
        top, {f"part/{name}": "x" for name in names} | {".gitignore": "*.log\nother\n", "other/a": "x"}
    )
    git(top, "init"), git(top, "add", "-f", "part/kept.log", "part/gone", "part/moved")
    write_files(top, {".git/info/exclude": "*.key\n"})
    (top / "part/gone").unlink()
    (top / "part/moved").rename(tmp_path / "outside")
    (top / "part/moved").symlink_to(tmp_path / "outside")
    make_bare_repository(tmp_path / "store")
    store = GitStore(tmp_path / "store")
    for folder, expected in (("part", ["kept.log", "moved", "new.txt"]), ("other", ["a"])):
        commit = import_checkout(store, top / folder, lambda _: False)
        assert [change.path for change in store.changes(EMPTY_TREE, commit)] == expected


def test_git_failing_on_a_full_disk_is_the_disks_fault_whatever_it_says(store):
    with pytest.raises(GitError, match="No space left"):
        store.git.run("cat-file", "-p", "No space left on device")
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=4096)),
        pytest.raises(OSError, match="No space left"),
    ):
        store.git.run("fast-import", feed=b"unwritable\n")
