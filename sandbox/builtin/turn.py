"""One turn of an agent: reads its work on standard input, and prints each event as a line of JSON."""

from __future__ import annotations

import glob
import json
import os
import signal
import sys
import threading

from coral.sandbox import paths
from coral.sandbox.builtin.adapters import Data
from coral.sandbox.builtin.conversation import Conversation
from coral.sandbox.builtin.halting import Halt, Halted
from coral.sandbox.builtin.loop import Loop, Unfinished
from coral.sandbox.builtin.options import Options
from coral.sandbox.builtin.transport import ModelError


def main() -> None:
    given, halt = json.load(sys.stdin.buffer), Halt()
    options = Options(**given["options"])
    options = options._replace(
        extra_instructions="\n\n".join([options.extra_instructions, *_standing_texts()])
    )
    folder = f"{paths.HOME}/{paths.BUILTIN_SESSIONS}"
    os.makedirs(folder, exist_ok=True)
    earlier = given["session"]
    session = earlier if earlier and not given["fork"] else os.urandom(16).hex()
    conversation = Conversation(f"{folder}/{session}.jsonl", earlier and f"{folder}/{earlier}.jsonl")

    def tell(event: Data) -> None:
        print(line := json.dumps(event), flush=True)
        if options.transcript:
            path = os.path.join(options.root, options.transcript)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "a") as transcript:
                transcript.write(line + "\n")

    # In a thread, since the signal may come while this one holds a lock that halting needs.
    signal.signal(
        signal.SIGTERM, lambda *_: threading.Thread(target=halt.set, args=["It was stopped."]).start()
    )
    tell({"role": "session", "content": session})
    if seconds := options.timeout:
        alarm = threading.Timer(seconds, halt.set, [f"It reached its timeout of {seconds} s."])
        alarm.daemon = True
        alarm.start()
    loop, failure = Loop(options, conversation, halt, tell), ""
    try:
        loop.call_tool(given["call"]) if "call" in given else loop.run(given["task"])
    except Unfinished as limit:
        tell({"role": "notice", "content": str(limit), "is_error": True})
    except (Halted, ModelError) as fault:
        failure = str(fault)
    tell({"role": "end", "content": failure, "is_error": bool(failure)})


def _standing_texts() -> list[str]:
    texts = []
    if os.path.isfile(brief := f"{paths.HOME}/{paths.BUILTIN_BRIEF}"):
        with open(brief, encoding="utf-8", errors="replace") as file:
            texts.append(file.read())
    if skills := sorted(glob.glob(f"{paths.HOME}/{paths.BUILTIN_SKILLS}/*/SKILL.md"))[:100]:
        texts.append("\n".join(["Read a skill when its name fits your work:", *skills]))
    return texts
