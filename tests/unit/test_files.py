import io
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral.engine import disk
from coral.errors import Refused
from coral.sandbox import files
from coral.sandbox.wire import Malformed, Wire


def receive(root, entries, **rules):
    buffer = io.BytesIO()
    sender = files.FileSender(buffer.write)
    for kind, path, content in entries:
        sender.add(kind, path, len(content), io.BytesIO(content).read)
    sender.finish()
    files.receive_files(Wire(io.BytesIO(buffer.getvalue()).read, None), str(root), **rules)


@pytest.mark.parametrize("path", ["../out", "/etc/out", "a/../../out", "a//b", ".", "a\0b", "d/" * 200 + "f"])
def test_a_path_cannot_leave_the_root(tmp_path, path):
    (tmp_path / "root").mkdir()
    with pytest.raises(Malformed):
        receive(tmp_path / "root", [(files.FILE, path, b"x")])
    assert list(tmp_path.rglob("*")) == [tmp_path / "root"]


def test_links_are_replaced_and_never_written_through(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir(), outside.mkdir(), (outside / "file").write_text("kept")
    (
        (root / "dir").symlink_to(outside),
        (root / "file").symlink_to(outside / "file"),
        (root / "gone").symlink_to(outside),
    )
    receive(
        root,
        [(files.FILE, "dir/file", b"a"), (files.EXECUTABLE, "file", b"b"), (files.REMOVE, "gone/file", b"")],
    )
    assert (outside / "file").read_text() == "kept"
    assert (root / "dir/file").read_text() == "a" and os.access(root / "file", os.X_OK)


def test_files_and_folders_take_each_others_place(tmp_path):
    receive(tmp_path, [(files.FILE, "a/b/c", b""), (files.FILE, "f", b""), (files.FILE, "x/y/z", b"")])
    receive(tmp_path, [(files.FILE, "a", b"1"), (files.FILE, "f/g", b"2"), (files.REMOVE, "x/y/z", b"")])
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == ["a", "f", "f/g"]


@pytest.mark.parametrize("limit", [{"max_bytes": 5}, {"max_files": 1}])
def test_limits_apply_before_anything_more_is_written(tmp_path, limit):
    with pytest.raises(Refused):
        receive(tmp_path, [(files.FILE, "a", b"123"), (files.FILE, "b", b"456")], **limit)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def paths_of(parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=4).map("/".join)


@given(st.lists(st.tuples(paths_of(["a", "b"]), paths_of(["a", "b", ".", "..", ""])), max_size=6))
def test_no_chain_of_kept_links_leads_out(links):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        receive(
            root, [(files.LINK, path, target.encode()) for path, target in links], keep_link=files.inner_link
        )
        assert all(Path(os.path.realpath(path)).is_relative_to(root) for path, _ in files.walk(str(root)))


def test_disk_usage_counts_hidden_folders_and_follows_no_link(tmp_path):
    own, outside = tmp_path / "own", tmp_path / "outside"
    (own / "hidden").mkdir(parents=True), outside.mkdir()
    (
        (own / "hidden/file").write_bytes(os.urandom(1 << 20)),
        (outside / "file").write_bytes(os.urandom(4 << 20)),
    )
    (own / "link").symlink_to(outside), os.mkfifo(own / "pipe"), (own / "hidden").chmod(0)
    (own / "file-link").symlink_to(outside / "file")
    assert 1 << 20 < disk.usage([own]) < 2 << 20
