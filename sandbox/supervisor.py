"""The first process of an agent's, plugin's or submission's container. It lives as long as its channel."""

from __future__ import annotations

import os
import signal
import sys

from coral.sandbox import paths
from coral.sandbox.channel import Channel, start_thread
from coral.sandbox.limits import LimitWatch, allow_open_files, usage
from coral.sandbox.processes import Processes
from coral.sandbox.wire import take_stdio

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.channel import Stream
    from coral.sandbox.wire import Message


def pump_then_exit(channel: Channel) -> None:
    """The kernel ends every process of a container when its first one exits."""
    try:
        channel.pump()
    finally:
        os._exit(1)


def main() -> None:
    role = sys.argv[1]
    allow_open_files()
    # A first process ignores signals from inside, unless it has a handler as Python's for SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = Channel(take_stdio(), {}, host=False)
    limits = LimitWatch(channel, [paths.TEMP, paths.WORKSPACE] if role == "submission" else [paths.TEMP])
    processes = Processes(limits.check)
    if role == "agent":
        from coral.sandbox.agent.service import agent_handlers

        handlers = agent_handlers(channel, processes)
    elif role == "plugin":
        from coral.sandbox.tunnel import connect

        def prepare(stream: Stream, request: Message) -> None:
            connect(channel, request)
            stream.send()

        handlers = {"prepare": prepare}
    else:
        from coral.sandbox.grading.mirror import submission_handlers
        from coral.sandbox.packages import use_packages

        def add_packages(stream: Stream, request: Message) -> None:
            processes.dismiss_standby()  # It started without them.
            use_packages(request["key"])
            stream.send()

        def tell_usage(stream: Stream, request: Message) -> None:
            stream.send(**usage())

        handlers = {**submission_handlers(limits), "packages": add_packages, "usage": tell_usage}
    channel.handlers = {
        "spawn": processes.handle_spawn,
        "standby": processes.handle_standby,
        "signal": processes.handle_signal,
        **handlers,
    }
    start_thread(processes.reap_forever)
    start_thread(limits.watch, processes.any_working)
    pump_then_exit(channel)
