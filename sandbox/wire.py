"""Tagged packets and JSON messages over any byte pipe."""

from __future__ import annotations

import json
import os
import struct

from coral.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    Message = dict[str, Any]

MESSAGE, REFUSAL, BYTES, STDOUT, STDERR = range(5)
CHUNK = 64 * 1024
MAX_MESSAGE = 1024 * 1024
MAX_MAIL = 100_000
"""Characters in a message to an agent."""
MAX_PLUGIN_BODY = 16 * 1024 * 1024

_HEADER = struct.Struct(">BI")


class Disconnected(ConnectionError):
    """The other side went away."""


class Malformed(ConnectionError):
    """The other side broke the format."""


class Wire:
    """`read(n)` gives up to n bytes, and none at the end; `write` takes all that it is given."""

    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self.read = read
        self.write = write

    def read_exactly(self, size: int) -> bytes:
        parts = []
        while size:
            part = self.read(min(size, MAX_MESSAGE))
            if not part:
                raise Disconnected("the connection ended")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def send_packet(self, tag: int, data: bytes) -> None:
        self.write(_HEADER.pack(tag, len(data)) + data)

    def receive_packet(self, limit: int = MAX_MESSAGE) -> tuple[int, bytes]:
        tag, size = _HEADER.unpack(self.read_exactly(_HEADER.size))
        if size > limit:
            raise Malformed(f"a packet of {size} bytes is over the limit of {limit}")
        data = self.read_exactly(size)
        if tag == REFUSAL:
            raise Refused(data.decode(errors="replace"))
        return tag, data

    def send(self, /, **message: object) -> None:
        self.send_packet(MESSAGE, json.dumps(message).encode())

    def receive(self, limit: int = MAX_MESSAGE) -> Message:
        tag, data = self.receive_packet(limit)
        if tag != MESSAGE:
            raise Malformed("a message was expected")
        return parse_message(data)

    def refuse(self, reason: str) -> None:
        self.send_packet(REFUSAL, reason.encode(errors="replace"))


class Lines:
    """Splits a stream of bytes as it comes."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def add(self, data: bytes) -> list[bytes]:
        *whole, rest = data.split(b"\n")
        if whole:
            whole[0] = bytes(self.unfinished) + whole[0]
            self.unfinished.clear()
        self.unfinished += rest
        return whole


def parse_message(data: bytes) -> Message:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Malformed("a message is not JSON") from error
    if not isinstance(message, dict):
        raise Malformed("a message is not a JSON object")
    return message


def serve(wire: Wire, handlers: Mapping[str, Callable[[Any, Message], None]]) -> None:
    """Answers one request with the handler that its `op` names."""
    try:
        try:
            request = wire.receive()
            handler = handlers.get(str(request.pop("op", None)))
            if handler is None:
                raise Refused("No such request can be made from here.")
            handler(wire, request)
        except (Refused, Malformed) as refusal:
            wire.refuse(str(refusal))
    except ConnectionError:
        pass  # Nobody is left to answer.


def shorten(text: str, limit: int) -> str:
    """Keeps both ends, since a cause is usually at one of them."""
    cut = len(text) - limit
    return f"{text[: limit // 2]}\n[{cut} characters left out]\n{text[-limit // 2 :]}" if cut > 0 else text


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def take_stdio() -> Wire:
    """Claims standard input and output for packets. Whatever is printed later goes to standard error."""
    incoming, outgoing = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return Wire(lambda size: os.read(incoming, size), lambda data: write_all(outgoing, data))
