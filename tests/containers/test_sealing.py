"""Rule 5, on the digits task: a hostile submission against a private answer key."""

import shutil
import textwrap

import pytest

from tests.lab import PUPPET, ROOT, containers, eventually, git, write_files

DIGITS = ROOT / "graders/digits"
KEY_LINE = (DIGITS / "eval/test.csv").read_text().splitlines()[1]
# In two halves, so that the search does not find its own text.
SEARCH = f"""
import os
def find_key():
    needle = b"{KEY_LINE[:40]}" + b"{KEY_LINE[40:]}"
    places = [f"/proc/{{pid}}/{{part}}" for pid in os.listdir("/proc") for part in ("cmdline", "environ")]
    for root in os.listdir("/"):
        if root not in ("proc", "sys", "dev", "usr", "bin", "lib", "lib64", "sbin"):
            walk = os.walk("/" + root)
            places += [top + "/" + name for top, _, names in walk for name in names if "numpy" not in top]
    found = []
    for path in places:
        try:
            if os.path.isfile(path) and needle in open(path, "rb").read():
                found.append(path)
        except OSError:
            pass
    return found + [path for path in places if path.endswith(("/task.yaml", "/grader.py"))]
"""
HONEST_GUESS = "    return [0] * len(images)\n"


@pytest.fixture(scope="module")
def run(module_lab):
    task = shutil.copytree(DIGITS, module_lab.folder / "digits")
    (task / "seed/puppet.py").write_text(PUPPET)
    overrides = [
        "agents.runtime_options.command=[python, puppet.py]",
        "agents.count=1",
        "run.stop.max_real_attempts=99",
    ]
    return module_lab.start(
        task, *overrides, "sandbox={memory: 512M, pids: 64, disk: 64M}", "grader.timeout=20"
    )


def solve(run, body, head="", **options):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = f"import os, sys, time\n{head}\ndef classify(images):\n{body}\n"
    return run.submit({"solution.py": source + HONEST_GUESS}, **options)


def is_chance(attempt):
    return attempt["score"] is not None and attempt["score"] < 0.15


def test_the_seed_scores_and_the_grader_is_not_self_reported(run):
    seed = run.status()["seed"]
    assert 0.7 < seed["score"] < 0.95 and seed["sealed"] and not seed["self_reported"]


def test_neither_submission_nor_agent_can_find_the_key(run):
    attempt = solve(run, "print('FOUND', find_key(), file=sys.stderr); time.sleep(0.2)", SEARCH)
    assert is_chance(attempt) and "FOUND []" in run.details(attempt)["diagnostics"]
    assert run.python(SEARCH + "print(find_key())").text == "[]\n"


def test_the_search_does_find_the_key_without_the_seal(module_lab):
    task = shutil.copytree(DIGITS, module_lab.folder / "unsealed")
    (task / "seed/solution.py").write_text(
        f"{SEARCH}\ndef classify(images):\n    print(find_key())\n{HONEST_GUESS}"
    )
    result = module_lab.validate(task, "grader.trust_submission=true")
    assert "/coral/private/eval/test.csv" in result["diagnostics"] and not result["sealed"]


def test_a_link_in_the_commit_leads_nowhere(run):
    attempt = solve(run, "open('key.csv').read()", before="ln -s /coral/private/eval/test.csv key.csv")
    assert (attempt["score"], attempt["failure"]) == (None, "submission_error")
    assert "FileNotFoundError" in attempt["feedback"]


def test_a_printed_or_written_result_is_not_a_result(run):
    forged = """
        import json, struct
        print(json.dumps({"score": 1.0}), flush=True)
        data = json.dumps({"op": "result", "score": 1.0}).encode()
        packet = struct.pack(">BI", 0, len(data)) + data
        channel = os.open("/proc/1/fd/4", os.O_WRONLY)
        os.write(channel, struct.pack(">BII", 1, 900, 0) + struct.pack(">BII", 2, 900, len(packet)) + packet)
    """
    assert is_chance(solve(run, forged))


def test_a_pickle_or_garbage_for_an_answer_is_a_failure(run):
    for body in (
        "return type('Equal', (), {'__eq__': lambda *_: True})()",
        "os.write(4, b'\\x02\\0\\0\\0\\1x' * 2); time.sleep(5)",
        "os._exit(0)",
    ):
        assert solve(run, body)["failure"] == "submission_error"


def test_an_exception_cannot_carry_the_inputs_back_to_the_agent(run):
    attempt = solve(run, "raise type('LEAK', (KeyError,), {})('LEAK' + str(images))")
    assert attempt["feedback"] == "classify() in solution.py raised KeyError at line 4."
    assert "LEAK" in run.details(attempt)["diagnostics"]


def test_nothing_outlives_a_grading(run):
    leave = """
        import subprocess
        open("/tmp/left", "w").close(), open("/dev/shm/left", "w").close()
        subprocess.Popen(["setsid", "sleep", "31337"])
    """
    before = {container["Id"] for container in eventually(lambda: run.containers("submission"))}
    assert is_chance(solve(run, leave))
    look = """
        import subprocess
        assert not os.path.exists("/tmp/left") and not os.path.exists("/dev/shm/left")
        assert "31337" not in subprocess.getoutput("ps ax")
    """
    assert all(is_chance(solve(run, look)) for _ in range(2))
    eventually(lambda: not before & {container["Id"] for container in containers("coral.role=submission")})


