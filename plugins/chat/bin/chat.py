"""Answer the user."""

import argparse
import json
import os
import sys
from pathlib import Path

import messages

parser = argparse.ArgumentParser(prog="chat", description=__doc__)
reply = parser.add_subparsers(required=True, dest="command").add_parser("reply", help="Send standard input.")
reply.add_argument("--conversation", default="main", help="The message's conversationId.")
reply.add_argument("--to", default=messages.USER, help="The message's sender.")
reply.add_argument("--caused-by", help="The id of the event that this answers.")
given = parser.parse_args()
if not given.to.startswith("external/"):
    parser.error("--to names a person, as external/...; agents are reached by `coral send`")
try:
    saved = messages.save(
        Path(os.environ["CORAL_PLUGIN_STATE"]),
        "out",
        given.conversation,
        sys.stdin.buffer.read().decode(errors="replace").rstrip(),
        to=given.to,
        causedBy=given.caused_by,
        agentId=os.environ["CORAL_AGENT_ID"],
    )
except ValueError as error:
    sys.exit(f"chat: {error} It is read from standard input.")
print(json.dumps({"queued": True, "id": saved.stem}))
