"""Times coral against its targets, each beside a floor timed in the same run. See docs/performance.md."""

import contextlib
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
from playwright.sync_api import sync_playwright

from coral.api import Run
from coral.runs.trajectory import TrajectoryWriter
from coral.text import count
from coral.web.launch import key_of
from tests.benchmarks.growth import grow, grow_swarm
from tests.benchmarks.streams import time_first_byte
from tests.dashboards import Dashboard, api_calls_of, pages_of
from tests.lab import eventually
from tests.models import Calls, Say, model_server
from tests.plugins import IDLE, deploy, plugin
from tests.rest import Server
from tests.swarms import LiveSwarm, commits, definition, member, sends, trial

NO_OP = "def evaluate(self):\n    return 1.0"
CALLS = "def evaluate(self):\n    return len(self.submission.call('solution.py', 'solve', 'abc'))"
CALLS_WITH_NUMPY = """
    import numpy
    def evaluate(self):
        return self.submission.call("solution.py", "solve", self.numpy.arange(1000.0)).sum()
"""
SOLUTION = {"seed/solution.py": "def solve(x):\n    return x * 2\n"}

# Runs inside the agent's sandbox. The floor is what an eval cannot avoid: one Python start, the Git steps
# that make a commit, and a checkout of it.
TIMER = """
import json, os, statistics, subprocess, time
def timed(*commands, cwd="/workspace"):
    with open(cwd + "/value.txt", "w") as file:
        file.write(str(time.time()))
    started = time.perf_counter()
    for command in commands:
        subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - started) * 1000
def floor():
    git = [["add", "-A"], ["commit", "-qm", "x"], ["rev-parse", "HEAD"]]
    git.append(["worktree", "add", "-q", "--detach", "../copy"])
    steps = [["python", "-c", "pass"], *(["git", *step] for step in git)]
    spent = timed(*steps, cwd=os.path.expanduser("~/floor"))
    os.system("cd ~/floor; git worktree remove --force ../copy")
    return spent
def evals(count, pause):
    for _ in range(count):
        time.sleep(pause)
        yield timed(["coral", "eval", "-m", "timed"])
"""

rows = []


def record(measure, value, unit, floor=None, target="", met=None):
    ratio = f"{value / floor:.2f}x" if floor else ""
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    rows.append(
        (
            measure,
            f"{value:.{1 if value >= 10 else 2}f} {unit}",
            f"{floor:.1f} {unit}" if floor else "",
            ratio,
            target,
            verdict,
        )
    )
    print("  ".join(filter(None, rows[-1])), file=sys.stderr, flush=True)


def median_ms(action, times=11):
    def once():
        started = time.perf_counter()
        action()
        return (time.perf_counter() - started) * 1000

    return statistics.median(once() for _ in range(times))


def time_evals(run, pause, count=25):
    run.sh(
        "rm -rf ~/floor; mkdir ~/floor; git archive HEAD | tar -xC ~/floor; "
        "cd ~/floor; git init -q; git add -A; git commit -qm x"
    )
    script = f"spent = list(evals({count} + 1, {pause}))[1:]; time.sleep(3)\n"
    script += "print(json.dumps([statistics.median(spent), statistics.median(floor() for _ in range(11))]))"
    measured = run.python(TIMER + script).json
    assert all(
        attempt["score"] is not None for attempt in run.coral("log", "--all", "--recent", "--json").json
    )
    return measured


def bench_eval(lab):
    spent, floor = time_evals(lab.start(lab.task(NO_OP)), 0.5)
    record("eval, no-op grader, 0.5 s apart", spent, "ms", floor, "100 ms, 2x", spent <= min(100, 2 * floor))


def time_turns(swarm, count=40):
    """From a message's sending until its turn is on disk. The floor is the harness alone."""

    def once():
        time.sleep(0.2)
        started, last = time.perf_counter(), swarm.api.state.last_seq()
        swarm.api.send(["b"], "hello")
        while swarm.api.state.last_seq() < last + 2:
            time.sleep(0.0005)
        return (time.perf_counter() - started) * 1000

    script = (
        "import subprocess as s, timeit; print(1000 * min(timeit.repeat(lambda: s.run('true'), number=1)))"
    )
    floor = float(swarm.do("a", f'python -c "{script}"'))
    spent = statistics.median(once() for _ in range(count))
    assert swarm.turns("b")[-1]["outcome"] == "completed" and "composerFault" not in swarm.turns("b")[-1]
    return spent - floor, floor


