"""`subprocess` and `self.submission.call` behave in a grader as they would on one machine."""

import textwrap

import pytest

CASES = {
    "streams_and_exit_code": """
        line = "cat; echo err >&2; exit 3"
        done = subprocess.run(line, shell=True, input=b"\\0\\xff" * 10**6, capture_output=True)
        assert (done.returncode, done.stdout, done.stderr) == (3, b"\\0\\xff" * 10**6, b"err\\n")
        merged = subprocess.check_output(["sh", "-c", "echo a; echo b >&2"], stderr=subprocess.STDOUT)
        assert merged.split() in ([b"a", b"b"], [b"b", b"a"])
        assert subprocess.run(["cat"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode == 0
        assert subprocess.run(["sh", "-c", "kill -TERM $$"]).returncode == -15
        assert os.popen("echo piped").read() == "piped\\n"
    """,
    "runs_away_from_the_private_files": """
        assert os.listdir(self.private_dir) == ["eval"]
        assert subprocess.getoutput("ls -A /coral/priv*") == ""
    """,
    "environment_and_folder": """
        argv = ["/bin/sh", "-c", "echo $A $HOME; pwd"]
        done = subprocess.run(argv, env={"A": "1"}, cwd=self.codebase_path, capture_output=True)
        assert done.stdout == b"1\\n/workspace\\n"
        os.environ["B"] = "2"
        assert subprocess.getoutput("echo $B") == "2"
    """,
    "a_missing_program_raises": """
        try:
            subprocess.run(["no-such-program"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        except FileNotFoundError as error:
            assert error.filename == "no-such-program"
        else:
            assert False
    """,
    "a_timeout_kills_the_process_and_its_children": """
        try:
            argv = ["sh", "-c", "echo early; sleep 777 & sleep 777"]
            subprocess.run(argv, capture_output=True, timeout=1.5)
        except subprocess.TimeoutExpired as error:
            assert error.stdout == b"early\\n"
        else:
            assert False
        time.sleep(0.3)
        assert "777" not in subprocess.getoutput("ps ax")
    """,
    "a_process_left_behind_holds_nothing_up": """
        done = subprocess.run("sleep 999 & echo done", shell=True, capture_output=True, timeout=10)
        assert done.stdout == b"done\\n"
    """,
    "a_conversation_and_killpg": """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = subprocess.Popen(["cat"], **pipes, text=True, start_new_session=True)
        for word in ("one\\n", "2\\n"):
            child.stdin.write(word), child.stdin.flush()
            assert child.stdout.readline() == word and child.poll() is None
        os.killpg(child.pid, 9)
        assert child.wait() == -9
    """,
    "asyncio_and_threads": """
        import asyncio, concurrent.futures
        async def ask():
            child = await asyncio.create_subprocess_exec("echo", "hi", stdout=subprocess.PIPE)
            return await child.communicate()
        assert asyncio.run(ask()) == (b"hi\\n", None)
        words = [str(n) for n in range(120)]
        threads = concurrent.futures.ThreadPoolExecutor(6)
        assert list(threads.map(lambda w: subprocess.getoutput(f"echo {w}"), words)) == words
    """,
    "resource_limits_carry_over": """
        import resource
        limit = lambda: resource.setrlimit(resource.RLIMIT_CPU, (7, 7))
        assert subprocess.check_output("ulimit -t", shell=True, preexec_fn=limit) == b"7\\n"
    """,
    "named_temporary_files_cross_and_their_neighbours_do_not": """
        folder = Path(tempfile.mkdtemp(suffix=" with space"))
        (folder / "in.txt").write_text("question"), (folder / "answers.txt").write_text("secret")
        script = f"import os; p = {str(folder / 'in.txt')!r}; out = open({str(folder / 'out.txt')!r}, 'w'); "
        script += "out.write(open(p).read() + str(os.listdir(os.path.dirname(p)))); out.close()"
        self.run_script(script).check_returncode()
        assert "question" in (out := (folder / "out.txt").read_text()) and "answers" not in out
    """,
    "a_script_file_names_further_files": """
        Path("/tmp/data.txt").write_text("abc")
        Path("/tmp/run.py").write_text("open('/tmp/result.txt', 'w').write(open('/tmp/data.txt').read() * 2)")
        subprocess.run([sys.executable, "/tmp/run.py"], check=True)
        assert Path("/tmp/result.txt").read_text() == "abcabc"
    """,
    "the_checkout_is_kept_alike": """
        root = Path(self.codebase_path)
        (root / "given.txt").write_text("x"), (root / "value.txt").unlink()
        line = "test ! -e value.txt && mkdir -p out/deep && cp given.txt out/deep/made && "
        line += "chmod +x out/deep/made && mkfifo pipe"
        subprocess.run(line, shell=True, cwd=root, check=True)
        assert (root / "out/deep/made").read_text() == "x" and os.access(root / "out/deep/made", os.X_OK)
        assert not (root / "pipe").exists()
    """,
    "a_temporary_copy_of_the_checkout": """
        import shutil
        copy = shutil.copytree(self.codebase_path, tempfile.mkdtemp() + "/copy")
        subprocess.run(["bash", "-c", "cat value.txt value.txt > twice"], cwd=copy, check=True)
        assert Path(copy, "twice").read_text() == "1\\n1\\n"
    """,
    "call_carries_plain_data_and_keeps_state": """
        import numpy as np
        value = {"a": [1, 2.5, None, True], 3: (b"\\0\\xff", "é"), "big": 10**30}
        assert self.submission.call("lib/solution.py", "echo", value, named=1) == ((value,), {"named": 1})
        array = np.arange(10**6, dtype="float32").reshape(1000, -1).T
        (back,), _ = self.submission.call("lib/solution.py", "echo", array)
        assert back.dtype == array.dtype and (back == array).all() and back.flags.writeable
        assert [self.submission.call("lib/solution.py", "count") for _ in range(3)] == [1, 2, 3]
    """,
    "call_shares_the_temporary_files_that_it_names": """
        path = Path(tempfile.mkdtemp(), "file")
        path.write_text("a")
        self.submission.call("lib/solution.py", "append", path)
        assert path.read_text() == "ab"
    """,
    "call_goes_on_after_a_timeout": """
        try:
            self.submission.call("lib/solution.py", "hang", timeout=0.5)
        except SubmissionTimeout:
            assert self.submission.call("lib/solution.py", "count") == 1
        else:
            assert False
    """,
}
SOLUTION = """
    import itertools, time
    import sibling
    print("noise on standard output")
    count = itertools.count(1).__next__
    def echo(*args, **kwargs): return args, kwargs
    def append(path): open(path, "a").write("b")
    def hang(): time.sleep(99)
"""


@pytest.fixture(scope="module")
def run(module_lab):
    grader = "def evaluate(self):\n    if (case := Path(self.codebase_path, 'case')).exists():\n"
    grader += "        getattr(self, case.read_text())()\n    return 1\n"
    for name, body in CASES.items():
        grader += f"def {name}(self):{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    files = {"seed/lib/solution.py": SOLUTION, "seed/lib/sibling.py": ""}
    return module_lab.start(
        module_lab.task(grader, files, sandbox={"packages": {"pip": ["numpy"]}}, grading={"timeout": 30})
    )


@pytest.mark.parametrize("case", CASES)
def test_in_a_grader(run, case):
    attempt = run.submit({"case": case})
    assert attempt["score"] == 1, run.details(attempt)["diagnostics"]
