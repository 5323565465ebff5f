"""Measures a pack before Git sees it, since a small pack can expand without bound."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO

from coral.errors import Refused
from coral.text import format_size

MAX_OBJECTS = 200_000

_CHUNK = 8192
_COMMIT, _TREE, _BLOB, _BY_OFFSET, _BY_NAME = 1, 2, 3, 6, 7
_MAX_SIZE = {_COMMIT: 1024**2, _TREE: 16 * 1024**2, _BLOB: float("inf")}


def too_large(limit: int) -> Refused:
    return Refused(
        f"The commit is over the limit of {format_size(limit)} or {MAX_OBJECTS:,} files. Delete or ignore "
        "the large files, and submit again. If you committed them yourself, undo that with `git reset` too."
    )


def count_objects(pack: IO[bytes], limit: int) -> int:
    """Refuses a pack that has deltas, is corrupt, or holds more than `limit` bytes uncompressed."""
    count = total = 0
    for kind, size in objects(pack):
        if size > _MAX_SIZE.get(kind, -1):
            raise Refused("The pack is not valid: it holds a delta, a tag or an oversized commit or tree.")
        count, total = count + 1, total + size
        if count > MAX_OBJECTS or total > limit:
            raise too_large(limit)
    return count


def objects(pack: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Each one's kind and size, before it is inflated. A delta counts as what it makes, if that is more."""
    pack.seek(0)
    try:
        magic, version, count = struct.unpack(">4sII", pack.read(12))
        if (magic, version) != (b"PACK", 2):
            raise ValueError("it has no pack header")
        for _ in range(count):
            kind, size = _read_header(pack)
            yield kind, max(size, _read_delta(pack, kind)) if kind in (_BY_OFFSET, _BY_NAME) else size
            _skip_content(pack, size)
    except (struct.error, zlib.error, IndexError, ValueError) as error:
        raise Refused(f"The pack is not valid: {error}.") from error


def _read_header(pack: IO[bytes]) -> tuple[int, int]:
    byte = pack.read(1)[0]
    return byte >> 4 & 7, byte & 15 | (_read_number(pack) << 4 if byte & 128 else 0)


def _read_number(source: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 63, 7):
        byte = source.read(1)[0]
        number |= (byte & 127) << shift
        if not byte & 128:
            return number
    raise ValueError("an object's size is too long")


def _read_delta(pack: IO[bytes], kind: int) -> int:
    """Its content starts with two sizes, the base's and the result's, and Git holds it to them."""
    if kind == _BY_NAME:
        pack.read(20)
    else:
        _read_number(pack)
    compressed = pack.read(_CHUNK)
    pack.seek(-len(compressed), 1)
    start = io.BytesIO(zlib.decompressobj().decompress(compressed, 20))
    _read_number(start)
    return _read_number(start)


def _skip_content(pack: IO[bytes], size: int) -> None:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        compressed = pack.read(_CHUNK)
        size -= len(inflater.decompress(compressed))
        if size < 0 or not compressed:
            raise ValueError("an object is not the size that it states")
    pack.seek(-len(inflater.unused_data), 1)
