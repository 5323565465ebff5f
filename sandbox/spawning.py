"""The caller's end of a `spawn` request."""

from __future__ import annotations

import os

from coral.sandbox.wire import BYTES, CHUNK, MESSAGE, STDERR, STDOUT, Malformed, parse_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from coral.sandbox.channel import Channel
    from coral.sandbox.wire import Message


class RemoteProcess:
    """A process in a sandbox. Closing its stream kills it. Raises OSError if it cannot start."""

    def __init__(self, channel: Channel, argv: list[str], cwd: str, **options: object) -> None:
        self._channel = channel
        self.stream = channel.open("spawn", argv=argv, cwd=cwd, **options)
        reply = self.stream.receive()
        if "errno" in reply:
            self.stream.close()
            number = _small_integer(reply, "errno")
            raise OSError(number, os.strerror(number), cwd if reply.get("filename") == cwd else argv[0])
        self._pid = reply.get("pid")

    def feed(self, chunks: Iterable[bytes]) -> None:
        """Sends its input, and then closes that."""
        try:
            for chunk in chunks:
                for offset in range(0, len(chunk), CHUNK):
                    self.stream.send_packet(BYTES, chunk[offset : offset + CHUNK])
            self.stream.send_packet(BYTES, b"")
        except ConnectionError:
            pass  # It ended without reading everything.

    def wait(self, on_output: Callable[[int, bytes], object]) -> int:
        """Passes on its output, and returns its exit code, or minus the signal that ended it."""
        with self.stream:
            while True:
                tag, data = self.stream.receive_packet()
                if tag == MESSAGE:
                    return _small_integer(parse_message(data), "exit")
                if tag not in (STDOUT, STDERR):
                    raise Malformed("a process sent neither output nor an exit code")
                on_output(tag, data)

    def signal(self, number: int) -> None:
        self._channel.open("signal", pid=self._pid, signal=number).close()


def _small_integer(message: Message, key: str) -> int:
    value = message.get(key)
    if not isinstance(value, int) or not -64 <= value <= 255:
        raise Malformed(f"a process has no valid {key}")
    return value
