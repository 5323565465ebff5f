"""Runs the real `coral` command on tasks made on the spot, with an environment that holds no keys."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import docker
import yaml

from coral.runs.run import Run

ROOT = Path(__file__).parent.parent
CORAL = [str(Path(sys.executable).with_name("coral"))]
DUMMY_KEY = "sk-dummy-key-that-stays-on-the-host"

# What it takes to reach the engine and the package sources, and nothing else.
_PASSED_ON = (
    "PATH",
    "DOCKER_",
    "PIP_",
    "SSL_CERT_",
    "REQUESTS_CA_BUNDLE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
)

# Those that import much. The rest are quick, and always start from nothing.
_PRELOADABLE = {
    *("start", "create", "resume", "validate", "inspect", "ui", "serve", "bench", "fork", "approve", "deny"),
    *("verify", "attest", "reproduce", "regrade", "invalidate", "holdout"),
}

READS_VALUE = """
    def evaluate(self):
        return float(Path(self.codebase_path, "value.txt").read_text())
"""

# An agent that runs whatever the test hands it. A job of `exit N` ends its turn.
PUPPET = """
import os, pathlib, subprocess, sys, time
home = pathlib.Path.home()
with open(home / "prompts", "a") as prompts:
    prompts.write(sys.stdin.read() + "\\f")
while True:
    for job in sorted(home.glob("*.job")):
        script = job.read_text()
        job.unlink()
        if script.startswith("exit "):
            sys.exit(int(script.split()[1]))
        with open(job.with_suffix(".out"), "w") as out:
            code = subprocess.call(["bash", "-c", script], stdout=out, stderr=out, stdin=subprocess.DEVNULL)
        job.with_suffix(".tmp").write_text(str(code))
        job.with_suffix(".tmp").rename(job.with_suffix(".code"))
    time.sleep(0.02)
