"""Results, failures, the queue, and graders that would break the seal."""

import pytest

from tests.lab import eventually

# Evaluates a Python expression that the test chose; `args` maps a commit's value.txt to it.
GRADER = """
    def evaluate(self):
        return eval(self.args[Path(self.codebase_path, "value.txt").read_text().strip()])
"""
OUTCOMES = {
    "float('nan')": ("crashed", "invalid_result", "grader_error"),
    "self.score(float('inf'))": ("crashed", "invalid_result", "grader_error"),
    "ScoreBundle({'a': Score(float('nan'), 'a')}, 1.0)": ("crashed", "invalid_result", "grader_error"),
    "'0.5'": ("crashed", "invalid_result", "grader_error"),
    "None": ("crashed", "invalid_result", "grader_error"),
    "self.fail('no good')": ("crashed", "no_score", "real"),
    "1 / 0": ("crashed", "grader_error", "grader_error"),
    "sys.exit(0)": ("crashed", "grader_error", "grader_error"),
    "os._exit(0)": ("crashed", "grader_error", "grader_error"),
    "len(b'x' * 2**29)": ("crashed", "out_of_memory", "real"),
    "time.sleep(60)": ("timeout", "timeout", "grader_error"),
    "__import__('re').match('(a+)+$', 'a' * 60 + 'b')": ("timeout", "timeout", "grader_error"),
    "self.submission.call('slow.py', 'run', timeout=0.3)": ("crashed", "submission_error", "real"),
    "self.submission.call('absent.py', 'run')": ("crashed", "submission_error", "real"),
}


@pytest.fixture(scope="module")
def run(module_lab):
    args = {
        "1": "self.fail('the seed is empty')",
        "fine": "0",
        **{f"case{i}": code for i, code in enumerate(OUTCOMES)},
    }
    files = {"seed/slow.py": "import time\ndef run(): time.sleep(60)"}
    return module_lab.start(
        module_lab.task(GRADER, files, grading={"args": args, "timeout": 4}, sandbox={"memory": "256M"})
    )


def test_a_seed_without_a_score_does_not_stop_the_run(run):
    assert "The seed has no score (no_score). eval: the seed is empty" in run.console
    assert run.submit({"value.txt": "fine"})["score"] == 0


@pytest.mark.parametrize("code", OUTCOMES)
def test_a_failure_is_never_a_number_and_names_its_kind(run, code):
    attempt = run.submit({"value.txt": f"case{list(OUTCOMES).index(code)}"})
    assert attempt["score"] is None and attempt["feedback"]
    assert (attempt["status"], attempt["failure"], attempt["metadata"]["budget_class"]) == OUTCOMES[code]


def test_agents_take_turns_in_the_queue(lab):
    grader = """
        def evaluate(self):
            gated = Path(self.codebase_path, "value.txt").read_text() == "gate"
            while gated and not Path(self.private_dir, "open").exists():
                time.sleep(0.02)
            return 1
    """
    run = lab.start(lab.task(grader, agents={"count": 2}, grading={"max_pending_per_agent": 3}))
    first = [run.submit({"value.txt": value}, "--no-wait") for value in ("gate", "a", "b")]
    assert "3 attempts waiting" in run.sh("date > x; coral eval -m x", code=1).text
    second = [run.submit({"value.txt": value}, "--no-wait", agent=2) for value in "cd"]
    assert [item["grading"] for item in run.status()["queue"]] == [True, False, False, False, False]
    (run.path / "private/open").touch()
    eventually(lambda: not run.status()["queue"])
    expected = [first[0], second[0], first[1], second[1], first[2]]
    assert [e["data"]["commitHash"] for e in run.events("attempt.graded")] == [
        a["commit_hash"] for a in expected
    ]


def test_max_workers_gradings_run_at_once(lab):
    grader = """
        def evaluate(self):
            time.sleep(600 if Path(self.codebase_path, "nonce").exists() else 0)
            return 1
    """
    run = lab.start(lab.task(grader, grading={"max_pending_per_agent": 0, "parallel": {"max_workers": 2}}))
    for _ in range(3):
        run.submit({}, "--no-wait")
    eventually(lambda: [item["grading"] for item in run.status()["queue"]] == [True, True, False])


