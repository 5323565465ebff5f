"""An agent's end of a plugin's command, which runs in that plugin's sandbox."""

from __future__ import annotations

import marshal
import os

from coral.errors import Refused
from coral.sandbox import files, paths
from coral.sandbox.channel import start_thread
from coral.sandbox.wire import BYTES, MESSAGE, STDERR, parse_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO

    from coral.sandbox.channel import Channel, Stream


def relay_command(
    channel: Channel,
    name: str,
    arguments: list[str],
    client: IO[bytes],
    reply: Callable[[int | tuple[bool, bytes]], None],
) -> None:
    """Returns once the client has gone."""
    words = [os.fsencode(word).decode(errors="replace") for word in arguments]
    with channel.open("plugin", command=name, arguments=words) as stream:
        start_thread(_follow, stream, name, reply)
        try:
            while True:
                data = marshal.load(client)
                if not stream.closed:
                    try:
                        stream.send_packet(BYTES, data)
                    except ConnectionError:
                        pass  # It has ended, and its output may still be on its way.
        except (EOFError, OSError):
            pass


def _follow(stream: Stream, name: str, reply: Callable[[int | tuple[bool, bytes]], None]) -> None:
    try:
        while True:
            tag, data = stream.receive_packet()
            if tag != MESSAGE:
                reply((tag == STDERR, data))
            elif "exit" in (message := parse_message(data)):
                return reply(message["exit"])
            else:
                files.receive_files(stream, paths.PLUGIN_STATE)
    except (Refused, OSError) as error:
        reply((True, f"{name}: {error}\n".encode(errors="replace")))
        reply(1)
