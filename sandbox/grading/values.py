"""Plain data between a grader and a submission: JSON values, tuples, bytes and NumPy arrays.

Decoding builds nothing but those types, so unlike a pickle it cannot run the sender's code.
"""

from __future__ import annotations

import json
import sys

from coral.sandbox.wire import BYTES, Malformed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from coral.sandbox.wire import Wire

MAX_BYTES = 256 * 1024 * 1024
_ARRAY_KINDS = "biufcSU"


class NotPlain(TypeError):
    pass


def encode(value: object) -> list[bytes]:
    """A JSON tree, and the binary content that the tree refers to by position."""
    numpy = sys.modules.get("numpy")
    blobs = bytearray()

    def span(data: bytes) -> list[int]:
        blobs.extend(data)
        return [len(blobs) - len(data), len(blobs)]

    def tree(value: Any) -> object:
        if numpy and isinstance(value, numpy.generic):
            value = value.item()
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, list):
            return [tree(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [tree(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[tree(key), tree(item)] for key, item in value.items()]}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": span(bytes(value))}
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in _ARRAY_KINDS:
            return {"array": [value.dtype.str, value.shape, span(numpy.asarray(value).tobytes())]}
        raise NotPlain(f"{type(value).__name__} is not plain data")

    parts = [json.dumps(tree(value)).encode(), bytes(blobs)]
    if sum(map(len, parts)) > MAX_BYTES:
        raise NotPlain(f"the data is over the limit of {MAX_BYTES >> 20} MiB")
    return parts


def decode(text: bytes, blobs: bytes) -> Any:
    used = 0

    def build(node: dict[str, Any]) -> object:
        nonlocal used
        ((kind, content),) = node.items()
        if not isinstance(content, list):  # An array of no bytes can have any number of rows.
            raise TypeError("a list was expected")
        if kind == "tuple":
            return tuple(content)
        if kind == "dict":
            return dict(content)
        start, end = content if kind == "bytes" else content[2]
        if start != used or not start <= end <= len(blobs):
            raise ValueError("binary content is out of order")
        used = end
        if kind == "bytes":
            return blobs[start:end]
        import numpy

        dtype = numpy.dtype(str(content[0]))
        if kind != "array" or dtype.kind not in _ARRAY_KINDS:
            raise ValueError("unknown kind")
        return numpy.frombuffer(memoryview(blobs)[start:end], dtype).reshape(content[1]).copy()

    try:
        return json.loads(text, object_hook=build)
    except (ValueError, TypeError, LookupError, SyntaxError, OverflowError, RecursionError) as error:
        raise Malformed("the data is not in the format of plain values") from error


def send_parts(wire: Wire, parts: list[bytes]) -> None:
    for part in parts:
        wire.send_packet(BYTES, part)


def receive_value(wire: Wire) -> Any:
    _, text = wire.receive_packet(MAX_BYTES)
    _, blobs = wire.receive_packet(MAX_BYTES - len(text))
    return decode(text, blobs)
