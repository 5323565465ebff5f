"""The first process of a container that builds an image: runs one script, with the host's proxy."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from coral.sandbox.channel import Channel, start_thread
from coral.sandbox.supervisor import pump_then_exit
from coral.sandbox.tunnel import start_proxy
from coral.sandbox.wire import take_stdio


def main() -> None:
    script, variables, *arguments = sys.argv[1:]
    channel = Channel(take_stdio(), {}, host=False)
    start_thread(pump_then_exit, channel)
    # Set here and not on the container, whose environment would be saved in the image.
    environment = {**os.environ, **start_proxy(channel), **json.loads(variables)}
    code = subprocess.call(["sh", "-ec", script, "step", *arguments], env=environment)
    os._exit(code if code >= 0 else 128 - code)