"""
RUNNING = re.compile(r"Running [\d,]+ agent")  # A set-up step says "Running" too.


def eventually(condition, seconds=60):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"never became true: {condition.__code__}"
        time.sleep(min(0.02 + waited / 20, 0.1))  # Asking takes processor time from what is awaited.
    return result


def containers(label):
    with contextlib.closing(docker.from_env()) as client:
        return client.api.containers(all=True, filters={"label": label})


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())


def grader_source(body):
    head = "import json, os, subprocess, sys, tempfile, time\nfrom pathlib import Path\n"
    head += "from coral.grader import *\nfrom coral.types import *\n\nclass Grader(TaskGrader):\n"
    return head + textwrap.indent(textwrap.dedent(body), "    ")


def git(folder, *arguments, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    result = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, env=env, capture_output=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@dataclass
class Output:
    code: int
    text: str
    errors: str = ""

    @property
    def json(self):
        return json.loads(self.text)


class Lab:
    def __init__(self, folder, cache, preloaded=None):
        self.folder = folder
        self._preloaded = preloaded
        self.command = CORAL
        self.env = {name: value for name, value in os.environ.items() if name.upper().startswith(_PASSED_ON)}
        self.env.setdefault("DOCKER_CONFIG", str(Path.home() / ".docker"))
        if (pip_config := Path.home() / ".config/pip/pip.conf").exists():
            self.env.setdefault("PIP_CONFIG_FILE", str(pip_config))
        self.env |= {"HOME": str(folder / "home"), "XDG_CACHE_HOME": str(cache), "LANG": "C.UTF-8"}
        self.env |= {"ANTHROPIC_API_KEY": DUMMY_KEY, "OPENAI_API_KEY": DUMMY_KEY}
        # So that no test can reach a real provider, even by mistake.
        self.env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"), "http://127.0.0.1:0")
        self._numbers = itertools.count(1)
        self._processes = []

    def task(self, grader=READS_VALUE, files=None, agent=None, at=None, **sections):
        """`agent` is a shell script, or else the puppet. Keywords are sections; `grading` is `grader:`."""
        folder = at or self.folder / f"task-{next(self._numbers)}"
        command = ["bash", "-c", textwrap.dedent(agent)] if agent else ["python", "-S", "-c", PUPPET]
        config = {"task": {"name": "Trial", "description": "Raise the value."}, **sections}
        config["grader"] = config.pop("grading", {})
        own = {"runtime", "assignments"} & set(config.get("agents", {}))
        config["agents"] = {
            **({} if own else {"runtime": "command", "runtime_options": {"command": command}}),
            "restart_burst_threshold": 0,
            **config.get("agents", {}),
        }
        basics = {"task.yaml": yaml.safe_dump(config), "seed/value.txt": "1\n"}
        write_files(
            folder,
            {**basics, **({"eval/grader.py": grader_source(grader)} if grader else {}), **(files or {})},
        )
        return folder

    def _launcher(self, arguments, env):
        """A fork takes no wrapper or options for Python, and has no pipes for a detached run to let go of."""
        is_plain = self.command == CORAL and not any(name.startswith("PYTHON") for name in env)
        is_slow = not _PRELOADABLE.isdisjoint(arguments[:1]) and {"--detach", "-d"}.isdisjoint(arguments)
        return (is_plain and is_slow and self._preloaded) or subprocess

    def coral(self, *arguments, code=0, env=None, cwd=None, seconds=600, typed=""):
        env = {**self.env, **(env or {})}
        result = self._launcher(arguments, env).run(
            [*self.command, *map(str, arguments)],
            cwd=cwd or self.folder,
            env=env,
            input=typed,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert code in (None, result.returncode), (
            f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        )
        return Output(result.returncode, result.stdout, result.stderr)

    def refusal(self, *arguments, **options):
        """The one message that a failing command ends with."""
        errors = self.coral(*arguments, code=1, **options).errors
        assert "Traceback" not in errors and errors.count("coral: ") == 1, errors
        return errors[errors.index("coral: ") :]

    def validate(self, task, *arguments, quick=True, **options):
        result = self.coral(
            "validate", task, "--json", *["--quick"] * quick, *arguments, code=None, **options
        )
        assert result.code == (1 if result.json["score"] is None else 0), result
        return result.json

    def spawn(self, *arguments, env=None):
        log, env = self.folder / f"console-{next(self._numbers)}.log", {**self.env, **(env or {})}
        with log.open("w") as console, open(os.devnull) as nothing:
            process = self._launcher(arguments, env).Popen(
                [*self.command, *map(str, arguments)],
                cwd=self.folder,
                env=env,
                stdin=nothing,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        process.console = log
        self._processes.append(process)
        return process

    def start(self, task, *arguments, env=None, path=None):
        path = path or self.folder / f"run-{next(self._numbers)}"
        return LiveRun(self, path, self.spawn("start", task, "--run", path, *arguments, env=env))

    def close(self):
        for process in self._processes:
            for _ in range(2):
                process.send_signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
        for process in self._processes:
            process.wait(60)


class LiveRun:
    def __init__(self, lab, path, process):
        self.lab = lab
        self.path = path
        self._jobs = itertools.count()
        self._adopt(process)

    def _adopt(self, process):
        self.process = process
        eventually(lambda: RUNNING.search(self.console) or process.poll() is not None, 800)
        assert RUNNING.search(self.console), self.console
        eventually(lambda: process.poll() is not None or self.events("run.started"))

    @property
    def console(self):
        return self.process.console.read_text()

    def resume(self, *arguments, env=None):
        started = len(self.events("run.started"))
        self._adopt(self.lab.spawn("resume", "--run", self.path, *arguments, env=env))
        eventually(lambda: len(self.events("run.started")) > started)

    def wait(self, code=0):
        assert self.process.wait(120) == code, self.console

    def coral(self, *arguments, **options):
        return self.lab.coral(*arguments, "--run", self.path, **options)

    def status(self):
        with Run(self.path) as run:
            return run.status()

    def attempts(self):
        with Run(self.path) as run:
            return run.state.attempts(count=10**6, recent=True, budget_class=None)[::-1]

    def events(self, event_type=None):
        with Run(self.path) as run:
            return [json.loads(line) for line in run.event_lines(event_type=event_type)]

    def containers(self, role=None):
        found = containers(f"coral.run={self.status()['id']}")
        return [container for container in found if role in (None, container["Labels"]["coral.role"])]

    def home(self, agent=1):
        return self.path / f"agents/agent-{agent}/home"

    def prompts(self, agent=1):
        path = self.home(agent) / "prompts"
        return path.read_text().split("\f")[:-1] if path.exists() else []

    def hand(self, script, agent=1):
        """Gives the puppet a job, without waiting for it."""
        eventually(lambda: self.prompts(agent))
        job = self.home(agent) / f"{next(self._jobs):04}.draft"
        job.write_text(textwrap.dedent(script))
        job.chmod(0o644)
        return job.rename(job.with_suffix(".job"))

    def sh(self, script, agent=1, code=0):
        job = self.hand(script, agent)
        eventually(job.with_suffix(".code").exists, 120)
        output = Output(
            int(job.with_suffix(".code").read_text()), job.with_suffix(".out").read_text(errors="replace")
        )
        assert code in (None, output.code), output
        return output

    def python(self, source, agent=1, **options):
        return self.sh(f"python - <<'END'\n{textwrap.dedent(source)}\nEND", agent, **options)

    def submit(self, files, *options, agent=1, before=""):
        """Writes files as the agent, submits them, and returns the attempt."""
        files = {
            name: textwrap.dedent(text) for name, text in {**files, "nonce": str(next(self._jobs))}.items()
        }
        self.python(
            f"import pathlib\nfor name, text in {files!r}.items():\n"
            "    path = pathlib.Path(name)\n    path.parent.mkdir(parents=True, exist_ok=True)\n"
            "    path.write_text(text)",
            agent,
        )
        return self.sh(f"{before}\ncoral eval -m change --json {' '.join(options)}", agent).json

    def details(self, attempt):
        return self.coral("show", attempt["commit_hash"], "--json").json