def test_protected_paths_are_restored(lab):
    grader = """
        def evaluate(self):
            out = self.run_script(
                "import os; print(open('judge/rules.txt').read(), os.listdir('judge')); "
                "open('judge/rules.txt', 'w')"
            )
            rules = Path(self.codebase_path, "judge/rules.txt").read_text()
            return self.score(1, feedback=out.stdout + rules)
    """
    run = lab.start(lab.task(grader, {"seed/judge/rules.txt": "strict"}, grading={"protected": ["./judge/"]}))
    for change in ("echo lax > judge/rules.txt; touch judge/extra", "rm -r judge", "ln -s /tmp judge"):
        assert run.submit({}, before=change)["feedback"] == "strict ['rules.txt']\nstrict"


SOLUTION = {
    "seed/solution.py": "def solve():\n    return 'an answer of some length'\n",
    "seed/answers.py": "f = lambda: '6 * 7'\ng = lambda: b'cposix\\ngetpid\\n.'",
    "eval/key.txt": "key",
}
PATH = "os.path.join(self.codebase_path, 'solution.py')"
LOADS = "loads solution.py into its own process"
UNSEALED = {
    "import": ("sys.path.insert(0, self.codebase_path); import solution", LOADS),
    "importlib": (f"import importlib.machinery as m; m.SourceFileLoader('s', {PATH}).get_code('s')", LOADS),
    "runpy": (f"import runpy; runpy.run_path({PATH})", LOADS),
    "exec": (f"exec(open({PATH}).read(), {{}})", LOADS),
    "ast": (f"import ast; exec(compile(ast.parse(open({PATH}).read()), 'x', 'exec'), {{}})", LOADS),
    "a copy": (
        f"import shutil; shutil.copy({PATH}, '/tmp/copy_.py'); sys.path.append('/tmp'); import copy_",
        "loads /tmp/copy_.py",
    ),
    "swallowed": (f"\n    try: exec(open({PATH}).read())\n    except Exception: pass", LOADS),
    "pickle": (
        'self.run_script(\'import os, pickle; pickle.dump(os.getpid, open("p", "wb"))\'); '
        "import pickle; pickle.load(open(self.codebase_path + '/p', 'rb'))",
        "unpickles posix.getpid from /workspace/p",
    ),
    "eval of output": ("eval(self.run_script('print([1, 2])').stdout)", "the submission's output, as code"),
    "eval of an answer": (
        "eval(self.submission.call('answers.py', 'f'))",
        "the submission's output, as code",
    ),
    "pickle beside an open key": (
        "import pickle; key = open(self.read_eval_path('key.txt')); "
        "pickle.loads(self.submission.call('answers.py', 'g'))",
        "unpickles posix.getpid",
    ),
    "child reads the key": (
        "self.run_script(f'open({str(self.read_eval_path(\"key.txt\"))!r})')",
        "to read /coral/private/eval/key.txt",
    ),
}


@pytest.mark.parametrize("way", UNSEALED)
def test_a_grader_that_would_unseal_itself_is_refused_with_the_file_and_the_port(lab, way):
    statement, message = UNSEALED[way]
    task = lab.task(f"def evaluate(self):\n    {statement}\n    return 1", SOLUTION)
    refusal = lab.refusal("validate", task)
    assert message in refusal and "self.submission.call(" in refusal


def test_start_refuses_such_a_grader_before_any_agent_runs_and_trust_marks_every_result(lab):
    task = lab.task(
        f"def evaluate(self):\n    {UNSEALED['import'][0]}\n    return len(solution.solve())",
        SOLUTION,
        agent="date > ~/ran",
    )
    assert LOADS in lab.refusal("start", task, "--yes")
    assert not list(lab.folder.glob("results/*/*"))
    run = lab.start(lab.task(at=task, grader=None, grading={"trust_submission": True}), "--yes")
    assert run.submit({})["sealed"] is False
    assert all(
        "24 (unsealed)" in text
        for text in (run.coral("log").text, run.coral("status").text, run.sh("coral log").text)
    )


