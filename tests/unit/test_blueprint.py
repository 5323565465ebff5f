import pytest

from coral.blueprint import grants
from coral.blueprint.definition import all_keys
from coral.blueprint.grants import Consent, requests_of
from coral.blueprint.heartbeats import actions_of
from coral.blueprint.loader import load_blueprint
from coral.blueprint.places import Places
from coral.blueprint.team import check_team, harnesses_of
from coral.errors import CoralError
from coral.settings import Settings
from tests.lab import git, write_files

BASE = "task:\n  name: Café\n  description: Do it.\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    write_files(
        tmp_path,
        {
            "task/eval/grader.py": "",
            "task/inside/a": "",
            "outside/a": "",
            "outside/SKILL.md": "",
            "outside/preset.yaml": "run: {}",
        },
    )
    monkeypatch.chdir(tmp_path / "task")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def load(text="", *overrides):
        (tmp_path / "task/task.yaml").write_bytes(text if isinstance(text, bytes) else (BASE + text).encode())
        return load_blueprint(tmp_path / "task", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grader:\n  timout: 5", "task.yaml:5: there is no key grader.timout. Did you mean grader.timeout?"),
        (
            "timeout: 5",
            "task.yaml:4: there is no key timeout. Did you mean agents.timeout or grader.timeout?",
        ),
        ("agents:\n  count: many", 'task.yaml:5: agents.count is "many", but should be a whole number.'),
        ("agents:\n  count: true", "task.yaml:5: agents.count is true, but should be a number."),
        ("agents:\n  count: 0", "task.yaml:5: agents.count is 0, but should be greater than or equal to 1."),
        ("grader:\n  private: answers", 'task.yaml:5: grader.private is "answers", but should be a list'),
        ("grader:\n  direction: up", "should be 'maximize' or 'minimize'"),
        ("grader:\n  direction:", "task.yaml:5: grader.direction is null, but should be"),
        ("grader:\n  timeout:\u00a05\n  args: {}", "Replace its no-break spaces"),
        ("grader:\n  protected:\n    - ok\n    - ../x", "task.yaml:7: grader.protected[1]"),
        (
            "sandbox:\n  memory: 4",
            "task.yaml:5: sandbox.memory is 4, but should be at least 1M; write the unit",
        ),
        ("sandbox:\n  allow_hosts: [https://example.com]", "with no scheme or path"),
        ("sandbox:\n  allow_hosts: ['*.com']", "a host such as"),
        ("sandbox:\n  packages: {apt: [-oAPT::Hook=x]}", "a Debian package's name"),
        (
            "sandbox:\n  runtime: runc",
            "task.yaml:5: only the operator can choose sandbox.runtime, with CORAL_RUNTIME",
        ),
        ("grader:\n\ttimeout: 5", "task.yaml:5: this is not valid YAML"),
        ("task:\n  tips: x", "task.yaml:4: `task` is already set on line 1"),
        ("  tips: ${task.nope}", "task.yaml:4: ${task.nope} names a key that is not set"),
        ("  tips: ${task.tips}", "refers to itself"),
        ("x: !!python/object/apply:os.system [id]", "there is no key x"),
        ("x: !!python/name:os.system ''", "not valid YAML"),
        ("x: &x [*x]", "over the limit"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "over the limit",
        ),
        ("x: " + "[" * 5000, "nested more than"),
        (
            "grader:\n  args:\n    a0: xx\n"
            + "".join(f"    a{n + 1}: ${{grader.args.a{n}}}${{grader.args.a{n}}}\n" for n in range(40)),
            "over 4 MiB",
        ),
        (b"task:\n  name: x", "task.yaml:1: task.description is required"),
        (b"", "should hold keys"),
        (BASE.encode("cp1252"), "task.yaml:2: this is not text"),
    ],
)
def test_a_fault_is_named_with_its_line(load, text, message):
    with pytest.raises(CoralError) as error:
        load(text)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_and_type_it(load, encoding):
    text = (
        BASE
        + "agents:\ngrader:\n  direction: Minimize\n  args: {eps: 1e-6, day: 2027-01-02}\n"
        + "sandbox:\n  memory: 2g\n  disk: 1.5 GiB\n"
    )
    definition = load(text.replace("\n", "\r\n").encode(encoding)).definition
    assert (definition.task.name, definition.grader.direction) == ("Café", "minimize")
    assert definition.grader.args == {"eps": 1e-6, "day": "2027-01-02"}
    assert (definition.sandbox.memory, definition.sandbox.disk) == (2 << 30, 3 << 29)