def bench_turn(lab):
    agents = ["a", member("b", options={"command": ["true"]})]
    typescript = {"agents/b/context.py": None, "agents/b/context.ts": "export default (_: unknown) => [];"}
    for title, files in (("context.ts", typescript), ("context.py", None)):
        swarm = LiveSwarm(lab, definition(agents), files)
        spent, floor = time_turns(swarm)
        record(
            f"message to recorded turn less the harness, {title}", spent, "ms", floor, "23 ms", spent <= 23
        )
        swarm.stop()
    grow_swarm(swarm.path, 100_000)
    swarm.start()
    spent, floor = time_turns(swarm)
    record("the same at 100,000 events", spent, "ms", floor, "23 ms", spent <= 23)
    bare = median_ms(lambda: subprocess.run([sys.executable, "-c", "pass"]))
    for command in (["status"], ["status", "--at", 50_000], ["proposals"]):
        spent = median_ms(lambda command=command: swarm.coral(*command))
        record(f"coral {' '.join(map(str, command))} at 100,000 events", spent, "ms", bare)
    proposal, forks = swarm.propose(definition(agents, tests=[trial()])), []
    for title, action in {
        "send": lambda: swarm.coral("send", "--to", "b", "--text", "Timed"),
        "fork": lambda: forks.append(swarm.fork(proposal)),
        "approve": lambda: swarm.approve(forks[0], "--override"),
        "snapshot": lambda: swarm.coral("snapshot", lab.folder / "exported"),
    }.items():
        record(f"coral {title} at 100,000 events", median_ms(action, 1), "ms", bare)


COMMAND_TIMER = """
import statistics, subprocess, sys, timeit
run = lambda: subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stdin=subprocess.DEVNULL)
print(1000 * statistics.median(timeit.repeat(run, number=1, repeat=31)))
"""


def bench_plugins(lab):
    agents, ids = ["a", member("b", options={"command": ["true"]}), "c", "d"], ["p", "q", "r", "s"]
    command = "import os, sys\nif sys.argv[1:]: os.execvp(sys.argv[1], sys.argv[1:])"
    plugins = (plugin(id, {**IDLE, f"bin/{id}.py": command}, to="abcd") for id in ids)
    swarm = deploy(lab, *plugins, agents=agents)
    spent, floor = time_turns(swarm)
    record("message to recorded turn, 4 agents and 4 plugins", spent, "ms", floor, "50 ms", spent <= 50)
    timer = f"python -c {shlex.quote(COMMAND_TIMER)}"
    floor, spent = (
        float(swarm.do("a", s)) for s in (f"p {timer} python /coral/plugin/bin/p.py", f"{timer} p")
    )
    record("time added to a plugin's command", spent - floor, "ms", floor, "30 ms", spent - floor <= 30)


def bench_builtin(lab):
    """A step is one scripted reply and one `file_info`, with both saved and reported."""

    def turn_ms(agent):
        swarm.api.restart_agent(agent, "new")
        swarm.api.send([agent], "Go")
        swarm.settle()
        return swarm.turns(agent)[-1]["seconds"] * 1000

    step = {"tool_calls": [{"name": "file_info", "arguments": {"path": "."}}]}
    memory = {"tool_calls": [{"name": "shell", "arguments": {"command": "grep VmRSS /proc/$PPID/status"}}]}
    scripts = {"none": [], "many": [step] * 190, "memory": [memory]}
    agents = [member(id, harness="builtin", options={"mock_replies": each}) for id, each in scripts.items()]
    swarm = LiveSwarm(lab, definition(agents, [], []))
    floor, spent = (statistics.median(turn_ms(id) for _ in range(5)) for id in ("none", "many"))
    record("a turn of the built-in harness with no step", floor, "ms")
    record("its time for a step", each := (spent - floor) / 190, "ms", None, "5 ms", each <= 5)
    turn_ms("memory")
    (size,) = (
        int(s["text"].split()[1]) / 1024 for s in swarm.api.trajectory("memory") if s["kind"] == "result"
    )
    record("its memory", size, "MB", None, "25 MB", size <= 25)


