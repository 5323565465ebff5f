"""The runs that a server shows. A URL names one by a key, and never by a path."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from coral.api import Run
from coral.ledger.schema import NEVER
from coral.runs.finding import all_runs, benches_nearby, is_bench, runs_in
from coral.runs.shapes import Status
from coral.web.launch import key_of


class Catalogue:
    def __init__(self, first: Path | None, more: Path | None = None) -> None:
        """`first` is a run or a benchmark, and `more` a folder of runs."""
        self._bench = first if first and is_bench(first) else None
        self._more = self._bench or more
        self.home = f"/{'benches' if self._bench else 'runs'}/{key_of(first)}" if first else "/runs"
        self._first = None if self._bench else first
        self._paths: dict[str, Path] = {}

    def paths(self) -> dict[str, Path]:
        """The one that was asked for, and then those under the nearest results/, newest first."""
        listed = [*(runs_in(self._more) if self._more else ()), *all_runs()]
        found = [*filter(None, [self._first]), *(path.resolve() for path in listed)]
        self._paths = {key_of(path): path for path in found}
        return self._paths

    def benches(self) -> dict[str, Path]:
        return {
            key_of(path.resolve()): path.resolve() for path in filter(None, [self._bench, *benches_nearby()])
        }

    def statuses(self, count: int, skip: int) -> tuple[dict[str, Status], dict[Path, str]]:
        """By key, and then what is wrong with each run that cannot be read."""
        found, unreadable = {}, {}
        for key, path in list(self.paths().items())[skip : skip + count]:
            try:
                with Run(path) as run:
                    found[key] = run.status()
            except Exception as error:  # A damaged ledger can hold anything.
                unreadable[path] = str(error)
        return found, unreadable

    def find(self, key: str) -> Path:
        if not (path := self._paths.get(key) or self.paths().get(key)):
            raise HTTPException(404, "There is no such run here.")
        return path


def _open(request: Request, key: str) -> Iterator[Run]:
    with Run(request.app.state.catalogue.find(key)) as run:
        yield run


OpenRun = Annotated[Run, Depends(_open)]
Seq = Annotated[int, Query(ge=0, le=NEVER, description="An event's sequence number.")]
Moment = Annotated[int | None, Query(ge=1, lt=NEVER, description="As it was just after this event.")]
Skip = Annotated[int, Query(ge=0, le=10**9)]
