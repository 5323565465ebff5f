"""The agents' `screen` command."""

import argparse
import json
import os
import sys

from archive import Activity, Archive


def describe(archive: Archive, activity: Activity) -> dict[str, object]:
    return {
        "id": activity["id"],
        "app": activity["app"],
        "startedAt": activity["startedAt"],
        "endedAt": activity["endedAt"],
        "captures": [
            {
                **capture,
                "image": str(archive.picture(activity["id"], capture["id"], "image")),
                "preview": str(archive.picture(activity["id"], capture["id"], "preview")),
            }
            for capture in activity["captures"]
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="screen", description="Read what was on the operator's screen.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("activity", help="print one activity").add_argument("id")
    commands.add_parser("current", help="print the latest activity, or null")
    given, archive = parser.parse_args(), Archive(os.environ["CORAL_PLUGIN_STATE"])
    if given.command == "current":
        activity = next(archive.newest_first(), None)
    elif not (activity := archive.find(given.id)):
        sys.exit("screen: There is no such activity. It may have expired.")
    print(json.dumps(describe(archive, activity) if activity else None, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    main()