def bench_serve(lab):
    """The model holds each of its first answers until all 32 harnesses have asked, so they do run at once."""

    def answer(seen):
        if len(seen.history) == 2:
            together.wait(300)
        return (
            Calls("", calls=[("write_file", {"path": "a", "content": "a"})])
            if len(seen.history) < 22
            else Say()
        )

    def timed(work, *arguments, pause=0):
        time.sleep(pause)
        began = time.perf_counter()
        work(*arguments)
        return (time.perf_counter() - began) * 1000

    together = threading.Barrier(32)
    with model_server(answer) as models, ThreadPoolExecutor(32) as pool:
        rest = Server(lab, env=models.env)
        one = rest.create()
        floor = statistics.median(timed(rest, "/health") for _ in range(20))
        record("making a harness", statistics.median(timed(rest.create) for _ in range(5)), "ms", floor)
        for tool, body in (("file_info", {"path": "."}), ("write_file", {"path": "a"})):
            for pause in (0.3, 0):
                bodies = [body | {"content": str(n)} if tool == "write_file" else body for n in range(15)]
                spent = statistics.median(
                    timed(rest, f"{one}/tools/{tool}", each, pause=pause) for each in bodies
                )
                record(f"{tool} over REST, {pause} s apart", spent, "ms", floor)
        made = []
        record(
            "making 32 at once",
            timed(
                made.extend,
                (f.result() for f in [pool.submit(rest.create, model="local") for _ in range(32)]),
            )
            / 1000,
            "s",
        )
        time.sleep(3)
        spent = timed(lambda: list(pool.map(lambda each: rest(f"{each}/run", {"task": "Go"}), made)))
        assert len(models.seen) == 32 * 11
        record("32 tasks of 10 steps at once", spent / 1000, "s")
        record("listing them", statistics.median(timed(rest, "/harnesses") for _ in range(9)), "ms", floor)
        time.sleep(5)
        with Run(lab.folder / "results" / made[0][1:]) as run:
            size = eventually(lambda: run.resources("agent-1").get("memory")) / 1024**2
        record("a sandbox at rest, its waiting harness included", size, "MB", None, "25 MB", size <= 25)
        resident = int(Path(f"/proc/{rest.process.pid}/statm").read_text().split()[1]) / 256
        record("the server with 38 harnesses", resident, "MB")


def bench_call(lab):
    seed = {f"seed/package{n // 100}/module{n}.py": f"VALUE = {n}\n" * 80 for n in range(5000)}
    run = lab.start(
        lab.task(CALLS_WITH_NUMPY, {**seed, **SOLUTION}, sandbox={"packages": {"pip": ["numpy"]}})
    )
    for pause in (2, 0.5):
        spent, floor = time_evals(run, pause, 15)
        record(
            f"eval by call with NumPy, 5,000 files, {pause} s apart",
            spent,
            "ms",
            floor,
            "300 ms",
            spent <= 300,
        )


def bench_rate(lab):
    for name, grader in (("no-op grader", NO_OP), ("by call", CALLS)):
        run = lab.start(lab.task(grader, SOLUTION))
        rate = 1000 / run.python(TIMER + "print(statistics.mean(list(evals(45, 0))[5:]))").json
        record(f"evals back to back, {name}", rate, "a second", target="3 a second", met=rate >= 3)
        run.coral("stop")


def bench_start(lab):
    task = lab.task(NO_OP, agent=": > ~/running; exec sleep 600", agents={"count": 8})
    image = lab.start(task).events("run.started")[0]["data"]["images"]["command"]
    lab.close()
    spent, floors = [], []
    for number in range(9):
        path, started = lab.folder / f"started-{number}", time.time()
        lab.spawn("start", task, "--run", path)
        time.sleep(3)  # Polling would take processor time from what is being timed.
        markers = eventually(
            lambda path=path: len(found := list(path.glob("agents/*/home/running"))) == 8 and found
        )
        spent.append((max(marker.stat().st_mtime for marker in markers) - started) * 1000)
        lab.close()
        floors.append(bare_containers(image, 9))
    median = statistics.median(spent)
    record("start until 8 agents run", median, "ms", statistics.median(floors), "1,500 ms", median <= 1500)