@pytest.mark.parametrize(
    "statement",
    [
        "os.system('true')",
        "os.execv('/bin/true', ['true'])",
        "os.posix_spawn('/bin/true', ['true'], {})",
        "import multiprocessing; multiprocessing.get_context('spawn').Process(target=print).start()",
    ],
)
def test_other_ways_of_starting_a_program_are_refused(lab, statement):
    refusal = lab.refusal("validate", lab.task(f"def evaluate(self):\n    {statement}\n    return 1"))
    assert "Use `subprocess`" in refusal


def test_honest_habits_are_not_refused(lab):
    grader = f"""
        def evaluate(self):
            import ast, dataclasses, fractions, multiprocessing, pickle
            tree = ast.parse(open({PATH}).read())
            dataclasses.make_dataclass("Made", ["by_exec"])
            self.run_script("import pickle; pickle.dump({{'n': {{2}}}}, open('plain', 'wb'))")
            plain = pickle.load(open(self.codebase_path + "/plain", "rb"))
            with open(self.read_eval_path("own.pickle"), "rb") as file:
                own = pickle.load(file)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                forked = pool.map(abs, [-1])
            helper = ["cat", self.read_eval_path("key.txt")]
            beside = self.run_helper(helper, capture_output=True, text=True).stdout
            return self.score(1, feedback=f"{{len(tree.body)}} {{plain}} {{own}} {{forked}} {{beside}}")
    """
    task = lab.task(grader, {**SOLUTION, "eval/own.pickle": b"cfractions\nFraction\n(I1\nI3\ntR."})
    assert lab.validate(task)["feedback"] == "1 {'n': {2}} 1/3 [1] key"


REPORTS = {
    "printed": (
        "print('epoch 1'); print('accuracy: 0.8125')",
        "return float(self.run_program('s.py').stdout.split()[-1])",
        True,
    ),
    "json and scaled": (
        'print(\'{"n": 26, "sum": 2.25}\')',
        "return self.run_script_json('import s')['sum'] / 2.635",
        True,
    ),
    "inverted": ("print(1234)", "return 1000 / int(self.run_program('s.py').stdout)", True),
    "written": (
        "open('out', 'w').write('0.5')",
        "self.run_program('s.py'); return float(open(self.codebase_path + '/out').read())",
        True,
    ),
    "returned": ("def f(): return {'score': 0.0}", "return self.submission.call('s.py', 'f')['score']", True),
    "as text": ("def f(): return '2.5'", "return float(self.submission.call('s.py', 'f'))", True),
    "on stderr": (
        "import sys; print(2.5, file=sys.stderr)",
        "return float(self.run_program('s.py').stderr)",
        True,
    ),
    "recomputed": (
        "def f(): return [0.5, 0.25], 0.75",
        "return sum(self.submission.call('s.py', 'f')[0])",
        False,
    ),
    "checked": (
        "print(7)",
        "n = int(self.run_program('s.py').stdout); return n if 91 % n == 0 else self.fail()",
        False,
    ),
    "judged": ("print(1.5)", "return -(float(self.run_program('s.py').stdout) - 3) ** 2", False),
}


@pytest.mark.parametrize("way", REPORTS)
def test_a_score_that_the_submission_can_forge_is_found_out(lab, way):
    submission, statement, forgeable = REPORTS[way]
    result = lab.validate(lab.task(f"def evaluate(self):\n    {statement}", {"seed/s.py": submission}))
    assert result["score"] is not None and result["self_reported"] is forgeable


def test_a_score_from_an_array_or_from_an_extra_sandbox_is_found_out(lab):
    by_array = "import numpy\ndef evaluate(self): return self.submission.call('s.py', 'f')[1]"
    by_file = """
        def evaluate(self):
            with self.sandbox("box") as box:
                box.run(["sh", "-c", "echo 2.5 > out"])
                return float(box.read("out"))
    """
    files = {"seed/s.py": "import numpy\ndef f(): return numpy.array([1, 2.5])"}
    for task in (
        lab.task(by_array, files, sandbox={"packages": {"pip": ["numpy"]}}),
        lab.task(by_file, grading={"sandboxes": {"box": {}}}),
    ):
        result = lab.validate(task)
        assert result["score"] == 2.5 and result["self_reported"]