def test_references_merges_and_overrides(load):
    text = "  tips: ${grader.timeout} s in ${HOME}\ngrader:\n  timeout: 5\n"
    text += "  args: {a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}\n"
    definition = load(
        text, "grader.timeout=7", "grader.args.a.x=[a, 1e3]", "run.stop={max_seconds: 2}"
    ).definition
    assert definition.task.tips == "7 s in ${HOME}" and definition.run.stop.max_seconds == 2
    assert definition.grader.args == {"a": {"x": ["a", 1000.0], "y": 2}, "b": {"x": 1, "y": 3}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "agents.cuont=2",
            "The override agents.cuont=2: there is no key agents.cuont. Did you mean agents.count?",
        ),
        ("agnets.count=2", "The override agnets.count=2: there is no key agnets. Did you mean agents?"),
        ("agents.count", "Write key=value"),
        ("task.name.first=x", "name has no keys"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(CoralError) as error:
        load("", override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grader:\n  private:\n    - absent.txt", "task.yaml:6: there is no file or folder absent.txt"),
        ("workspace:\n  data: [inside/a, ../outside/a]", "two paths in workspace.data end in a"),
        ("workspace:\n  repo_path: absent", "task.yaml:5: workspace.repo_path is not a folder"),
        ("workspace:\n  data: [eval/grader.py]", "is private"),
    ],
)
def test_a_missing_or_clashing_path_is_named(load, text, message):
    with pytest.raises(CoralError, match=message):
        Places.of(load(text))


def test_every_key_has_exactly_one_class():
    assert sorted([*grants.INERT, *grants.NESTED_KEYS, *grants.GRANTABLE, *grants.HOST_PATHS]) == sorted(
        all_keys()
    )


def asked(blueprint):
    return requests_of(
        blueprint.definition, blueprint.origins, Settings.model_construct(), Places.of(blueprint)
    )


GREEDY = {
    "grader.trust_submission": "true",
    "grader.parallel.max_workers": "50",
    "grader.private": "[../outside]",
    "grader.holdout.private": "[../outside]",
    "agents.count": "50",
    "workspace.repo_path": "../outside",
    "workspace.data": "[inside/../../outside]",
    "workspace.results_dir": ".ssh",
    "workspace.run_dir": "../outside/run",
    **{
        f"sandbox.{key}": value
        for key, value in {"cpus": "64", "memory": "1T", "pids": "99999", "disk": "1T"}.items()
    },
    "sandbox.image": "own",
    "run.docker_image": "own",
    "grader.sandboxes": "{a: {image: own}}",
    "agents.skills": "[../outside]",
    "agents.runtime_options.mounts": "{../outside: here}",
    "agents.runtime_options.role_file": "../outside/a",
    "preset": "../outside/preset.yaml",
    "agents.research": "true",
    "agents.assignments": "[{count: 9}, {count: 9}]",
    "run.stop.max_cost_usd": "20.5",
    "run.stop.max_tokens": "1e9",
    "sandbox.gpus": "all",
    "sandbox.allow_hosts": "[example.com]",
    "sandbox.secrets": "[KEY]",
}


@pytest.mark.parametrize(
    "key", [*grants.GRANTABLE, *grants.HOST_PATHS, *sorted({*grants.NESTED_KEYS} - {"agents.runtime"})]
)
def test_a_grantable_key_needs_a_grant_unless_the_operator_set_it(load, key):
    *sections, last = key.split(".")
    text = "".join(f"{name}: {{" for name in sections) + f"{last}: {GREEDY[key]}" + "}" * len(sections)
    (request,) = asked(load(text))
    with pytest.raises(CoralError, match="not granted"):
        Consent(yes=request.kind in ("path", "secret"), named=["something else"]).decide(
            [request], {"other": "yes"}
        )
    assert Consent(named=[request.name]).decide([request], {}) == {request.name: "named"}
    assert Consent().decide(asked(load("", f"{key}={GREEDY[key]}")), {}) == {request.name: "override"}


def test_an_ordinary_task_asks_for_nothing(load):
    text = "sandbox: {memory: 1G, packages: {pip: [numpy]}}\n"
    text += "workspace: {repo_path: ., data: [inside], setup: [make]}"
    assert asked(load(text)) == []


def test_overriding_a_neighbour_grants_nothing(load):
    with pytest.raises(CoralError, match="secret:KEY"):
        Consent().decide(asked(load("sandbox: {secrets: [KEY]}", "sandbox={memory: 8G}")), {})


@pytest.mark.parametrize(
    "way", ["seed link", "data link", "git file", "git link", "alternates", "objects link"]
)
def test_indirect_ways_out_of_the_folder_are_requests(load, tmp_path, way):
    task, outside = tmp_path / "task", tmp_path / "outside"
    git(outside, "init")
    if way in ("alternates", "objects link"):
        git(task / "inside", "init")
    {
        "seed link": lambda: (task / "seed").symlink_to(outside),
        "data link": lambda: (task / "data").symlink_to(outside),
        "git file": lambda: (task / "inside/.git").write_text(f"gitdir: {outside}/.git"),
        "git link": lambda: (task / "inside/.git").symlink_to(outside / ".git"),
        "alternates": lambda: (task / "inside/.git/objects/info/alternates").write_text(
            f"{outside}/.git/objects"
        ),
        "objects link": lambda: (task / "inside/.git/objects/ab").symlink_to(outside),
    }[way]()
    (request,) = asked(
        load("workspace: {repo_path: inside, data: [%s]}" % ("data" if way == "data link" else ""))
    )
    assert request.name.startswith(f"path:{outside}")


