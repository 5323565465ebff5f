import json
import os
import zlib

import pytest

from coral.blueprint.snapshot import load_snapshot
from coral.errors import CoralError
from coral.host.inspection import inspect
from coral.store import bundles
from tests.lab import git, write_files
from tests.swarms import definition, member, snapshot, trial


def refusal(folder, *overrides):
    with pytest.raises(CoralError) as raised:
        load_snapshot(folder, overrides)
    return str(raised.value)


@pytest.mark.parametrize(
    "id", ["..", ".", "", "a/b", "../x", "a b", "x.lock", "a.commit", ".git", "runtime", "a\n", "x" * 65]
)
def test_an_id_that_cannot_name_a_folder_is_refused(tmp_path, id):
    folder = snapshot(tmp_path, definition(["a", "b", member(id)]))
    assert "definition.agents[2].id" in refusal(folder)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"formatVersion": 2}, "formatVersion is 2"),
        ({"name": "other"}, "its folder's is swarm-"),
        ({"workspaces": {"a": "agents/a"}}, "exactly these keys: a, b"),
        ({"pluginBundles": {"x": "x"}}, "exactly these keys: none"),
        *(
            ({"workspaces": {"a": "agents/a", "b": path}}, "leaves the snapshot")
            for path in ("..", "/etc", "agents/../../x", "..\\x")
        ),
        ({"workspaces": {"a": "agents/a", "b": "."}}, "would show it the tests"),
        ({"workspaces": {"a": "agents/a", "b": "no\0where"}}, "there is no folder"),
        ({"definition": definition("aa", [])}, "two agents have the id a"),
        ({"definition": definition(routes=["ax"])}, "routes[0] names the agent x"),
        ({"definition": definition(tests=[trial(to="x")])}, "sends to agent/x"),
        ({"definition": definition(tests=[{**trial(), "inputEvents": []}])}, "inputEvents"),
        ({"definition": definition(["a", member("b", "often")])}, "turnPolicy"),
        ({"definition": definition(["a", member("b", harness="codex")])}, "b has no model"),
        ({"definition": definition(["a", member("b", options={"role_file": "/etc/passwd"})])}, "role_file"),
        ({"definition": definition(pluginIngress=[{"plugin": "p", "ingressTo": "a"}])}, "names the plugin p"),
        ({"definition": definition(grader={})}, "no folder eval"),
        ({"definition": {}}, "no agents"),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_cause(tmp_path, manifest, message):
    assert message in refusal(snapshot(tmp_path, **manifest))


@pytest.mark.parametrize(
    "place", ["agents/a/link", "agents/a/deep/link", "agents/b", "agents", "snapshot.json", "eval"]
)
def test_a_link_that_leaves_the_folder_is_refused(tmp_path, place):
    folder, outside = (
        snapshot(tmp_path, files={"agents/a/deep/x": ""}),
        snapshot(tmp_path, files={"eval/x": ""}),
    )
    if (folder / place).exists():
        (folder / place).rename(tmp_path / "moved")
    (folder / place).symlink_to(outside / place if (outside / place).exists() else outside / "snapshot.json")
    assert "link or a special file" in (said := refusal(folder)) or "leaves the snapshot's folder" in said


def test_a_special_file_or_a_seed_in_the_graders_folder_is_refused(tmp_path):
    os.mkfifo((folder := snapshot(tmp_path)) / "agents/a/pipe")
    assert "special file" in refusal(folder)
    folder = snapshot(
        tmp_path, definition(grader={}), {"eval/grader.py": ""}, workspaces={"a": "agents/a", "b": "eval"}
    )
    assert "the grader" in refusal(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "at its end"),
        (b'{"name": "a",\n}', "snapshot.json:"),
        (b'{"a": 1, "a": 2}', "given twice"),
        (b'{"a": 1e999}', "not a number"),
        (b'{"a": "\\ud800"}', "not UTF-8"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested"),
        (b" " * 600_000, "512 KiB"),
    ],
    ids=range(8),
)
def test_text_that_is_not_plain_json_is_refused(tmp_path, text, message):
    assert message in refusal(snapshot(tmp_path, files={"snapshot.json": text}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_an_editor_saves_it_loads_the_same(tmp_path, encoding):
    file = (folder := snapshot(tmp_path, description="Café")) / "snapshot.json"
    clean = load_snapshot(folder).manifest
    text = json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False).replace(
        "single-event", "Single-Event"
    )
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_snapshot(file).manifest == clean


def test_unknown_keys_are_dropped_and_named_and_overrides_are_the_operators(tmp_path):
    folder = snapshot(tmp_path, definition(notes="x", sandbox={"allow_hosts": ["example.com"]}))
    found = inspect(folder, ["agents.runtime=claude", "sandbox.memory=1G"])
    assert (found["dropped"], list(found["requests"])) == (["definition.notes"], ["host:example.com"])
    assert [(a["harness"], a["model"], a["command"], a["composer"]) for a in found["agents"]] == [
        ("claude_code", "sonnet", None, "context.py")
    ] * 2
    assert "does not apply to a swarm" in refusal(folder, "agents.count=3")
    assert "cannot set a swarm's definition" in refusal(folder, "swarm.agents=[]")


@pytest.fixture
def with_plugin(tmp_path):
    write_files(
        repository := tmp_path / "plugin",
        {"runtime.mjs": "", "bin/p.mjs": "", "prompt.md": "Use it.", "big": bytes(300_000)},
    )
    for command in ("init -q", "add -A", "commit -qm one", "bundle create ../p.bundle HEAD"):
        git(repository, *command.split())
    good, pin = (tmp_path / "p.bundle").read_bytes(), git(repository, "rev-parse", "HEAD").decode().strip()

    def make(change=bytes, commit=pin):
        plugin = {"id": "p", "command": "p", "commit": commit, "exposedTo": ["a"], "mode": "live"}
        return snapshot(
            tmp_path,
            definition(plugins=[plugin]),
            {"p.bundle": change(good)},
            pluginBundles={"p": "p.bundle"},
        )

    return make


def test_a_bundle_must_be_whole_small_and_hold_its_pin(with_plugin, monkeypatch):
    assert inspect(with_plugin())["plugins"][0]["id"] == "p"
    assert "not a Git bundle" in refusal(with_plugin(zlib.compress))
    assert "damaged" in refusal(with_plugin(lambda data: data[:-30]))
    assert "damaged" in refusal(with_plugin(lambda data: data[:-60] + b"wrong byte" + data[-50:]))
    assert "pinned commit" in refusal(with_plugin(commit="1" * 40))
    os.truncate((large := with_plugin()) / "p.bundle", bundles.MAX_BYTES + 1)
    assert "over the limit of 64M" in refusal(large)
    monkeypatch.setattr(bundles, "_MAX_UNPACKED", 200_000)
    assert "expands to more" in refusal(with_plugin())
