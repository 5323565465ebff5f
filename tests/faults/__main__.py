"""Breaks live runs in each way that docs/faults.md lists, and checks them after every fault."""

import argparse
import collections
import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

from tests.faults.leftovers import adopt_orphans, await_no_process
from tests.faults.scenarios import SCENARIOS, Plan
from tests.lab import Lab


def main():
    parser = argparse.ArgumentParser("scripts/faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--kills", type=int, default=200, help="other faults come once for each 50 of these")
    parser.add_argument("--cache", type=Path, help="a folder for coral's cache; default: a temporary one")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {min(unknown)}; there are: {', '.join(SCENARIOS)}")
    adopt_orphans()
    folder = Path(tempfile.mkdtemp(prefix="coral-faults-"))
    print(f"Seed {options.seed}. A run that fails a check stays in {folder}.", flush=True)
    for name in options.scenarios or SCENARIOS:
        (folder / name / "temp").mkdir(parents=True)
        with contextlib.closing(Lab(folder / name, options.cache or folder / "cache")) as lab:
            lab.env["TMPDIR"] = str(lab.folder / "temp")
            plan = Plan(lab, random.Random(f"{options.seed} {name}"), options.kills, collections.Counter())
            SCENARIOS[name](plan)
        await_no_process(janitors_too=True)
        print(f"{name}: {json.dumps(plan.figures, sort_keys=True)}", flush=True)
    shutil.rmtree(folder)


main()