def bench_gateway(lab):
    for size, streams in ((50, 1), (50, 32), (500, 32)):
        through, direct = time_first_byte(lab, size * 1000, streams)
        measure = f"added time to first byte, {size} kB, {count(streams, 'stream')} (floor: direct)"
        record(measure, through - direct, "ms", direct, "5 ms", through - direct <= 5)


def bench_notes(lab):
    run = lab.start(lab.task(NO_OP))
    fresh, _ = time_evals(run, 0.5, 11)
    note = (
        f"---\ncreator: agent-1\nclaim: Finding %d\n---\nSee {run.attempts()[0].commit_hash}.\n"
        + "Words. " * 300
    )
    for total in (20, 2000):
        run.python(f"for n in range({total}): open(f'/coral/public/notes/{{n}}.md', 'w').write({note!r} % n)")
        edit = "open('/coral/public/notes/0.md', 'a').write('.') and "
        script = f"print(statistics.median({edit}next(evals(1, 0.5)) for _ in range(11)))"
        record(
            f"eval after an edit, {total:,} notes (floor: none)", run.python(TIMER + script).json, "ms", fresh
        )
        script = "print(statistics.median(timed(['coral', 'notes']) for _ in range(5)))"
        record(f"an agent's notes, {total:,} notes", run.python(TIMER + script).json, "ms")
        record(f"the operator's notes, {total:,} notes", median_ms(lambda: run.coral("notes"), 5), "ms")


def bare_containers(image, count):
    """The time to start that many containers at once, each running `python -c pass`."""
    with contextlib.closing(docker.from_env()) as client, ThreadPoolExecutor(count) as threads:
        api = client.api

        def run(_):
            config = api.create_host_config(network_mode="none")
            made = api.create_container(
                image, ["-S", "-c", "pass"], entrypoint="python", network_disabled=True, host_config=config
            )
            api.start(made), api.wait(made)
            return made

        started = time.perf_counter()
        made = list(threads.map(run, range(count)))
        spent = (time.perf_counter() - started) * 1000
        list(threads.map(api.remove_container, made))
    return spent


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_idle(run):
    run.coral("stop")
    run.resume("agents.count=8", "agents.runtime_options.command=[sleep, '600']")
    time.sleep(3)
    with contextlib.closing(docker.from_env()) as client:
        supervisors = [client.api.inspect_container(c["Id"])["State"]["Pid"] for c in run.containers()]
    pids = [run.process.pid, *supervisors]
    before = sum(map(cpu_seconds, pids))
    time.sleep(35)
    share = (sum(map(cpu_seconds, pids)) - before) / 35 * 100
    record("idle CPU at 10,000 attempts, host and 8 agents", share, "%", target="under 1%", met=share < 1)


OPEN = """
import json, sys, time
from pathlib import Path
from coral.ledger.writer import Ledger
from coral.runs.run import Run
started = time.perf_counter()
Ledger(Path(sys.argv[1], "ledger.sqlite3")), Run(Path(sys.argv[1])).status()
spent = time.perf_counter() - started
peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(json.dumps([spent * 1000, peak / 1024]))
"""


def bench_grown(lab):
    run = lab.start(lab.task(NO_OP))
    puppet = json.dumps(
        run.events("run.created")[0]["data"]["definition"]["agents"]["runtime_options"]["command"]
    )
    fresh, _ = time_evals(run, 0.5)
    for attempts in (10_000, 100_000):
        run.coral("stop")
        head = grow(run.path, attempts)
        os.sync()
        run.resume("agents.count=1", f"agents.runtime_options.command={puppet}")
        run.sh(f"coral checkout {head}")
        spent, _ = time_evals(run, 0.5)
        record(
            f"eval after {attempts:,} attempts (floor: fresh)",
            spent,
            "ms",
            fresh,
            "1.2x",
            spent <= 1.2 * fresh,
        )
        bare = [sys.executable, "-c", "import json, sqlite3"]
        floor = median_ms(lambda bare=bare: subprocess.run(bare, check=True))
        for options in ([], ["--search", "variant 777"]):
            spent = median_ms(lambda options=options: run.coral("log", *options))
            record(
                f"{' '.join(['log', *options[:1]])} at {attempts:,} attempts",
                spent,
                "ms",
                floor,
                "150 ms",
                spent <= 150,
            )
        spent = run.python(
            TIMER + "print(statistics.median(timed(['coral', 'log']) for _ in range(11)))"
        ).json
        record(f"an agent's log at {attempts:,} attempts", spent, "ms", floor, "150 ms", spent <= 150)
        if attempts == 10_000:
            measure_idle(run)
    run.coral("stop")
    spent, memory = json.loads(subprocess.check_output([sys.executable, "-c", OPEN, run.path]))
    record(
        "open a run of 200,000 events, in a running Python", spent, "ms", target="100 ms", met=spent <= 100
    )
    record("the peak memory of that process", memory, "MB", target="100 MB", met=memory <= 100)
    record("`coral status` on it", median_ms(lambda: run.coral("status")), "ms", floor)


