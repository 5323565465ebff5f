"""The command line as an operator meets it."""

import fcntl
import grp
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import sys
import tempfile
import termios
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from coral.cli import make_app
from tests.lab import ROOT, eventually, write_files
from tests.models import model_server

WORKER = "echo $(( $(cat value.txt) + 1 )) > value.txt; coral eval -m '[bold]more[/] work'; sleep 600"


def test_init_makes_a_task_that_validates_and_runs_in_a_long_path(lab):
    home = lab.folder / ("a folder: with spaces, é and a long name " * 4).strip()
    home.mkdir()
    lab.coral("init", "my task", "--name", 'The "first": one', cwd=home)
    assert lab.validate("my task", cwd=home)["score"] == pytest.approx(0.70616847)
    status = lab.coral(
        "start", "-c", "my task/task.yaml", "--json", "run.stop.max_real_attempts=4", cwd=home
    ).json
    assert (status["task"], status["real_attempts"]) == ('The "first": one', 4)
    assert (home / "results/the-first-one/latest").resolve() == home / status["run"]
    assert len(lab.coral("log", "--json", cwd=home / "my task").json) == 4
    assert "not empty" in lab.refusal("init", "my task", cwd=home)


def test_detached_runs_are_listed_found_and_stopped(lab):
    task = lab.task(agent=WORKER)
    try:
        first, second = (
            lab.coral("start", task, "-d", "--json", f"task.name={name}").json for name in ("One", "Two")
        )
        assert {run["task"]: run["state"] for run in lab.coral("runs", "--json").json} == {
            "One": "running",
            "Two": "running",
        }
        assert lab.coral("status", "--task", "One", "--json").json["id"] == first["id"]
        assert (
            lab.coral("status", "--run", os.path.basename(second["run"]), "--json").json["id"] == second["id"]
        )
        assert "no agent 'agent-9'" in lab.refusal("send", "--to", "agent-9", "--text", "hi")
    finally:
        stopped = lab.coral("stop", "--all", "--json").json["stopped"]
    assert sorted(stopped) == sorted([first["run"], second["run"]])
    assert "stopped: the operator stopped it" in lab.coral("runs", "-v").text
    for command in (["stop"], ["send", "--to", "agent-1", "--text", "hi"]):
        assert "is not running. `coral resume" in lab.refusal(*command)
    assert "No attempt's hash starts with ffffff" in lab.refusal("show", "ffffff")


def test_resume_delivers_an_instruction(lab):
    run = lab.start(lab.task())
    run.coral("stop")
    run.resume("-i", "change course")
    eventually(lambda: any("change course" in prompt for prompt in run.prompts()))


def test_a_program_that_does_not_exist_ends_the_run_with_that_reason(lab):
    refusal = lab.refusal("start", lab.task(), "agents.runtime_options.command=[pyhton]")
    assert "No agent can go on" in refusal and "pyhton cannot be started: No such file" in refusal


def test_no_engine_no_task_and_no_run_each_get_one_message(lab):
    env = {"DOCKER_HOST": f"unix://{lab.folder}/absent.sock"}
    for command in (["start", lab.task()], ["validate", lab.task()], ["demo"], ["prune"]):
        assert f"No Docker engine answers at {env['DOCKER_HOST']}" in lab.refusal(*command, env=env)
    assert "No Docker engine answers" in lab.coral("doctor", env=env, code=1).text
    assert "There is no task at nowhere" in lab.refusal("start", "nowhere")
    assert "--run DIR" in lab.refusal("status")
    assert "CORAL_MEMORY" in lab.refusal("start", lab.task(), env={"CORAL_MEMORY": "lots"})
    tests = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=ROOT, env={**lab.env, **env}, capture_output=True, text=True
    )
    assert tests.returncode and "The tests run real containers. No Docker engine answers" in tests.stderr


class Terminal:
    def __init__(self, lab, *arguments):
        self.text = ""
        self._screen, inner = pty.openpty()
        fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        command = ["setsid", "--ctty", *lab.command, *map(str, arguments)]
        self.process = subprocess.Popen(
            command, cwd=lab.folder, env={**lab.env, "TERM": "xterm"}, stdin=inner, stdout=inner, stderr=inner
        )

    def expect(self, pattern):
        def shown():
            if select.select([self._screen], [], [], 0.1)[0]:
                self.text += os.read(self._screen, 65536).decode(errors="replace")
            return re.search(pattern, re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.text), re.DOTALL)

        eventually(shown)

    def type(self, keys):
        os.write(self._screen, keys.encode())


def test_a_terminal_is_asked_once_and_gets_the_live_view(lab):
    task = lab.task(agent=WORKER, sandbox={"memory": "5G", "pids": 2000})
    declined = Terminal(lab, "start", task)
    declined.expect(r"5G of memory.*2000 processes.*\[y/N\]")
    declined.type("\n")
    assert declined.process.wait(30) == 1

    terminal = Terminal(lab, "start", task)
    try:
        terminal.expect(r"\[y/N\]")
        terminal.type("y\n")
        terminal.expect(
            r"Leaderboard.*2 +improved +agent-1 .*\[bold\]more\[/\] work.*agent-1 +working.*Queue"
        )
        terminal.type("\x03")
        terminal.expect("Carry on with: coral resume")
        assert terminal.process.wait(30) == 0 and terminal.text.count("[y/N]") == 1
    finally:
        terminal.process.kill()


