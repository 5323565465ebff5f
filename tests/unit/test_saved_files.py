"""Files as people save and type them give the same result, or a message that names the cause."""

import contextlib
import json
import os
from unittest import mock

import pytest

from coral.blueprint import bindings
from coral.blueprint.loader import load_blueprint
from coral.blueprint.places import Places
from coral.blueprint.snapshot import load_snapshot
from coral.blueprint.suite import load_suite
from coral.blueprint.swarm import EXPECTABLE, Swarm
from coral.context import RunContext
from coral.errors import CoralError, Refused
from coral.host import creation
from coral.ledger.storing import EVENT_TYPES
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.library import Library, NoteQuery
from coral.runs.stores import store_of
from coral.settings import load_settings, settings_file
from coral.swarm import proposing
from tests.lab import write_files
from tests.swarms import definition, member, snapshot, trial

TASK = "task: {name: a, description: b}\n"
IN_UTF_8 = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
IN_UNICODE = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Zoë's files").mkdir()
    with mock.patch.dict(
        os.environ, {"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(folder)}, clear=True
    ):
        yield folder


def save(path, text, encoding="utf-8"):
    write_files(path.parent, {path.name: text.replace("\n", "\r\n").encode(encoding)})
    return path


def task_of(folder, text):
    return load_blueprint(save(folder / "task.yaml", TASK + text))


def test_a_number_is_never_read_in_a_base_that_was_not_asked_for(folder):
    grader = task_of(folder, "grader: {timeout: 0300, args: {a: 007, b: 1:30, c: 0x1F, d: 1_000, e: 0}}")
    assert grader.definition.grader.timeout == 300
    assert grader.definition.grader.args == {"a": "007", "b": "1:30", "c": 31, "d": 1000, "e": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grader:\n  timeout: 5:00", 'task.yaml:3: grader.timeout is "5:00", but should be a whole number'),
        (
            'workspace:\n  repo_path: "C:\\Users\\me"',
            "task.yaml:3: .* such as a Windows path, in single quotes",
        ),
        ("sandbox:\n  memory: 1,5G", "should be a size such as 512M"),
    ],
)
def test_what_cannot_be_read_one_way_is_named(folder, text, message):
    with pytest.raises(CoralError, match=message):
        task_of(folder, text)


def test_the_letter_case_of_an_enumerated_value_does_not_matter(folder):
    save(folder / "eval/grader.py", "")
    text = "preset: Multi-Island\n"
    text += "agents: {runtime: BUILTIN, runtime_options: {adapter: Mock, allowed_tools: %s}}"
    for written, tools in (("All", "all"), ("[Read_File]", ["read_file"])):
        loaded = task_of(folder, text % written)
        options = loaded.definition.agents.runtime_options
        assert (loaded.definition.islands.count, options.adapter, options.allowed_tools) == (2, "mock", tools)
        assert Places.of(loaded).preset is None
    plugin = {"id": "p", "command": "p", "commit": "1" * 40, "mode": "Live", "services": ["Composio"]}
    test = {**trial(expect="Agent.Turn.Recorded"), "inputEvents": [{"type": "COMMUNICATION.SENT"}]}
    swarm = Swarm.model_validate(definition(plugins=[plugin], tests=[test]))
    assert (swarm.plugins[0].mode, swarm.plugins[0].services) == ("live", ["composio"])
    assert swarm.tests[0].expect.event_type == "agent.turn.recorded"


@pytest.mark.parametrize("expected", ["agent.turn.recoded", "swarm.revision.proposed"])
def test_a_test_that_could_never_pass_is_refused(folder, expected):
    with pytest.raises(CoralError, match=f"the test works expects {expected}, .* one of communication.sent"):
        load_snapshot(snapshot(folder, definition(tests=[trial(expect=expected)])))
    assert set(EXPECTABLE) <= EVENT_TYPES.keys()


