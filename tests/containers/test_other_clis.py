"""OpenCode, Pi, Cursor and Kiro by their documented streams, and logins that bypass the gateway."""

import base64
import hashlib
import io
import json
import tarfile
from pathlib import Path

import pytest

from coral.blueprint.heartbeats import DEFAULTS
from tests.lab import eventually
from tests.servers import web_server

STAND_IN = Path(__file__).with_name("stand_in_cli.py").read_text()
ENV = {"CURSOR_API_KEY": "dummy-cursor", "KIRO_API_KEY": "dummy-kiro"}
GRANTS = ("--yes", "--grant", "CURSOR_API_KEY", "--grant", "KIRO_API_KEY")
LIMIT = {"stop": {"max_seconds": 600}}
RESUME = {"pi": "--session", "opencode": "--session", "cursor": "--resume", "kiro": "--resume-id"}
BRIEF = {
    "pi": ".pi/agent/AGENTS.md",
    "opencode": ".config/opencode/AGENTS.md",
    "kiro": ".kiro/steering/coral.md",
}


def stand_in(runtime, kind=None):
    return {"runtime": runtime, "runtime_options": {"command": ["python", "-c", STAND_IN, kind or runtime]}}


@pytest.fixture(scope="module")
def team(module_lab):
    # A heartbeat would end a turn before its stream had.
    quiet = [{"name": action.name, "every": 1000} for action in DEFAULTS]
    agents = {"assignments": [stand_in(name) for name in RESUME], "heartbeat": quiet}
    task = module_lab.task(agents=agents, run=LIMIT)
    return module_lab.start(task, *GRANTS, env=ENV)


def calls(run, agent, count):
    path = run.home(agent) / "calls"
    eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [json.loads(line) for line in path.read_text().splitlines()]


def take_turn(run, agent, plan):
    def turns():
        return [
            e["data"] for e in run.events("agent.turn.recorded") if e["data"]["agentId"] == f"agent-{agent}"
        ]

    before = len(turns())
    (run.home(agent) / "draft").write_text(plan)
    (run.home(agent) / "draft").rename(run.home(agent) / "plan")
    return eventually(lambda: turns()[before:])[0]


@pytest.mark.parametrize(("agent", "runtime"), list(enumerate(RESUME, 1)))
def test_outcomes_sessions_and_trajectories_come_from_the_stream(team, agent, runtime):
    (first,) = calls(team, agent, 1)
    brief = (team.home(agent) / BRIEF[runtime]).read_text() if runtime in BRIEF else first["argv"][-1]
    assert "Raise the value." in brief
    assert {name for name in ENV if name in first["env"]} == {f"{runtime.upper()}_API_KEY"} & set(ENV)
    assert ("OPENAI_BASE_URL" in first["env"]) == (runtime in ("pi", "opencode"))

    turn = take_turn(team, agent, "work")
    assert turn["outcome"] == "completed"
    shown = team.coral("logs", f"agent-{agent}", "--turn", turn["turnId"]).text
    assert all(
        text in shown for text in ("tool    $ date", "Title:    streamed", "agent   SAID", "a warning")
    )
    assert f"{RESUME[runtime]} first" in " ".join(calls(team, agent, 2)[1]["argv"])
    assert "BROKE" in take_turn(team, agent, "fail")["failure"]
    assert "exit code 0 with no result" in take_turn(team, agent, "vanish")["failure"]

    if runtime in ("pi", "opencode"):
        calls(team, agent, 4)
        team.coral("restart", f"agent-{agent}", "--fork")
        assert "--fork" in calls(team, agent, 5)[4]["argv"]
        take_turn(team, agent, "work")
        assert team.status()["agents"][agent - 1]["session"] == "forked"
    else:
        assert "no sessions to fork" in team.lab.refusal(
            "restart", f"agent-{agent}", "--fork", "--run", team.path
        )


