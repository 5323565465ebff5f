"""Runs a suite: every task in every configuration, several times, under one budget."""

from __future__ import annotations

import contextlib
import queue
import random
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from coral import faults
from coral.api.hosting import opened
from coral.api.run import Run
from coral.blueprint.grants import SELF_REPORTED, Consent, Request, above, requests_of
from coral.blueprint.loader import load_blueprint
from coral.blueprint.places import Places
from coral.blueprint.suite import Cell, Suite, load_suite
from coral.blueprint.team import check_team
from coral.bundled import GRADERS
from coral.context import Ties, caps_of
from coral.durable import locked
from coral.errors import CoralError, Halted
from coral.host.host import Host
from coral.host.readiness import check_environment
from coral.ledger.chain import digest_of
from coral.ledger.state import State
from coral.progress import Progress
from coral.runs import report
from coral.runs.benches import BenchRecord, CellRecord, has_finished
from coral.runs.finding import is_bench, slug
from coral.runs.folder import LEDGER, is_run_folder
from coral.sandbox.channel import start_thread
from coral.settings import load_settings
from coral.spending import Purse, Spending
from coral.text import count, format_duration, one_line

_FAULTS = (CoralError, OSError, sqlite3.Error)


def bench(
    suite: Path | str,
    folder: Path | str | None = None,
    *,
    yes: bool = False,
    grants: Sequence[str] = (),
    ask: Callable[[str], bool] | None = None,
    progress: Progress | None = None,
) -> Path:
    """Makes the runs that are not finished yet, and returns their folder, for `compare`."""
    work = _Bench(Path(suite), folder, Consent(yes, grants, ask, given={}), progress or Progress())
    work.run()
    return work.folder


