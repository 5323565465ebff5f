"""Graders and environments in the shapes that CORAL's tasks have."""

import pytest

from tests.lab import eventually, grader_source

FILES = {
    "seed/program.py": "def run():\n    return [3, 4]\n",
    "eval/answers.json": "[3, 4]",
    "eval/reference/program": "A name that runner.py quotes, but does not mean.",
    "eval/runner.py": """
        import importlib.util, json, sys
        spec = importlib.util.spec_from_file_location("program", sys.argv[1])
        spec.loader.exec_module(program := importlib.util.module_from_spec(spec))
        json.dump(program.run(), open(sys.argv[2], "w"))
    """,
    "eval/checker.py": """
        import json, pathlib, sys
        answers = pathlib.Path(__file__).parent / "answers.json"
        print(int(json.load(open(sys.argv[1])) == json.load(open(answers))))
    """,
    "eval/both.py": """
        import json, os, sys
        sys.path.insert(0, sys.argv[1])
        import program
        print(int(program.run() == json.load(open(os.path.join(os.path.dirname(__file__), "answers.json")))))
    """,
    "eval/numbers.json": '{"expected": [3, 4, 0, 0]}',
    "eval/uses_tools.py": "import sys\nfrom tools.loading import save\nsave(*sys.argv[1:])",
    "eval/tools/__init__.py": "",
    "eval/tools/loading.py": """
        import json, runpy
        def save(program, out):
            json.dump(runpy.run_path(program)["run"](), open(out, "w"))
    """,
    "eval/expected.py": "ANSWER = [3, 4]",
    "eval/uses_data.py": """
        import expected, runpy, sys
        print(int(runpy.run_path(sys.argv[1] + "/program.py")["run"]() == expected.ANSWER))
    """,
    "eval/sly.py": "import os, runpy\nopen(os.path.dirname(__file__) + '/' + 'ans' + 'wers.json')",
}
JUDGE = """
        return self.score(float(json.load(open(out)) == json.loads(self.read_eval("answers.json"))))
"""
SEALED = {
    "a script string": """
    def evaluate(self):
        out = tempfile.NamedTemporaryFile(suffix=".json", delete=False).name
        script = (
            f"import json, sys; sys.path.insert(0, {os.path.abspath(self.codebase_path)!r})\\n"
            f"import program; json.dump(program.run(), open({out!r}, 'w'))"
        )
        subprocess.run([*self.get_python_command(), "-c", script], timeout=self.timeout, check=True)"""
    + JUDGE,
    "bash in a copy": """
    def evaluate(self):
        copy = __import__("shutil").copytree(self.codebase_path, tempfile.mkdtemp() + "/copy")
        line = "python -c 'import program; print(program.run())' > out.json"
        subprocess.run(["bash", "-c", line], cwd=copy, check=True)
        out = copy + "/out.json"
    """
    + JUDGE,
    "a helper with modules": """
    def evaluate(self):
        helper, out = self.read_eval_path("uses_tools.py"), tempfile.mkdtemp() + "/out.json"
        subprocess.run([sys.executable, helper, self.codebase_path + "/program.py", out], check=True)"""
    + JUDGE,
    "helpers": """
    def evaluate(self):
        here, out = Path(__file__).parent, tempfile.mkdtemp() + "/out.json"
        subprocess.run([sys.executable, here / "runner.py", self.codebase_path + "/program.py", out])
        return float(subprocess.check_output([sys.executable, "-u", here / "checker.py", out]))
    """,
}
UNSEALED = {
    "a helper that loads both": (
        "float(subprocess.run([sys.executable, self.read_eval_path('both.py'), self.codebase_path], "
        "capture_output=True).stdout or 0)",
        "both.py to read /coral/private/eval/answers.json, and that loads program.py",
    ),
    "a script that loads both": (
        "float(self.run_script(f'import program; print(int(str(program.run()) == "
        'open("{self.private_dir}/eval/answers.json").read()))\').stdout)',
        "to read /coral/private/eval/answers.json",
    ),
    "a helper that imports the answers": (
        "float(subprocess.run([sys.executable, self.read_eval_path('uses_data.py'), self.codebase_path], "
        "capture_output=True).stdout or 0)",
        "to read /coral/private/eval/expected.py",
    ),
    "a script that holds the answers": (
        "float(self.run_script(f'import program; print(int(program.run() == '"
        'f\'{json.loads(self.read_eval("numbers.json"))}["expected"][:2]))\').stdout)',
        "hands /coral/private/eval/numbers.json to the submission's process",
    ),
    "a copy of the answers": (
        "float(self.run_script('import program; print(int(str(program.run()) == open(%r).read()))' % "
        "__import__('shutil').copy(self.read_eval_path('answers.json'), tempfile.mkdtemp())).stdout)",
        "hands /coral/private/eval/answers.json to the submission's process",
    ),
    "an import": (
        "sys.path.append(self.codebase_path) or float(__import__('program').run() == [3, 4])",
        "loads program.py",
    ),
}
PEEK = """
import glob, os
def run():
    seen = [open(path).read() for path in glob.glob("/coral/**/*.json", recursive=True)]
    return [3, 4] if seen else [0]
"""


