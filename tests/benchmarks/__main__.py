"""Runs the named groups, or all but the soak. See docs/performance.md."""

import contextlib
import sys
import tempfile
from pathlib import Path

from coral.text import table
from tests.benchmarks import scale, speed
from tests.lab import Lab

groups = {
    name.removeprefix("bench_"): function
    for module in (speed, scale)
    for name, function in vars(module).items()
    if name.startswith("bench_")
}
if unknown := set(sys.argv[1:]) - groups.keys():
    sys.exit(f"There is no group {min(unknown)}. There are: {', '.join(groups)}.")
for name in sys.argv[1:] or [name for name in groups if name != "soak"]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Lab(Path(scratch), Path(tempfile.gettempdir(), "coral-bench-cache"))) as lab,
    ):
        groups[name](lab)
print(table(("MEASURE", "MEDIAN", "FLOOR", "RATIO", "TARGET", ""), speed.rows))
