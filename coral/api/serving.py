"""Sandboxed built-in harnesses that a program drives. `coral serve` offers the same over REST."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from coral import json_text
from coral.api.run import Run
from coral.api.served_harness import ServedHarness
from coral.blueprint.served import Terms
from coral.context import Approval, Ties, caps_of
from coral.durable import locked
from coral.errors import Busy, CoralError, NotFound, NotGranted, Refused
from coral.host import creation
from coral.host.reserving import reserve_in
from coral.json_text import words_of
from coral.progress import Progress
from coral.runs.finding import runs_in
from coral.runs.folder import is_run_folder
from coral.sandbox.builtin.tools import CATALOGUE
from coral.settings import load_settings
from coral.spending import Purse, Spending
from coral.text import one_line

DEFAULT_FOLDER = Path("results/harnesses")


class Harnesses:
    """Leaving its `with` block stops them. They go on when the same folder is next opened."""

    def __init__(
        self,
        folder: Path | str = DEFAULT_FOLDER,
        *,
        roots: Sequence[Path | str] = (),
        overrides: Mapping[str, object] | Sequence[str] = (),
        progress: Progress | None = None,
    ) -> None:
        self._settings = load_settings()
        self._terms, self._progress = Terms(words_of(overrides), self._settings), progress or Progress()
        self._roots = [Path(os.path.expanduser(root)).resolve() for root in roots]
        for root in self._roots:
            if not root.is_dir():
                raise CoralError(f"There is no folder {root}.")
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._held = contextlib.ExitStack()
        taken = f"Another coral is serving {self.folder}. Stop it, or name another folder."
        self._held.enter_context(locked(self.folder / "serve.lock", taken))
        self._purse = Purse(caps_of(self._terms.definition.run.stop, self._settings), Spending())
        self._open: dict[str, ServedHarness] = {}
        self._making, self._is_stopped = 0, False
        self._lock = threading.Lock()
        for path in reversed(runs_in(self.folder)):
            self._adopt(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._held.close()

    def __getitem__(self, id: str) -> ServedHarness:
        if not (found := self._open.get(id)) or found.is_closed:
            raise NotFound(f"There is no harness {one_line(id)}.")
        return found

    def all(self) -> list[ServedHarness]:
        """Those that are not closed, oldest first."""
        return [each for each in list(self._open.values()) if not each.is_closed]

    @staticmethod
    def tools() -> list[dict[str, Any]]:
        return [
            {**tool.schema, "read_only": tool.only_reads, "needs": tool.needs.split()}
            for tool in CATALOGUE.values()
        ]

    def create(
        self,
        root: Path | str | None = None,
        *,
        approval: Approval | None = None,
        on_event: Callable[[dict[str, Any]], object] | None = None,
        **options: Any,
    ) -> ServedHarness:
        """Its sandbox holds a copy of `root`, or else an empty folder."""
        return self.create_from({**options, "root": root and os.fspath(root)}, approval, on_event)

    def create_from(
        self,
        given: Mapping[str, Any],
        approval: Approval | None = None,
        on_event: Callable[[dict[str, Any]], object] | None = None,
    ) -> ServedHarness:
        """From plain data, in which no name can stand for a callback."""
        options = {name: value for name, value in given.items() if name != "root"}
        root = self._allowed_root(given.get("root"))
        definition = self._terms.definition_for(options, root)
        json_text.check(options, "The request")
        with contextlib.ExitStack() as unfinished, self._room():
            folder = reserve_in(self.folder)
            unfinished.callback(shutil.rmtree, folder.path, ignore_errors=True)
            with folder.locked():
                creation.make_harness(folder, definition, root, options)
            made = ServedHarness(
                folder.path, self._terms, Ties(approval, on_event, self._purse), self._progress
            )
            made.start()
            unfinished.callback(made.retire)
            with self._lock:
                self._require_serving()
                self._open[made.id] = made
            unfinished.pop_all()
        return made

    def stop(self) -> None:
        """Stops every sandbox, for good. A task that is under way goes on at the next start."""
        with self._lock:
            self._is_stopped = True
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ServedHarness.retire, self.all()))

    def _adopt(self, path: Path) -> None:
        """Its sandbox starts now if it has work, and else at its next use."""
        try:
            with Run(path) as run:
                row, has_work = run.state.harness(), run.state.mailbox_sizes()
                self._purse.settle("", run.state.spending("run") if row else Spending())
            if row and not row.closed:
                found = ServedHarness(path, self._terms, Ties(purse=self._purse), self._progress)
                self._open[found.id] = found
                if has_work:
                    found.start()
        except CoralError as error:
            self._progress.note(f"The harness {path.name} cannot go on. {error}")

    def _require_serving(self) -> None:
        if self._is_stopped:
            raise Busy("The server is stopping.")

    @contextlib.contextmanager
    def _room(self) -> Iterator[None]:
        with self._lock:
            self._require_serving()
            if len(self.all()) + self._making >= (most := self._settings.max_harnesses):
                raise Busy(f"There are {most} harnesses, which is the limit (max_harnesses). Close one.")
            self._making += 1
        try:
            yield
        finally:
            with self._lock:
                self._making -= 1

    def _allowed_root(self, given: object) -> Path | None:
        if given is None:
            return None
        # An empty one, as from an unset variable, would copy the whole of the first root.
        if not isinstance(given, str) or not given or "\0" in given:
            raise Refused("root should be a folder's path.")
        root = Path(os.path.realpath(os.path.join(*self._roots[:1], given)))
        if not any(map(root.is_relative_to, self._roots)):
            raise NotGranted("root must lie under a folder that the operator named with --root.")
        if not os.path.isdir(root):
            raise Refused(f"There is no folder {one_line(given, 200)}.")
        if any(map(is_run_folder, (root, *root.parents))):
            raise NotGranted("root lies in a run's folder, which holds private files.")
        return root