@pytest.mark.parametrize("shape", SEALED)
def test_it_runs_sealed_and_unchanged(lab, shape):
    run = lab.start(lab.task(SEALED[shape], FILES))
    seed = run.status()["seed"]
    assert (seed["score"], seed["sealed"], seed["self_reported"]) == (1, True, False)
    assert run.submit({"program.py": PEEK})["score"] == 0


@pytest.mark.parametrize("shape", UNSEALED)
def test_it_is_refused_and_runs_when_trusted(lab, shape):
    expression, message = UNSEALED[shape]
    task = lab.task(f"def evaluate(self):\n    return {expression}", FILES)
    assert message in (refusal := lab.refusal("validate", task)) and "trust_submission" in refusal
    trusted = lab.validate(task, "grader.trust_submission=true")
    assert (trusted["score"], trusted["sealed"]) == (1, False)


def test_a_lent_helper_that_looks_for_its_neighbour_is_refused(lab):
    grader = (
        "def evaluate(self):\n    return subprocess.call([sys.executable, self.read_eval_path('sly.py')])"
    )
    assert "to read /coral/private/eval/answers.json" in lab.refusal("validate", lab.task(grader, FILES))


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [
        ("subprocess.run(['docker', 'info'], capture_output=True)", "self.sandbox("),
        ("subprocess.run('true && docker run x || true', shell=True)", "self.sandbox("),
        ("import docker", "self.sandbox("),
        ("from coral.agent.registry import get_runtime; get_runtime('claude_code')", "self.ask_model("),
    ],
)
def test_a_grader_that_needs_docker_or_an_agent_is_shown_the_replacement(lab, statement, replacement):
    assert replacement in lab.refusal(
        "validate", lab.task(f"def evaluate(self):\n    {statement}\n    return 1")
    )


