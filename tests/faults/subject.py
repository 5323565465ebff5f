"""A run to be broken: its hosts, an operator who keeps it busy, and what must hold after any fault."""

import collections
import contextlib
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from coral.api import Run
from coral.errors import CoralError
from coral.progress import Progress
from coral.runs.folder import RunFolder
from tests.faults.leftovers import await_no_process, await_none, stray_files
from tests.faults.upstream import Upstream
from tests.lab import RUNNING, containers, eventually
from tests.models import model_server

_numbers = itertools.count(1)


class Subject:
    """A subclass gives `blueprint`, `progress`, `finish_work` and `check_work`."""

    roles = ()
    """Those of its containers."""
    listener = ""
    """The agent that the operator writes to."""

    def __init__(self, lab, figures, parent=None, env=None):
        self.lab, self.figures, self.env = lab, figures, env or {}
        self.path = (parent or lab.folder) / f"run-{next(_numbers)}"
        self.upstream = Upstream()
        self.host = None
        self.sent = {}
        """The event of each message that was acknowledged, by its word."""
        self.faults = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.env = {**self.env, **self._stack.enter_context(model_server(self.upstream)).env}
        self._source = self.blueprint()
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            if not failure:
                self._conclude()

    def launch(self, *overrides):
        """The same command as before, unless that got as far as making the run."""
        where = ["resume"] if self.exists else ["start", self._source]
        arguments = [*where, "--run", self.path, "--yes", "--no-view", *overrides]
        self.host = self.lab.spawn(*arguments, env=self.env)

    def until(self, condition, seconds=120):
        """The host must live that long."""

        def holds():
            assert self.host.poll() is None, self.console
            return condition()

        return eventually(holds, seconds)

    def await_start(self):
        self.until(lambda: RUNNING.search(self.console) and self.ask("activity"), 800)

    def await_progress(self):
        before = self.progress()
        self.until(lambda: self.progress() > before)

    @contextlib.contextmanager
    def operated(self):
        """Meanwhile the operator goes on with each of their jobs."""
        over = threading.Event()

        def repeat(job):
            while not over.wait(0.3):
                job()

        with ThreadPoolExecutor() as threads:
            jobs = [threads.submit(repeat, job) for job in self.jobs()]
            try:
                yield
            except BaseException:
                self.host.kill()  # A job may be waiting for it.
                raise
            finally:
                over.set()
        for job in jobs:
            job.result()

    def jobs(self):
        return [self.send]

    def send(self):
        word = f"word{next(_numbers)}."
        if answer := self.ask("send", to=[self.listener], text=word):
            self.sent[word] = answer["event"]

    def ask(self, op, **request):
        """As a command does, but never hosting the run in this process. None unless it is acknowledged."""
        with (
            contextlib.suppress(CoralError),
            Run(self.path) if self.exists else contextlib.nullcontext() as run,
        ):
            return run and run._ask(op, patience=0, progress=Progress(), **request)
        return None

    def kill(self):
        self.host.kill()
        self.host.wait()

    def stop(self):
        self.host.terminate()
        assert self.host.wait(120) == 0, self.console

    def await_failure(self, words):
        assert self.host.wait(120) == 1 and words in self.console.splitlines()[-1], self.console

    def is_live(self):
        return RunFolder(self.path).is_live()

    @property
    def exists(self):
        return (self.path / "ledger.sqlite3").exists()

    @property
    def console(self):
        return self.host.console.read_text()

    def events(self, event_type=None):
        if not self.exists:
            return []
        with Run(self.path) as run:
            return [json.loads(line) for line in run.event_lines(event_type=event_type)]

    def data(self, event_type):
        return [event["data"] for event in self.events(event_type)]

    def containers(self):
        return [c for made in self.data("run.created") for c in containers(f"coral.run={made['runId']}")]

    def noted(self, pattern):
        """The lines that sandboxes have finished writing to these files."""
        return [line for path in self.path.glob(pattern) for line in path.read_text().split("\n")[:-1]]

    def check(self, fault):
        """Call it after each fault, whether or not the host outlived it."""
        self.faults += 1
        self.figures[fault] += 1
        self._check(is_final=False)
        print(f"{self.path.name}: {fault}: {self.figures[fault]}", file=sys.stderr, flush=True)

    def _check(self, is_final):
        assert "Traceback" not in self.console, self.console
        if self.host.returncode is not None:
            await_none(self.containers)
            await_no_process(janitors_too=False)
            await_none(lambda: list((self.lab.folder / "temp").iterdir()))
        if not self.exists:
            return
        verdict = self.lab.coral("verify", "--run", self.path, "--json", code=None)
        assert verdict.code == 0 and verdict.json["ok"], verdict
        # What was acknowledged is read first, since the run may be going on.
        sent = dict(self.sent)
        messages = [each for each in self.events("communication.sent") if each["actor"].startswith("human/")]
        for word, event in sent.items():
            assert [m["id"] for m in messages if m["data"]["content"][0]["text"] == word] == [event], word
        turns = [turn for turn in self.data("agent.turn.recorded") if turn["consumed"]]
        consumed = collections.Counter((t["agentId"], event) for t in turns for event in t["inputEventIds"])
        assert set(consumed.values()) <= {1}, "a message was consumed twice"
        self.check_work(is_final)

    def _conclude(self):
        """With no more faults, all that was acknowledged must get done."""
        if self.host.poll() is not None:
            self.launch()
            self.await_start()
        self.finish_work()
        self._check(is_final=True)
        assert stray_files(self.path) == [], stray_files(self.path)
        assert "request failed" not in (self.path / "coral.log").read_text()
        self.upstream.check(charged := self.data("model.called"), unsent=2 * self.faults + 2)
        self.figures.update({"runs": 1, "messages": len(self.sent), "model calls": len(charged)})
