"""A benchmark's folder: its runs, and `bench.json`, which says what each is a repeat of."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from coral.durable import write_whole
from coral.errors import CoralError
from coral.ledger.state import State
from coral.runs.finding import BENCH_FILE

_FINISHED = ("score_threshold", "max_real_attempts", "max_seconds", "max_cost_usd", "max_tokens", "halted")
"""The reasons for which a run has stopped of itself."""
_MAX_BYTES = 16 * 1024**2


def has_finished(state: State) -> bool:
    """Agents that halted before any model had answered, as with a wrong key, have not had their chance."""
    run = state.run()
    is_unserved = run.stop_reason == "halted" and run.caps and not state.spending("run").calls
    return run.stop_reason in _FINISHED and not is_unserved and not run.regrade


class CellRecord(BaseModel):
    task: str
    configuration: str
    threshold: FiniteFloat | None
    definition: str
    """A digest, so that repeats cannot come to differ."""
    repeats: int = Field(ge=1, le=10_000)
    failed_starts: int = 0


class BenchRecord(BaseModel):
    format: Literal["coral-bench/1"] = "coral-bench/1"
    name: str
    cells: dict[Annotated[str, Field(pattern=r"^[^/\x00]+$")], CellRecord] = {}

    @classmethod
    def read(cls, folder: Path) -> BenchRecord:
        try:
            with (folder / BENCH_FILE).open("rb") as file:
                return cls.model_validate_json(file.read(_MAX_BYTES))
        except ValidationError as error:
            raise CoralError(f"{folder / BENCH_FILE} is damaged, or from a later coral.") from error

    def write(self, folder: Path) -> None:
        write_whole(folder / BENCH_FILE, self.model_dump_json(indent=2).encode() + b"\n")

    def runs(self, folder: Path, key: str) -> list[Path]:
        return [folder / f"{key}--{number}" for number in range(1, self.cells[key].repeats + 1)]
