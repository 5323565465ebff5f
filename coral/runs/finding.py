"""Which run a command means."""

from __future__ import annotations

import re
import time
from pathlib import Path

from coral.errors import CoralError
from coral.runs.folder import LEDGER

NAME_FORMAT = "%Y-%m-%d_%H%M%S"
BENCH_FILE = "bench.json"


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.lower())[:60].strip("-") or "task"


def _is_run(path: Path) -> bool:
    return (path / LEDGER).is_file()


def is_bench(path: Path) -> bool:
    return (path / BENCH_FILE).is_file()


def nearest_results() -> Path | None:
    here = Path.cwd()
    return next((base / "results" for base in (here, *here.parents) if (base / "results").is_dir()), None)


def benches_nearby() -> list[Path]:
    """Newest first."""
    found = results.glob(f"*/{BENCH_FILE}") if (results := nearest_results()) else ()
    return [file.parent for file in sorted(found, key=lambda file: file.lstat().st_mtime, reverse=True)]


def all_runs(task: str | None = None) -> list[Path]:
    """The runs under the nearest `results/` at or above the current folder, newest first."""
    results = nearest_results()
    return runs_in(results, f"{slug(task) if task else '*'}/*/") if results else []


def runs_in(folder: Path, pattern: str = "*/") -> list[Path]:
    found = folder.glob(pattern)
    return sorted((path for path in found if _is_run(path) and not path.is_symlink()), key=_age, reverse=True)


def _age(run: Path) -> tuple[str, int, str]:
    """Runs made in the same second are numbered: 2027-01-02_120000, then 2027-01-02_120000-2."""
    # A name can claim any date, but no run is newer than its arrival on this disk.
    arrived = time.strftime(NAME_FORMAT, time.localtime(run.lstat().st_ctime))
    return min(run.name[:17], arrived), len(run.name), run.name


def find_run(run: str | Path | None = None, task: str | None = None) -> Path:
    """`run` is a folder, or a name under `results/`. With neither, the run we are in, else the newest."""
    if run is not None:
        named = [Path(run), Path(run, "latest")]
        if found := next(filter(_is_run, named), None) or next(
            (p for p in all_runs(task) if p.name == str(run)), None
        ):
            return found.resolve()
        raise CoralError(f"There is no run at {run}. `coral runs` lists the runs near here.")
    here = Path.cwd()
    around = [] if task else [path for path in (here, *here.parents) if _is_run(path)]
    # The outermost, since an agent can plant what looks like a run inside its own folder.
    if runs := around[-1:] or all_runs(task):
        return runs[0].resolve()
    which = f" of the task {task}" if task else ""
    raise CoralError(
        f"There is no run{which} under a results/ folder here or above. Name one with --run DIR."
    )
