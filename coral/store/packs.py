"""Measures a pack from a sandbox before Git sees it, since a small pack can expand without bound."""

from __future__ import annotations

import struct
import zlib
from typing import IO

from coral.errors import Refused
from coral.text import format_size

MAX_OBJECTS = 200_000

_CHUNK = 8192
_COMMIT, _TREE, _BLOB = 1, 2, 3
_MAX_SIZE = {_COMMIT: 1024**2, _TREE: 16 * 1024**2, _BLOB: float("inf")}


def too_large(limit: int) -> Refused:
    return Refused(
        f"The commit is over the limit of {format_size(limit)} or {MAX_OBJECTS:,} files. Delete or ignore "
        "the large files, and submit again. If you committed them yourself, undo that with `git reset` too."
    )


def count_objects(pack: IO[bytes], limit: int) -> int:
    """Refuses a pack that has deltas, is corrupt, or holds more than `limit` bytes uncompressed."""
    pack.seek(0)
    try:
        magic, version, count = struct.unpack(">4sII", pack.read(12))
        if (magic, version) != (b"PACK", 2):
            raise ValueError("it has no pack header")
        if count > MAX_OBJECTS:
            raise too_large(limit)
        total = 0
        for _ in range(count):
            kind, size = _read_header(pack)
            if size > _MAX_SIZE.get(kind, -1):
                raise ValueError("it holds a delta, a tag or an oversized commit or tree")
            total += size
            if total > limit:
                raise too_large(limit)
            _skip_content(pack, size)
    except (struct.error, zlib.error, IndexError, ValueError) as error:
        raise Refused(f"The pack is not valid: {error}.") from error
    return int(count)


def _read_header(pack: IO[bytes]) -> tuple[int, int]:
    byte = pack.read(1)[0]
    kind, size = byte >> 4 & 7, byte & 15
    for shift in range(4, 64, 7):
        if not byte & 128:
            return kind, size
        byte = pack.read(1)[0]
        size |= (byte & 127) << shift
    raise ValueError("an object's size is too long")


def _skip_content(pack: IO[bytes], size: int) -> None:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        compressed = pack.read(_CHUNK)
        size -= len(inflater.decompress(compressed))
        if size < 0 or not compressed:
            raise ValueError("an object is not the size that it states")
    pack.seek(-len(inflater.unused_data), 1)