@pytest.fixture
def home():
    """Outside pytest's own folders, which only their owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_an_ordinary_user_can_run_and_then_delete_everything(lab, home):
    lab.validate(lab.task())
    become = []
    if os.getuid() == 0:
        os.chown(home, 54321, 54321)
        become = ["setpriv", "--reuid=54321", "--regid=54321", f"--groups={grp.getgrnam('docker').gr_gid}"]
        # coral may be installed where only root can read. This lends it reading, and never writing.
        lab.command = [
            *become,
            "--inh-caps=+dac_read_search",
            "--ambient-caps=+dac_read_search",
            *lab.command,
        ]
    lab.env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    agent = """
        mkdir -p ~/locked/in $CORAL_PUBLIC/notes/locked
        touch ~/locked/in/file $CORAL_PUBLIC/notes/locked/file
        chmod 0 ~/locked/in ~/locked $CORAL_PUBLIC/notes/locked; id -u > value.txt; coral eval -m mine
    """
    task = lab.task(agent=agent, at=home / "task")
    status = lab.coral("start", task, "--json", "run.stop.max_real_attempts=1", cwd=home).json
    assert status["best"]["score"] == (os.getuid() or 54321)
    subprocess.run([*become, "rm", "-r", "-f", "results"], cwd=home, check=True)
    assert not (home / "results").exists()


def test_the_demo_searches_shares_and_draws_from_an_installed_wheel(lab):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (built,) = (lab.folder / "dist").iterdir()
    with zipfile.ZipFile(built) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"coral"}
        wheel.extractall(lab.folder / "site")
    lab.env["PYTHONPATH"] = str(lab.folder / "site")
    demo = lab.coral("demo", "--json", "run.stop={max_real_attempts: 5, score_threshold: 2.634}")
    assert "not a language model" in demo.errors and demo.json["best"]["score"] > 2.55
    assert str(lab.folder / "site") in lab.coral("events", "--type", "run.created").text
    assert len(ElementTree.parse(demo.json["picture"]).findall("{*}circle")) == 26
    assert "the best of" in "".join(
        path.read_text() for path in lab.folder.glob("results/*/latest/public/notes/*.md")
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("circles[0] = (0.0625, 0.0625, 0.0625)", None),
        ("circles[0] = (math.nextafter(0.0625, 1), 0.0625, 0.0625)", "Circles 0 and 1 overlap"),
        ("circles[0] = (math.nextafter(0.0625, 0), 0.0625, 0.0625)", "inside the square"),
        ("circles[0] = (0.5, 0.9, math.nan)", "finite"),
        ("circles.pop()", "25 circles"),
    ],
)
def test_the_circle_grader_has_no_tolerance(lab, change, problem):
    task = shutil.copytree(ROOT / "graders/circle-packing", lab.folder / "circles")
    touching = "circles = [((i % 8 + 0.5) / 8, (i // 8 + 0.5) / 8, 1 / 16) for i in range(26)]"
    write_files(task, {"seed/solution.py": f"import math\n{touching}\n{change}\ndef pack(): return circles"})
    result = lab.validate(task)
    assert result["score"] == (None if problem else 26 / 16)
    assert (problem or "valid") in result["feedback"]


def test_bindings_are_made_checked_used_and_removed(lab):
    write_files(lab.folder, {"role.md": "Be the CRITIC."})
    program = "sh -c 'cat > ~/heard; date > n; coral eval -m $CORAL_MODEL'"
    make = ("setup", "agent", "--non-interactive", "--name")
    lab.coral(
        *make, "mine", "--runtime", "command", "--command", program, "--model", "m", "--role-file", "role.md"
    )
    lab.coral(*make, "big", "--runtime", "claude", "--command", "claude", "--model", "opus", "--default")
    assert "should be one of" in lab.refusal(*make, "bad", "--runtime", "cloud")
    assert "big (default)" in lab.coral("agents", "list").text and "codex" in lab.coral("setup").text
    with model_server() as server:
        lab.coral("agents", "doctor", env=server.env)
        assert [seen.body["model"][:11] for seen in server.seen] == ["claude-opus"]
    assert "did not answer" in lab.coral("agents", "doctor", "big", code=1).text

    task = lab.task(
        agents={"runtime": None, "binding": "mine", "model": "own"}, run={"stop": {"max_real_attempts": 1}}
    )
    status = lab.coral("start", task, "--json").json
    assert status["best"]["title"] == "own"
    assert "Be the CRITIC." in Path(status["run"], "agents/agent-1/home/heard").read_text()
    lab.coral("agents", "remove", "big")
    assert lab.coral("agents", "list", "--json").json["default"] == ""


def test_the_assistants_skill_installs_for_both_clis_and_names_real_commands(lab):
    lab.coral("skill")
    first, second = (
        (lab.folder / f"home/{name}/skills/coral/SKILL.md").read_text() for name in (".claude", ".agents")
    )
    assert first == second and first.startswith("---\nname: coral\n")
    assert set(re.findall(r"`coral (\w+)", first)) <= {
        command.name for command in make_app().registered_commands
    }