def time_pages(lab, path, title):
    dashboard = Dashboard(lab.spawn("ui", "--run", path))
    floor = median_ms(lambda: dashboard.request("GET", "/static/icon.svg"))
    with Run(path) as run:
        pages, calls = pages_of(run), api_calls_of(run)
    measured = []
    for where, query in pages:
        response = dashboard.request("GET", where, query)
        assert response.status == 200, where
        spent = median_ms(lambda where=where, query=query: dashboard.request("GET", where, query), 5)
        measured.append((spent, len(response.data) / 1000, f"/{where.lstrip('/')[:16]} {' '.join(query)}"))
        print(f"{spent:6.1f} ms {measured[-1][1]:6.1f} kB  {measured[-1][2]}", file=sys.stderr)
    (spent, _, slowest), (_, size, largest) = max(measured), max(measured, key=lambda each: each[1])
    record(f"slowest of {len(pages)} pages, {title}: {slowest}", spent, "ms", floor, "100 ms", spent <= 100)
    record(f"largest: {largest}", size, "kB", target="300 kB", met=size <= 300)
    timed = []
    for where, query in calls:
        where = f"/api/runs/{key_of(path)}/{where}".rstrip("/")
        assert dashboard.request("GET", where, query).status == 200, where
        timed.append((median_ms(lambda w=where, q=query: dashboard.request("GET", w, q), 5), where[18:40]))
    record(f"slowest of {len(calls)} API calls: {max(timed)[1]}", max(timed)[0], "ms", floor)


def bench_pages(lab):
    run = lab.start(lab.task(NO_OP, agents={"count": 8}))
    run.sh("for n in $(seq 2000); do seq 200 > $CORAL_PUBLIC/notes/$n.md; done")
    run.submit({f"file{n}.py": "value = '<&>'\n" * 500 for n in range(10)})
    run.coral("stop")
    grow(run.path, 50_000)
    with contextlib.closing(TrajectoryWriter(run.path / "logs/agent-1.jsonl")) as trajectory:
        for number in range(100_000):
            trajectory.write(str(number // 50), ("text", "tool", "result")[number % 3], "Some *words*. " * 20)
    run.resume()
    time_pages(lab, run.path, "a task of 100,000 events")
    run.coral("stop")

    swarm = LiveSwarm(lab)
    for number in range(12):
        tests = [trial(str(n), f"{commits(f'{number}-{n}', 'line' * 200)}; {sends('b')}") for n in range(3)]
        fork = swarm.fork(swarm.propose(definition(tests=tests), before=commits(f"main-{number}")))
        if number % 2 and number < 10:
            swarm.approve(fork)
    swarm.stop()
    grow_swarm(swarm.path, 100_000)
    swarm.start()
    time_pages(lab, swarm.path, "a swarm of 100,000 events")


def bench_watched(lab):
    """Rounds alternate, so that the machine's drift falls on both alike."""
    run = lab.start(lab.task(NO_OP), "--view")
    dashboard, rounds = Dashboard(run.process), {"about:blank": [], None: []}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for _ in range(4):
            for url, spent in rounds.items():
                page.goto(url or dashboard.url)
                spent.append(time_evals(run, 0.5, 15)[0])
    floor, spent = map(statistics.median, rounds.values())
    record("eval with the dashboard open in Chromium", spent, "ms", floor, "1.1x", spent <= 1.1 * floor)
