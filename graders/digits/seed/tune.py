"""One turn of an agent that is random search: it takes the team's best attempt, and changes one setting."""

import json
import random
import re
import subprocess
from pathlib import Path

for best in json.loads(subprocess.check_output(["coral", "log", "--json", "-n", "1"])):
    subprocess.run(["coral", "checkout", best["commit_hash"]], check=True)

name, value = random.choice([("COMPONENTS", random.randint(5, 64)), ("NEIGHBOURS", random.randint(1, 15))])
solution = Path("solution.py")
solution.write_text(re.sub(rf"(?m)^{name} = \d+", f"{name} = {value}", solution.read_text()))
subprocess.run(["coral", "eval", "-m", f"Set {name} to {value}"])