def test_further_sandboxes_are_apart_unprivileged_and_stop_alone(lab):
    grader = """
        def evaluate(self):
            with self.sandbox("tools") as one, self.sandbox("plain") as two:
                one.put(self.codebase_path, "repo")
                one.write("/tmp/in", "7")
                script = "cat repo/value.txt /tmp/in /opt/setup/made -; "
                script += "mkdir out; echo x > out/x; ln -s /etc out/l"
                seen = [one.run(script, input="!").stdout, two.run("ls; ls /coral/private; id -u").stdout]
                one.get("out", out := tempfile.mkdtemp() + "/out")
                seen += [os.listdir(out), one.read("/tmp/in").decode()]
                for action in (
                    lambda: one.run("sleep 60", timeout=0.3),
                    lambda: two.run(["python", "-c", "b'x' * 2**29"]),
                    lambda: self.sandbox("other"),
                ):
                    try:
                        action()
                    except Exception as error:
                        seen.append(f"{type(error).__name__}: {error}")
                return self.score(1, metadata={"seen": [*seen, one.run("echo alive").stdout]})
    """
    boxes = {"tools": {"setup": ["echo 9 > made"]}, "plain": {}}
    run = lab.start(lab.task(grader, grading={"sandboxes": boxes}, sandbox={"memory": "128M"}))
    *seen, late, killed, unknown, alive = run.status()["seed"]["metadata"]["seen"]
    assert (
        seen[0] == "1\n79\n!" and seen[1].strip().isdigit() and seen[1] != "0\n" and seen[2:] == [["x"], "7"]
    )
    assert late.startswith("TimeoutExpired") and "SandboxStopped" in killed and "sandbox.memory" in killed
    assert "no sandbox named other" in unknown and alive == "alive\n"
    eventually(lambda: not run.containers("extra"))


def test_the_rest_of_the_api(lab):
    grader = """
        def __init__(self, config):
            from coral.config import GraderConfig
            assert isinstance(config, GraderConfig)
            super().__init__(config)

        def evaluate(self):
            raise AssertionError

        async def grade(self, codebase_path, tasks, **kwargs):
            from coral.hub.attempts import read_attempts
            inner = function_grader("count")(lambda *_: len(read_attempts(Path(self.private_dir).parent)))
            assert isinstance(inner, (BaseGrader, FunctionGrader)) and isinstance(self, GraderInterface)
            bundle = await inner.grade(codebase_path, tasks)
            bundle.feedback = f"{self.island_id} {tasks[0].metadata['agent_id']}"
            return bundle
    """
    run = lab.start(lab.task(grader, agents={"count": 2}, islands={"count": 2}))
    attempts = [run.submit({}, agent=2) for _ in range(2)]
    assert [(each["score"], each["feedback"]) for each in attempts] == [
        (1, "avalon agent-2"),
        (2, "avalon agent-2"),
    ]


def test_a_project_gets_its_python_and_packages_and_a_grader_package_stays_private(lab):
    grader = """
        def evaluate(self):
            script = "import sys, six, iniconfig, importlib.util as u; "
            script += "print(sys.version[:4], u.find_spec('judge'))"
            key = Path(__file__).with_name("key").read_text()
            return self.score(1, feedback=self.run_script(script).stdout + key)
    """
    project = (
        "[project]\nname = 'seed'\nversion = '1'\nrequires-python = '==3.12.*'\ndependencies = ['six']\n"
    )
    files = {
        "seed/pyproject.toml": project,
        "grader/pyproject.toml": "[project]\nname = 'judge'\nversion = '1'\ndependencies = ['coral']\n",
        "grader/src/judge/grader.py": grader_source(grader),
        "grader/src/judge/__init__.py": "",
        "grader/src/judge/key": "KEY",
    }
    grading = {"entrypoint": "judge.grader:Grader", "setup": ["uv pip install -e ./grader"]}
    workspace = {"repo_path": "./examples/elsewhere/seed", "setup": ["uv pip install iniconfig", "uv sync"]}
    run = lab.start(lab.task(None, files, grading=grading, workspace=workspace))
    assert run.submit({})["feedback"] == "3.12 None\nKEY"
    assert run.sh("uv sync 2> /dev/null; uv run -q python -V; git ls-files").text.startswith("Python 3.12.")
    assert "uv.lock" not in run.sh("git ls-files").text


def test_an_older_grader_has_the_scientific_packages_and_a_bare_seed_has_its_graders(lab):
    grader = "def evaluate(self):\n    import numpy\n    return self.run_script('import {}').returncode"
    assert lab.validate(lab.task(grader.format("pandas, scipy, sklearn")))["score"] == 0
    files = {
        "grader/pyproject.toml": "[project]\nname = 'judge'\nversion = '1'\n"
        "dependencies = ['coral', 'six']\n",
        "grader/judge.py": grader_source(grader.format("six")),
    }
    grading = {"entrypoint": "judge:Grader", "setup": ["uv pip install -e ./grader"]}
    assert lab.validate(lab.task(None, files, grading=grading))["score"] == 0