def test_a_cli_that_hangs_after_its_result_is_ended(team):
    assert take_turn(team, 3, "linger")["outcome"] == "completed"


def test_a_login_needs_its_grants_and_a_limit(lab):
    task = lab.task(agents=stand_in("cursor"))
    assert "Set run.stop.max_seconds" in lab.refusal("start", task, *GRANTS, env=ENV)
    refusal = lab.refusal("start", task, "run.stop.max_seconds=9", env=ENV)
    assert "host:*.cursor.sh" in refusal and "--grant secret:CURSOR_API_KEY" in refusal
    assert "CURSOR_API_KEY, which is not set" in lab.refusal("start", task, "run.stop.max_seconds=9", *GRANTS)


def test_a_subscription_reaches_only_its_own_cli_and_never_the_gateway(lab):
    login = json.dumps({"tokens": {"access_token": "dummy-access", "refresh_token": "dummy-refresh"}})
    env = {"CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-dummy", "CODEX_AUTH_JSON": login}
    members = [stand_in("claude", "cursor"), stand_in("codex", "cursor")]
    task = lab.task(agents={"assignments": members}, sandbox={"secrets": list(env)}, run=LIMIT)
    run = lab.start(task, "--yes", *(f"--grant={name}" for name in env), env=env)
    (claude,), (codex,) = calls(run, 1, 1), calls(run, 2, 1)
    assert [[name in call["env"] for name in env] for call in (claude, codex)] == [
        [True, False],
        [False, True],
    ]
    assert "ANTHROPIC_BASE_URL" not in claude["env"] and "dummy-refresh" not in str(codex)
    assert "model_provider" not in (run.home(2) / ".codex/config.toml").read_text()
    assert (run.home(2) / ".codex/auth.json").readlink() == Path("/tmp/auth.json")
    assert "Not metered or capped" in run.console and run.status()["caps"] is None

    as_key = {"ANTHROPIC_API_KEY": env["CLAUDE_CODE_OAUTH_TOKEN"]}
    assert "never sends through its gateway" in lab.refusal(
        "start", lab.task(), "--runtime", "claude", env=as_key
    )


def test_a_missing_key_is_named_before_anything_is_built(lab):
    unset = dict.fromkeys(("OPENAI_API_KEY", "OPENAI_BASE_URL"), "")
    assert "OPENAI_API_KEY is not set" in lab.refusal("start", lab.task(), "--runtime", "codex", env=unset)
    assert not (lab.folder / "results").exists()


def test_pi_is_installed_at_its_pinned_version_from_the_hosts_npm_registry_on_a_real_node(lab):
    name = "@earendil-works/pi-coding-agent"
    manifest = {"name": name, "version": "1.11.0", "bin": {"pi": "pi.js"}}
    program = """
        console.log(JSON.stringify({type: "session", id: "on-node-" + process.versions.node}));
        if (!process.argv.includes("--version")) setTimeout(() => {}, 1e6);
    """
    package = io.BytesIO()
    with tarfile.open(fileobj=package, mode="w:gz") as tar:
        for path, text in {"package.json": json.dumps(manifest), "pi.js": program}.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size, member.mode = len(text), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))

    def registry(request):
        digest = base64.b64encode(hashlib.sha512(package.getvalue()).digest()).decode()
        dist = {"tarball": f"{url}/pi.tgz", "integrity": f"sha512-{digest}"}
        listing = json.dumps({"name": name, "versions": {"1.11.0": {**manifest, "dist": dist}}}).encode()
        return 200, {}, package.getvalue() if request.path == "/pi.tgz" else listing

    with web_server(registry) as server:
        url = f"http://127.0.0.1:{server.port}"
        run = lab.start(lab.task(agents={"runtime": "pi"}), env={"NPM_CONFIG_REGISTRY": url})
    assert eventually(lambda: run.status()["agents"][0]["session"]).startswith("on-node-22.")