def test_going_on_with_a_self_reported_score_is_a_grant_and_marks_results(lab):
    submission, statement, _ = REPORTS["printed"]
    task = lab.task(f"def evaluate(self):\n    {statement}", {"seed/s.py": submission})
    assert "grading:self-reported" in lab.refusal("start", task)
    run = lab.start(task, "--yes")
    attempt = run.submit({"s.py": "print(99.0)"})
    shown = [run.coral(*command).text for command in (["log"], ["status"], ["show", attempt["commit_hash"]])]
    assert all("99 (self-reported)" in text for text in (*shown, run.sh("coral log").text))


def test_without_a_seed_score_each_new_leader_is_checked_and_going_on_is_a_grant(lab):
    run = lab.start(lab.task(f"def evaluate(self):\n    {REPORTS['printed'][1]}", {"seed/s.py": ""}))
    assert run.submit({"s.py": "print('0_5')"})["self_reported"] is False
    run.hand("echo 'print(55.5)' > s.py; coral eval -m forged")
    run.wait(code=1)
    assert "grading:self-reported" in run.console
    assert [(each.score, each.self_reported) for each in run.attempts()] == [(5, False), (55.5, True)]
    run.resume("--yes")
    assert run.submit({"s.py": "print(1.5)"})["self_reported"] is True


def test_a_call_has_the_graders_environment_and_its_files_come_back_whether_warm_or_cold(lab):
    grader = """
        def evaluate(self):
            os.environ["LEVEL"] = "7"
            self.submission.call("solution.py", "write")
            return len(Path(self.codebase_path, "out.txt").read_text())
    """
    solution = "import os, pathlib\n"
    solution += "write = lambda: pathlib.Path('out.txt').write_text('x' * int(os.getenv('LEVEL')))"
    run = lab.start(lab.task(grader, {"seed/solution.py": solution, "seed/out.txt": "old"}))
    assert run.status()["seed"]["score"] == 7
    eventually(lambda: run.containers("submission"))
    assert [run.submit({}, before="sleep 1")["score"] for _ in range(2)] == [7, 7]


def test_attempts_that_do_not_count_are_limited_too(lab):
    agent = "date +%N > nonce; coral eval -m t --tune >> ~/tunes 2>&1; echo no > value.txt; coral eval -m x"
    run = lab.start(lab.task(agent=agent), "run.stop.max_real_attempts=1")
    run.wait()
    assert run.status()["stop_detail"] == "21 attempts ended in a timeout or a grader error"
    assert sum(event["data"]["tune"] for event in run.events("attempt.submitted")) == 1
    assert "allows 1 tune attempt, and none is left" in (run.home() / "tunes").read_text()


def test_an_eval_refused_for_want_of_attempts_is_no_fault_of_its_agent(lab):
    grader = (
        "def evaluate(self):\n    time.sleep(2 * Path(self.codebase_path, 'nonce').exists())\n    return 1"
    )
    task = lab.task(grader, agent="date +%N > nonce; coral eval -m x 2>> ~/said", agents={"count": 2})
    run = lab.start(task, "run.stop.max_real_attempts=1")
    run.wait()
    assert "allows 1 attempt, and none" in "".join((run.home(n) / "said").read_text() for n in (1, 2))
    (row,) = lab.coral("compare", run.path, "--threshold", "1", "--json").json
    assert row["agent_faults"] == {} and row["caveats"] == ["the seed already meets the threshold"]


def test_a_grader_that_never_works_ends_the_run(lab):
    lab.env["PYTHONDEVMODE"] = "1"  # It prints what goes wrong in a finalizer, as Python 3.13 always does.
    task = lab.task("def evaluate(self):\n    raise KeyError", agent="date +%N > value.txt; coral eval -m x")
    assert "The grader has failed on the seed and on 20 attempts" in lab.refusal(
        "start", task, "run.stop.max_real_attempts=3"
    )