class _Bench:
    def __init__(self, file: Path, folder: Path | str | None, consent: Consent, progress: Progress) -> None:
        self._suite, cells = load_suite(file)
        self._name = self._suite.name or file.stem
        self.folder = Path(folder or _not_a_link(Path("results", slug(self._name)))).resolve()
        self._cells = {cell.key: cell for cell in cells}
        self._settings, self._progress = load_settings(), progress
        self._records: dict[str, CellRecord] = {}
        requests = [*self._of_suite(self._suite), *(r for cell in cells for r in self._plan(cell, file))]
        given = consent.decide(dict.fromkeys(replace(r, overridden=False) for r in requests), {}, "suite")
        # Whether scores can be forged is known only once a seed is graded, and by then nobody can be asked.
        self._consent = Consent(
            consent.yes, [n for n in consent.named if SELF_REPORTED.is_named_by(n)], given=given
        )
        self._purse = Purse(caps_of(self._suite.budget, self._settings), Spending())
        self._hosts: dict[Path, Host] = {}
        self._is_stopping = False
        self._lock = threading.Condition()

    def run(self) -> None:
        if (
            self.folder.exists()
            and not is_bench(self.folder)
            and {p.name for p in self.folder.iterdir()} - {"bench.lock"}
        ):
            raise CoralError(f"{self.folder} is not empty, and holds no benchmark. Name another with --out.")
        self.folder.mkdir(parents=True, exist_ok=True)
        taken = f"Another coral is running the benchmark in {self.folder}."
        with locked(_not_a_link(self.folder / "bench.lock"), taken):
            self._record = self._updated_record()
            waiting = self._unfinished()
            self._progress.note(f"{count(len(waiting), 'run')} to do in {self.folder}")
            self._run_all(iter(waiting))
        if (reached := self._purse.reached()) and waiting:
            self._progress.note(f"The benchmark stopped: {reached[1]}. Raise budget.{reached[0]} to go on.")

    def _run_all(self, waiting: Iterator[tuple[Cell, Path]]) -> None:
        """Not with an executor, which would hold Ctrl-C up for as long as an image takes to build."""
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                for cell, path in waiting:
                    self._run_one(cell, path)
                ended.put(None)
            except BaseException as error:
                ended.put(error)

        try:
            for _ in [start_thread(work) for _ in range(self._suite.concurrency)]:
                if error := ended.get():
                    raise error
        except BaseException:
            try:
                self._progress.note("Stopping. Ctrl-C again stops at once; `coral bench` goes on from here.")
                self._stop(now=False)
            finally:
                self._stop(now=True)
            raise

    def _of_suite(self, suite: Suite) -> Iterator[Request]:
        for setting, value, purpose in (
            ("max_cost_usd", suite.budget.max_cost_usd, "spend up to ${} on models"),
            ("max_tokens", suite.budget.max_tokens, "use up to {} tokens"),
            ("max_concurrent_runs", suite.concurrency, "have {} runs going at once"),
        ):
            yield from above(setting, purpose)(value, self._settings)

    def _plan(self, cell: Cell, file: Path) -> Iterator[Request]:
        """Finds what is wrong with it, and what it asks for, before any run is made."""
        if not any(cell.path.is_relative_to(home.resolve()) for home in (file.parent, GRADERS)):
            yield Request("path", str(cell.path), "run the task here")
        try:
            blueprint = load_blueprint(cell.path, cell.overrides)
            places, definition = Places.of(blueprint), blueprint.definition
            check_team(definition, blueprint.origins)
            check_environment(definition)
            if not (definition.run.stop.max_seconds or definition.run.stop.max_real_attempts):
                raise CoralError(
                    "It might never end. Set run.stop.max_seconds or run.stop.max_real_attempts."
                )
        except CoralError as error:
            raise CoralError(f"{one_line(cell.task)}, as {one_line(cell.configuration)}: {error}") from error
        self._records[cell.key] = CellRecord(
            task=cell.task,
            configuration=cell.configuration,
            threshold=definition.run.stop.score_threshold if cell.threshold is None else cell.threshold,
            definition=digest_of(definition.model_dump(exclude_defaults=True)),
            repeats=self._suite.repeats,
        )
        own = places.without_results()
        yield from requests_of(definition, blueprint.origins, self._settings, own)

    def _updated_record(self) -> BenchRecord:
        """Repeats and configurations may be added. What has run stays, and counts against the budget."""
        record = BenchRecord.read(self.folder) if is_bench(self.folder) else BenchRecord(name=self._name)
        for key, old in list(record.cells.items()):  # What was planned but never begun is forgotten.
            paths = enumerate(record.runs(self.folder, key), 1)
            old.repeats = max((number for number, path in paths if (path / LEDGER).exists()), default=0)
            if not old.repeats and key not in self._records:
                del record.cells[key]
        for key, cell in self._records.items():
            if key in record.cells and (old := record.cells[key]).repeats:
                if old.definition != cell.definition:
                    raise CoralError(
                        f"{one_line(cell.task)}, as {one_line(cell.configuration)}, has changed since "
                        "its first runs. Give it a new name, or name a new folder with --out."
                    )
                cell.repeats, cell.failed_starts = max(cell.repeats, old.repeats), old.failed_starts
            record.cells[key] = cell
        record.write(self.folder)
        return record

    def _unfinished(self) -> list[tuple[Cell, Path]]:
        """In rounds, each shuffled, so that neither a spent budget nor the machine's drift favours any."""
        found = []
        for key in self._record.cells:
            for number, path in enumerate(self._record.runs(self.folder, key)):
                is_done = False
                if (_not_a_link(path) / LEDGER).exists():
                    with Run(path) as run:
                        self._purse.settle("", run.state.spending("run"))
                        is_done = _is_done(run.state)
                if not is_done and key in self._cells and number < self._suite.repeats:
                    found.append((number, random.Random(path.name).random(), key, path))
        return [(self._cells[key], path) for _, _, key, path in sorted(found)]

    def _run_one(self, cell: Cell, path: Path) -> None:
        if self._is_stopping or self._purse.reached():
            return None
        try:
            with contextlib.suppress(Halted), contextlib.ExitStack() as stack:
                stack.callback(self._forget, path)
                host = stack.enter_context(self._opened(cell, path))
                with self._lock:
                    self._hosts[path] = host
                    if self._is_stopping:
                        host.stop()
                host.run()
        except _FAULTS as error:
            if not (path / LEDGER).exists():
                with self._lock:
                    self._record.cells[cell.key].failed_starts += 1
                    self._record.write(self.folder)
            return self._progress.note(f"{path.name} failed: {faults.explain(error)}")
        with Run(path) as run:
            best, row = run.state.best(), run.state.run()
        score = report.score_text(best) if best else "no score"
        return self._progress.note(
            f"{path.name}: {score} after {format_duration(row.seconds)}; {row.stop_detail}"
        )

    def _opened(self, cell: Cell, path: Path) -> contextlib.AbstractContextManager[Host]:
        ties, quiet = Ties(purse=self._purse), _StepsOnly(self._progress)
        if (path / LEDGER).exists():
            return opened(path, None, (), self._consent, quiet, ties)
        if is_run_folder(path):  # It was killed while it was being made.
            shutil.rmtree(path)
        consent = replace(self._consent, named=[*self._consent.named, f"path:{path}"])
        return opened(cell.path, path, cell.overrides, consent, quiet, ties)

    def _forget(self, path: Path) -> None:
        with self._lock:
            self._hosts.pop(path, None)
            self._lock.notify_all()

    def _stop(self, *, now: bool) -> None:
        """A run that is still being prepared is not waited for. If it gets ready, it stops."""
        with self._lock:
            self._is_stopping = True
            for host in self._hosts.values():
                host.stop(now=now)
            self._lock.wait_for(lambda: not self._hosts)


def _is_done(state: State) -> bool:
    """Ctrl-C after a run's stop condition can still cost it its last gradings, or the held-out one."""
    holdout, best = state.run().definition["grader"]["holdout"], state.best()
    is_owed = best and any(holdout.values()) and not state.data_of(best.commit_hash, "holdout")
    return has_finished(state) and not is_owed and not state.pending()


def _not_a_link(path: Path) -> Path:
    """A suite's folder can bring its own results/."""
    if path.is_symlink():
        raise CoralError(f"{path} is a link, which could lead anywhere. Name another folder with --out.")
    return path


class _StepsOnly(Progress):
    """Building an image can take minutes. The rest would be said again for every run."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def step(self, title: str) -> None:
        if not title.startswith("Grading"):
            self._progress.note(f"{title}...")
