"""Have yourself woken at intervals."""

import argparse
import json
import os
import re
import sys
from datetime import UTC, datetime
from pathlib import Path

from schedules import opened, period

MAX_SCHEDULES = 100
MAX_NOTE = 4000

parser = argparse.ArgumentParser(prog="scheduler", description=__doc__)
commands = parser.add_subparsers(required=True, dest="command")
setting = commands.add_parser("set", help="Add a schedule, or replace the one of that name.")
setting.add_argument("--name", required=True)
setting.add_argument("--every", required=True, help="Such as 30s, 15m, 2h or 1d.")
setting.add_argument("--note", required=True, help="What you are told each time.")
commands.add_parser("remove", help="Remove one.").add_argument("--name", required=True)
commands.add_parser("list", help="List yours.")
given, agent = parser.parse_args(), os.environ["CORAL_AGENT_ID"]
if os.environ["CORAL_PLUGIN_MODE"] != "live":
    sys.exit("scheduler: it works only in live mode, and this is a trial.")

with opened(Path(os.environ["CORAL_PLUGIN_STATE"])) as schedules:
    own = [each for each in schedules.values() if each["agentId"] == agent]
    answer: object = own
    if given.command == "remove":
        answer = {"removed": bool(schedules.pop(f"{agent}/{given.name}", None)), "name": given.name}
    elif given.command == "set":
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", given.name):
            parser.error("--name takes up to 100 letters, digits, - and _, and starts with a letter or digit")
        if len(note := os.fsencode(given.note).decode(errors="replace")) > MAX_NOTE:
            parser.error(f"--note may have {MAX_NOTE:,} characters")
        if len(own) >= MAX_SCHEDULES and f"{agent}/{given.name}" not in schedules:
            parser.error(f"you have {MAX_SCHEDULES} schedules already")
        try:
            due = datetime.now(UTC) + period(given.every)
        except ValueError:
            parser.error("--every takes a whole number from 1 to 999999 and then s, m, h or d, such as 15m")
        answer = schedules[f"{agent}/{given.name}"] = {
            "agentId": agent,
            "name": given.name,
            "every": given.every,
            "note": note,
            "nextAt": due.isoformat(),
        }
print(json.dumps(answer))