def team(blueprint):
    check_team(blueprint.definition, blueprint.origins)
    return [
        (harness.name, harness.setup.model, harness.setup.effort, dict(harness.setup.options))
        for harness in harnesses_of(blueprint.definition).values()
    ]


def test_assignments_inherit_what_their_runtime_can_use(load):
    text = "agents:\n  runtime: Claude\n  model: opus\n  effort: high\n  runtime_options: {fast_mode: true}\n"
    text += "  assignments: [{count: 2}, {runtime: openai}, {runtime: pi-agent, model: a/b, effort: low}]"
    assert team(load(text)) == [
        *[("claude_code", "opus", "high", {})] * 2,
        ("codex", "gpt-5.4", "high", {"fast_mode": True}),
        ("pi", "a/b", "low", {}),
    ]


def test_a_runtime_is_told_from_the_model_and_a_replaced_one_takes_its_program_along(load):
    assert team(load("")) == [("claude_code", "sonnet", "", {})]
    assert team(load("", "agents.model=gpt-5")) == [("codex", "gpt-5", "", {})]
    mixed = load("agents: {assignments: [{runtime: claude}, {runtime: codex}]}", "agents.model=opus")
    assert [model for _, model, *_ in team(mixed)] == ["opus", "gpt-5.4"]
    own = "agents: {runtime_options: {command: python 'my agent.py'}}"
    assert team(load(own)) == [("command", "", "", {"command": ["python", "my agent.py"]})]
    assert team(load(own, "agents.runtime=codex")) == [("codex", "gpt-5.4", "", {})]


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ("runtime: cloud", "should be one of claude_code"),
        (
            "runtime: my.module:Agent",
            "task.yaml:5: the runtime my.module:Agent would run .* `runtime: command`",
        ),
        ("runtime: deepseek", "dsh has no adapter"),
        ("runtime: command", "agents have no program"),
        ("runtime_options: {fast_mode: true}", "claude_code has no option fast_mode"),
        ("assignments: [{runtime: codex, runtime_options: {web_search: true}}]", "needs `agents.research"),
        ("assignments: [{modle: x}]", "Did you mean model"),
        ("model: --help", "a model's name"),
    ],
)
def test_a_team_that_cannot_run_is_named(load, agents, message):
    with pytest.raises(CoralError, match=message):
        team(load(f"agents:\n  {agents}"))


def test_a_preset_lies_under_the_file_and_the_overrides(load, tmp_path):
    write_files(
        tmp_path, {"task/base.yaml": "agents: {count: 3, model: opus, timeout: 5}\ngrader:\n  timeout: 9"}
    )
    definition = load("preset: base.yaml\nagents: {count: 2}", "agents.timeout=6").definition
    assert (definition.agents.count, definition.agents.model, definition.agents.timeout) == (2, "opus", 6)
    assert load("", "preset=multi-island").definition.islands.names == ["atlantis", "avalon"]
    write_files(tmp_path, {"task/base.yaml": "grader:\n  timeout: soon"})
    with pytest.raises(CoralError, match=r"base\.yaml:2: grader\.timeout"):
        load("preset: base.yaml")


def test_corals_isolation_keys_load_and_ask_for_nothing(load):
    text = (
        "run: {session: Docker, verbose: false, ui: false, docker_image: ''}\nagents:\n  isolate_user: "
        "agent\n"
    )
    text += (
        "  sandbox: {enabled: true, allow_read: []}\n  gateway: {enabled: true, port: 4001}\n  "
        "reflect_every: 3"
    )
    assert team(load(text)) and asked(load(text)) == []
    assert actions_of(load(text).definition.agents)["reflect"].every == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("agents: {gateway: {enabled: true, config: a.yaml}}", "Run LiteLLM yourself"),
        ("agents: {sandbox: {allowed_domains: [a.test]}}", "sandbox.allow_hosts"),
        ("agents: {meta_evolve: {enabled: true}}", "meta_evolve is not supported. Compare"),
        ("grader: {type: function}", "grader.entrypoint"),
        ("agents: {heartbeat: [{name: mine, every: 2}]}", "needs `every` and a prompt"),
        ("agents: {binding: nobody}", "no binding named nobody"),
        ("islands: {count: 2}", "more islands than agents"),
        ("islands: {migration: {every: 5, rank_window: 6}}", "rank_window of at most"),
        ("sandbox: {python: 3.10}", "in quotes"),
    ],
)
def test_what_cannot_work_here_is_refused_with_its_replacement(load, text, message):
    with pytest.raises(CoralError, match=message):
        team(load(text))


@pytest.mark.parametrize(
    "key",
    [
        "skills: [eval]",
        "runtime_options: {role_file: eval/grader.py}",
        "runtime_options: {mounts: {task.yaml: t}}",
    ],
)
def test_nothing_private_becomes_a_skill_a_role_or_a_mount(load, tmp_path, key):
    write_files(tmp_path, {"task/eval/SKILL.md": ""})
    with pytest.raises(CoralError, match="is private"):
        Places.of(load(f"agents:\n  {key}"))
