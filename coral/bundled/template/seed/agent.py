"""A stand-in for a real agent. Each turn it takes the team's best attempt, and nudges one number."""

import json
import random
import runpy
import subprocess
from pathlib import Path

for best in json.loads(subprocess.check_output(["coral", "log", "--json", "-n", "1"])):
    if best["score"] is not None:
        subprocess.run(["coral", "checkout", best["commit_hash"]], check=True)

old = runpy.run_path("solution.py")["COEFFICIENTS"]
new = list(old)
index = random.randrange(len(new))
new[index] = round(new[index] + random.gauss(0, 0.5), 3)

solution = Path("solution.py")
solution.write_text(solution.read_text().replace(repr(old), repr(new)))
subprocess.run(["coral", "eval", "-m", f"Try {new[index]} for coefficient {index}"])