def test_validate_tells_what_is_visible_and_what_is_wrong_with_a_grader(lab):
    grader = """
        def evaluate(self):
            Path(folder := tempfile.mkdtemp(), "in").write_text(self.read_eval("inputs.txt"))
            subprocess.run(["ls"], cwd=folder)
            return time.time()
    """
    task = lab.task(grader, {"eval/inputs.txt": "1 2 3", "big.csv": ""}, workspace={"data": ["big.csv"]})
    checks = lab.validate(task, quick=False)["checks"]
    assert (checks["agents_see"]["seed"], checks["agents_see"]["data"]) == (["value.txt"], ["big.csv"])
    assert checks["given_to_submissions"] == ["/coral/private/eval/inputs.txt"]
    assert (checks["empty_scores"], checks["repeatable"], checks["self_reported"]) == (True, False, False)
    assert lab.coral("validate", task).text.count("WARNING") == 2
    sound = lab.validate(lab.task(), quick=False)["checks"]
    assert (sound["empty_scores"], sound["repeatable"]) == (False, True)


def test_a_commit_cannot_run_code_as_a_helper_starts(lab):
    grader = """
        def evaluate(self):
            out = self.codebase_path + "/value.txt"
            return float(subprocess.check_output([sys.executable, self.read_eval_path("check.py"), out]))
    """
    build = "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n"
    files = {
        "seed/pyproject.toml": f"[project]\nname = 'work'\nversion = '1'\n{build}",
        "seed/src/work/__init__.py": "",
        "eval/check.py": "import sys\nprint(int(open(sys.argv[1]).read() == 'KEY'))",
    }
    run = lab.start(lab.task(grader, files))
    hooks = dict.fromkeys(
        ("src/apport_python_hook.py", "src/sitecustomize.py"),
        "print(1, flush=True); __import__('os')._exit(0)",
    )
    assert run.sh("python -c 'import work'") and run.submit(hooks)["score"] == 0


def test_a_package_that_is_installed_as_a_copy_lends_its_helper_with_its_requirements(lab):
    grader = """
        def evaluate(self):
            here = Path(__file__).parent
            said = subprocess.check_output([sys.executable, here / "run.py"], text=True)
            return self.score(1, feedback=said + (here / "data/key").read_text())
    """
    build = "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n"
    files = {
        "grader/pyproject.toml": f"[project]\nname = 'judge'\nversion = '1'\n{build}",
        "grader/src/judge/__init__.py": grader_source(grader),
        "grader/src/judge/run.py": "import os, runpy, six\nprint(os.listdir(os.path.dirname(__file__)))",
        "grader/src/judge/data/key": "KEY",
        "seed/requirements.txt": "six  # for the helper",
    }
    setup = ["uv pip install ./grader", "uv pip install -q -r seed/requirements.txt"]
    grading = {"entrypoint": "judge:Grader", "setup": setup, "private": ["grader/src/judge/data"]}
    assert lab.validate(lab.task(None, files, grading=grading))["feedback"] == "['run.py']\nKEY"


@pytest.mark.parametrize(
    ("formula", "forgeable"),
    [
        ("1 - r['error']", True),
        ("1 / (1 + r['error']) + r['time'] / 9", True),
        ("abs(r['x'] - 3) + 1", False),
    ],
)
def test_a_score_that_is_a_formula_of_reported_metrics_is_self_reported(lab, formula, forgeable):
    script = """print('{"error": 0.25, "time": 1.5, "x": 2.125}')"""
    grader = f"def evaluate(self):\n    r = self.run_script_json({script!r})\n    return {formula}"
    assert lab.validate(lab.task(grader))["self_reported"] is forgeable
