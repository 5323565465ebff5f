"""Large runs: many agents, many files, much data, a long time."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import docker

from tests.benchmarks.growth import grow
from tests.benchmarks.speed import CALLS, NO_OP, SOLUTION, TIMER, median_ms, record
from tests.dashboards import Dashboard
from tests.lab import eventually
from tests.models import Calls, Say, model_server
from tests.plugins import IDLE, deploy, plugin
from tests.swarms import commits, sends

MB = 1024**2
SOAK_MINUTES = 30


def seconds_for(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def holdings(pid):
    """A process's memory in MB, descriptors and threads."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"])


def supervisors(run):
    with contextlib.closing(docker.from_env()) as client:
        return [client.api.inspect_container(each["Id"])["State"]["Pid"] for each in run.containers("agent")]


def record_growth(title, small, large):
    """The floor is the same at a tenth of the size."""
    record(title, large * 1000, "ms", small * 1000, "10x", large <= 10 * small)


def cache_files(folder):
    """Else a small run would be read from memory, and a large one from the disk."""
    subprocess.run(["find", folder, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL)
    os.sync()


def bench_agents(lab):
    def run_with(count):
        run = lab.start(task, f"agents.count={count}")
        eventually(lambda: run.status()["real_attempts"] == count, 300)
        return run

    task = lab.task(NO_OP, agent="echo $CORAL_AGENT_ID > value.txt; coral eval -m One; exec sleep 900")
    run_with(1).coral("stop")
    runs, sizes, spent = [], [], []
    for count in (6, 64):
        spent.append(seconds_for(lambda count=count: runs.append(run_with(count))))
        time.sleep(2)
        sizes.append(holdings(runs[-1].process.pid)[0])
        inside = statistics.mean(holdings(pid)[0] for pid in supervisors(runs[-1]))
        stopping = seconds_for(lambda: runs[-1].coral("stop"))
    record(
        "64 agents, until each has a result (floor: 6)",
        spent[1],
        "s",
        spent[0],
        "10.7x",
        spent[1] <= spent[0] * 64 / 6,
    )
    each = inside + (sizes[1] - sizes[0]) / 58
    record("memory for each: its supervisor, and its part of the host", each, "MB", None, "25 MB", each <= 25)
    record("stopping them", stopping, "s")
    runs[-1].coral("verify")


def bench_seed(lab):
    measured = []
    for count in (5_000, 50_000):
        seed = {f"seed/package{n // 100}/module{n}.py": f"VALUE = {n}\n" * 80 for n in range(count)}
        task, runs = lab.task(CALLS, {**seed, **SOLUTION}), []
        lab.validate(lab.task(NO_OP))
        starting = seconds_for(
            lambda runs=runs, task=task: runs.append(lab.start(task)) or runs[0].sh("true")
        )
        script = f"print(statistics.median(list(evals(6, {count / 5000}))[1:]) / 1000)"
        measured.append((starting, runs[0].python(TIMER + script).json))
        runs[0].coral("stop")
    for title, small, large in zip(("start", "eval by call"), *measured, strict=True):
        record_growth(f"{title} with 50,000 files (floor: 5,000)", small, large)


def bench_data(lab):
    grader = "def evaluate(self):\n    return os.path.getsize(self.data_dir + '/big')"
    agent = "cksum $CORAL_PUBLIC/data/big > $CORAL_AGENT_ID; coral eval -m Read; exec sleep 900"
    task = lab.task(grader, agent=agent, agents={"count": 8}, workspace={"data": ["big"]})
    with (task / "big").open("wb") as file:
        file.writelines(os.urandom(MB) for _ in range(1024))
    runs = []
    floor = seconds_for(
        lambda: subprocess.run(
            "cp big ../copy; sha256sum ../copy; rm ../copy", shell=True, cwd=task, capture_output=True
        )
    )
    record(
        "start with 1 GB of data (floor: copy and hash it)",
        seconds_for(lambda: runs.append(lab.start(task))),
        "s",
        floor,
    )
    eventually(lambda: [attempt.score for attempt in runs[0].attempts()] == [1024 * MB] * 8, 300)
    size = int(subprocess.check_output(["du", "-sm", runs[0].path]).split()[0])
    record("the run's folder, once 8 agents have read it", size, "MB", 1024, "one copy", size < 1100)
    runs[0].coral("stop")
    record("resuming it", seconds_for(runs[0].resume), "s")


def bench_commands(lab):
    """Each command that the other groups leave out, at 1,000, 10,000 and 100,000 attempts."""
    run = lab.start(lab.task(NO_OP))
    run.submit({"value.txt": "2"})
    run.coral("stop")
    measured, copies = {}, []
    for size in (1_000, 10_000, 100_000):
        head, archive = grow(run.path, size), lab.folder / f"{size}.coral"
        run.coral("resume", "run.stop.max_seconds=0.001")
        quick = {
            "status": [],
            "show": [head, "--diff"],
            "events": ["--after", 2 * size - 50],
            "logs": ["agent-1"],
            "export": [head, "--branch", "timed", "--force"],
            "heartbeat": [],
        }
        for name, more in quick.items():
            measured.setdefault(name, []).append(
                median_ms(lambda name=name, more=more: run.coral(name, *more), 5) / 1000
            )
        for title, arguments in {
            "status --at": ["status", "--at", size, "--run", run.path],
            "compare": ["compare", run.path],
            "invalidate": ["invalidate", head, "--reason", "Timed", "--run", run.path],
            "regrade one": ["regrade", head, "--run", run.path],
            "resume": ["resume", "--run", run.path],
            "verify": ["verify", run.path],
            "attest": ["attest", "-o", archive, "--run", run.path],
            "verify an archive": ["verify", archive],
            "backup": ["backup", lab.folder / f"copy-{size}", "--run", run.path],
        }.items():
            if title in ("verify", "attest", "backup"):
                cache_files(run.path)
            measured.setdefault(title, []).append(
                seconds_for(lambda arguments=arguments: lab.coral(*arguments))
            )
        cache_files(run.path)
        copy = ["sh", "-ec", 'cp -a "$@"; sync', "sh", run.path, lab.folder / f"plain-{size}"]
        copies.append(seconds_for(lambda copy=copy: subprocess.run(copy, check=True)))
    record("cp -a of the run at 100,000 (floor: 10,000)", copies[2] * 1000, "ms", copies[1] * 1000)
    for title, (small, middle, large) in measured.items():
        record(f"{title} at 1,000 attempts", small * 1000, "ms")
        record_growth(f"{title} at 100,000 (floor: 10,000)", middle, large)


def bench_soak(lab):
    """A task with a model, and a swarm with a plugin. The floor is from minutes 5 to 10."""

    def answer(seen):
        time.sleep(1.5)
        line = "date +%N > value.txt; date >> $CORAL_PUBLIC/notes/$CORAL_AGENT_ID.md; coral eval -m Again"
        return Calls("", calls=[("shell", {"command": line})]) if "tools" in seen.body else Say("Notes")

    with model_server(answer) as models:
        agents = {
            "runtime": "builtin",
            "model": "local",
            "count": 2,
            "runtime_options": {"context_tokens": 8000},
        }
        run = lab.start(lab.task(CALLS, SOLUTION, agents=agents), "--view", env=models.env)
        dashboard, swarm = (
            Dashboard(run.process),
            deploy(lab, plugin("p", {**IDLE, "bin/p.py": "print(1)"}, to="a")),
        )
        pids = {"a task's host": run.process.pid, "a swarm's host": swarm.process.pid}
        pids |= {
            "a task's supervisor": eventually(lambda: supervisors(run))[0],
            "a swarm's supervisor": supervisors(swarm)[0],
        }
        samples, began = [], time.monotonic()
        while (minutes := (time.monotonic() - began) / 60) < SOAK_MINUTES:
            swarm.do("a", f"p; {commits('count', str(minutes))}; {sends('b')}")
            dashboard.request("GET", "")
            time.sleep(2)
            samples.append((minutes, {name: holdings(pid) for name, pid in pids.items()}))
            models.seen.clear()
            if len(samples) % 40 == 1:
                print(f"minute {minutes:.0f}: {samples[-1][1]}", file=sys.stderr, flush=True)
        record("attempts in the soak", run.status()["real_attempts"], "")
        record("turns in the soak", len(swarm.events("agent.turn.recorded")), "")
    for name in pids:
        for index, (what, unit) in enumerate((("memory", "MB"), ("descriptors", ""), ("threads", ""))):
            early, late = (
                statistics.median(
                    found[name][index] for minutes, found in samples if start <= minutes < start + 5
                )
                for start in (5, SOAK_MINUTES - 5)
            )
            record(f"{name}: {what}", late, unit, early, "flat", late <= early * 1.1 + 2)
    run.coral("verify"), swarm.coral("verify")