@IN_UTF_8
def test_settings(folder, encoding):
    save(settings_file(), '# Zoë\nmemory = "2g"\ndisk = "1.5 GiB"\nmax_tokens = 2e6\ncpus = 1e-1\n', encoding)
    with mock.patch.dict(os.environ, CORAL_CPUS="3"):
        own = load_settings()
    assert (own.memory, own.disk, own.max_tokens, own.cpus) == (2 << 30, 3 << 29, 2_000_000, 3)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("cpus = 1", "utf-16", "settings.toml is not UTF-8"),
        ("# Zoë", "cp1252", "settings.toml is not UTF-8"),
        ("\nmemory = 2G", "utf-8", 'line 2.*memory = "2G"'),
        ("memroy = 1", "utf-8", "there is no setting memroy. There are cpus, memory"),
        ("cpus = inf", "utf-8", "cpus .* finite"),
    ],
)
def test_settings_that_cannot_be_read_are_named(folder, text, encoding, message):
    save(settings_file(), text, encoding)
    with pytest.raises(CoralError, match=message):
        load_settings()


@IN_UNICODE
def test_bindings(folder, encoding):
    text = "default: zoë\nagents:\n  zoë:\n    runtime: Codex\n    role_file: ~nobody-here/my rôle.md\n"
    save(bindings.default_file(), text, encoding)
    agents = task_of(folder, "").definition.agents
    assert agents.runtime == "codex" and agents.runtime_options.role_file.endswith("-here/my rôle.md")


@IN_UNICODE
def test_a_suite(folder, encoding):
    text = (
        "tasks:\n- path: ma tâche\n  threshold: 1e-6\nconfigurations:\n  Économe:\n    sandbox.memory: 2g\n"
    )
    save(folder / "ma tâche/task.yaml", TASK, encoding)
    _, (cell,) = load_suite(save(folder / "my suite.yaml", text, encoding))
    assert (cell.task, cell.configuration, cell.threshold) == ("ma tâche", "Économe", 1e-6)
    assert load_blueprint(cell.path, cell.overrides).definition.sandbox.memory == 2 << 30


@IN_UNICODE
def test_a_snapshots_seeds_and_a_proposal(folder, encoding):
    content = "Tu es Zoë.\r\n".encode(encoding)
    files, workspaces = {"mes agents/é/à lire.md": content}, {"a": "agents/a", "b": "mes agents\\é"}
    loaded = load_snapshot(snapshot(folder, files=files, workspaces=workspaces))
    (run := RunFolder(folder / "run")).scratch.mkdir(parents=True)
    creation.deploy(run, loaded, {})
    swarm = definition(["a", member("b", "Batch-Events")], sandbox={"memory": "2g"})
    text = json.dumps({"definition": swarm, "reason": "Café"}, indent=2, ensure_ascii=False)
    with contextlib.closing(Ledger(run.ledger)) as ledger:
        context = RunContext(
            run, ledger, store_of(run), None, loaded.blueprint.definition, None, "", "", None
        )
        assert context.store.read(ledger.state.heads()["b"], "à lire.md") == content
        draft = proposing.draft(context, text.replace("\n", "\r\n").encode(encoding), "next", None, None)
        with pytest.raises(Refused, match="next is not UTF-8"):
            proposing.draft(context, text.encode("cp1252"), "next", None, None)
    assert (draft.reason, draft.swarm.agents[1].turn_policy) == ("Café", "batch-events")
    assert draft.swarm.sandbox.memory == 2 << 30


def library_of(folder, encoding):
    public = RunFolder(folder).public
    save(public.notes / "mon idée.MD", "---\nclaim: Café helps\nstatus: Confirmed\n---\nSee.\n", encoding)
    save(public.skills / "à faire/SKILL.md", "---\ndescription: Brew café\n---\nBoil.\n", encoding)
    return Library(RunFolder(folder), [""], mock.Mock(side_effect=Refused))


@IN_UTF_8
def test_notes_and_skills(folder, encoding):
    library = library_of(folder, encoding)
    assert "Café helps" in library.notes(NoteQuery(status="confirmed"), False)
    assert "cites no attempt" in library.notes(NoteQuery(audit=True), False)
    assert json.loads(library.skills(None, True)) == [{"name": "à faire", "description": "Brew café"}]


def test_notes_and_skills_in_utf_16_are_listed_with_the_cause(folder):
    library = library_of(folder, "utf-16")
    for listing in (library.notes(NoteQuery(audit=True), False), library.skills(None, False)):
        assert "not UTF-8" in listing
