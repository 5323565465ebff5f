"""Runs hidden pytest tests beside the grader. The submitted code that they call stays in its sandbox."""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from coral.grader import Submission, SubmissionError, TaskGrader
from coral.types import Score, ScoreBundle

# The first two would end a test's loop before it had checked anything. The last takes other arguments.
_NEVER_RAISED = (StopIteration, StopAsyncIteration, UnicodeError)


class _Remote(ModuleType):
    """Stands for a submitted module. Each of its names is a function, which takes and returns plain data."""

    def __init__(self, name: str, submission: Submission, timeout: float) -> None:
        super().__init__(name)
        self.__path__ = []
        self._file = name.replace(".", "/") + ".py"
        self._submission = submission
        self._timeout = timeout

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):
            raise AttributeError(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._submission.apply(self._file, function, args, kwargs, self._timeout)
            except SubmissionError as error:
                # So that `pytest.raises(ValueError)` works. Never one that would end the test run.
                kind = getattr(builtins, error.kind, None)
                if (
                    isinstance(kind, type)
                    and issubclass(kind, Exception)
                    and not issubclass(kind, _NEVER_RAISED)
                ):
                    raise kind(str(error)) from None
                raise

        return call


class _Outcomes:
    def __init__(self) -> None:
        self.passed: dict[str, bool] = {}

    def pytest_collection_finish(self, session: Any) -> None:
        self.passed = dict.fromkeys((item.nodeid for item in session.items), False)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self.passed.pop(report.nodeid, None)
        elif report.when == "call" or report.failed:
            self.passed[report.nodeid] = report.passed


class TestSuite(TaskGrader):
    """`args`: modules (["solution"]), tests ("tests", under eval/), call_timeout (10), show_names (true)."""

    def evaluate(self) -> ScoreBundle:
        for name in self.args.get("modules", ["solution"]):
            parts = name.split(".")
            for length in range(1, len(parts) + 1):
                if isinstance(sys.modules.get(inner := ".".join(parts[:length])), _Remote):
                    continue
                module = sys.modules[inner] = _Remote(
                    inner, self.submission, self.args.get("call_timeout", 10)
                )
                if length > 1:
                    setattr(sys.modules[inner.rpartition(".")[0]], parts[length - 1], module)
        folder, outcomes = str(self.read_eval_path(self.args.get("tests", "tests"))), _Outcomes()
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--rootdir", folder, folder]
        code = importlib.import_module("pytest").main(options, plugins=[outcomes])
        if code not in (0, 1) or not outcomes.passed:
            raise RuntimeError(f"pytest could not run the tests in {folder} (exit code {int(code)})")
        # A test's parameters and failure may hold the expected answer, so only its name is shown.
        by_name: dict[str, list[bool]] = {}
        for test, passed in outcomes.passed.items():
            by_name.setdefault(test.partition("[")[0], []).append(passed)
        scores = {name: Score(sum(each) / len(each), name) for name, each in by_name.items()}
        good, total = sum(outcomes.passed.values()), len(outcomes.passed)
        shown = scores if self.args.get("show_names", True) else {}
        return ScoreBundle(shown, good / total, feedback=f"{good} of {total} tests pass.")