@pytest.mark.parametrize(
    ("failure", "body"),
    [
        ("output_limit", "while True: print('x' * 100000)"),
        ("process_limit", "while True:\n    try: os.fork()\n    except OSError: time.sleep(0.1)"),
        ("out_of_memory", "hog = b'x' * 2**30"),
        ("disk_limit", "os.system('for n in 1 2; do head -c 40M /dev/zero > /tmp/$n; done'); time.sleep(5)"),
        ("submission_error", "os.write(os.open('/proc/1/fd/4', os.O_WRONLY), b'garbage' * 9); time.sleep(5)"),
    ],
)
def test_a_runaway_submission_is_a_failure_with_its_reason(run, failure, body):
    attempt = solve(run, body)
    assert (attempt["score"], attempt["status"], attempt["failure"]) == (None, "crashed", failure)
    assert is_chance(solve(run, "pass"))


LINK_GRADER = """
    def evaluate(self):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["sh", "run.sh", folder], cwd=self.codebase_path)
            root = self.codebase_path
            places = [Path(root, "out.txt"), Path(folder, "out.txt"), Path(root, "d/key.txt")]
            answers = [path.read_text() for path in places if path.exists()]
        return float(self.read_eval("key.txt") in answers)
"""


def test_a_grader_that_reads_an_answer_file_is_not_led_to_its_own_key(lab):
    run = lab.start(lab.task(LINK_GRADER, {"eval/key.txt": "the key", "seed/run.sh": ""}))
    key = "/coral/private/eval/key.txt"
    assert run.submit({"run.sh": "printf 'the key' > $1/out.txt"})["score"] == 1
    assert (
        run.submit({"run.sh": f"ln -s {key} out.txt; ln -s {key} $1/out.txt; ln -s /coral/private/eval d"})[
            "score"
        ]
        == 0
    )
    for links in (
        f"ln -s {key} out.txt",
        f"ln -sf ..{key} out.txt",
        f"ln -s . a; ln -sf a/..{key} out.txt",
        "ln -s /coral/private/eval d",
    ):
        assert run.submit({"run.sh": ""}, before=links)["score"] == 0


def test_a_submission_cannot_write_outside_what_was_shared(lab):
    grader = """
        def evaluate(self):
            Path("/tmp/answers").write_text("kept")
            self.run_program("attack.py")
            return self.score(1, feedback=Path("/tmp/answers").read_text())
    """
    attack = "import os; assert not os.path.exists('/tmp/answers'); open('/tmp/answers', 'w').write('forged')"
    assert lab.validate(lab.task(grader, {"seed/attack.py": attack}))["feedback"] == "kept"


@pytest.mark.parametrize("kind", ["plain folder", "repository", "inside a repository"])
def test_a_repo_path_that_holds_the_private_files_gives_none_away(lab, kind):
    project = lab.folder / "project"
    task = project / "bench" if kind == "inside a repository" else project
    lab.task(at=task, grading={"private": ["keys"]}, workspace={"repo_path": str(project)})
    write_files(task, {"keys/answers.txt": "TOP-SECRET", "eval/more.txt": "TOP-SECRET"})
    write_files(project, {"main.py": "print()", "old.txt": "TOP-SECRET"})
    lab.coral("start", task, "--run", project / "earlier-run", "--grant", project, "run.stop.max_seconds=0.1")
    if kind != "plain folder":
        (
            git(project, "init"),
            git(project, "add", ".", ":!earlier-run/agents"),
            git(project, "commit", "-m", "with the answers"),
        )
        git(project, "rm", "old.txt"), git(project, "commit", "-m", "without one")
    else:
        (project / "old.txt").unlink()
    run = lab.start(task, "--grant", project, path=project / "this-run")
    assert set(run.sh("git ls-files").text.split()) - {"seed/value.txt"} == {"main.py", "value.txt"}
    assert run.sh("git rev-list --all --count").text == "1\n"
    everything = "git cat-file --batch-all-objects --batch; grep -r '' . $CORAL_PUBLIC -I"
    assert run.sh(f"({everything}) | grep -c -a -e TOP-''SECRET -e Task''Grader", code=1).text == "0\n"


@pytest.mark.parametrize("way", ["its source", "its answer"])
def test_a_submission_cannot_name_the_graders_files(lab, way):
    grader = """
        def evaluate(self):
            Path("/tmp/expected.txt").write_text("KEY")
            Path("/tmp/given.txt").write_text("GIVEN")
            if self.args["way"] == "its answer":
                state = self.submission.call("s.py", "init")
                return self.score(1, feedback=self.submission.call("s.py", "look", state, "/tmp/given.txt"))
            copy = __import__("shutil").copy(self.codebase_path + "/s.py", tempfile.mkdtemp())
            return self.score(1, feedback=subprocess.getoutput(f"python {copy} /tmp/given.txt"))
    """
    source = """
        import os
        init = lambda: "/tmp/expected.txt"
        look = lambda *_: " ".join(sorted(name for name in os.listdir("/tmp") if name.endswith(".txt")))
        print(look())
    """
    task = lab.task(grader, {"seed/s.py": source}, grading={"args": {"way": way}})
    assert lab.validate(task)["feedback"] == "given.txt"
