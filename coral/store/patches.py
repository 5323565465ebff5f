"""Shortens a patch. Its largest files are cut first, so that none can push a small change out of sight."""

from __future__ import annotations

from typing import IO

MAX_BYTES = 2 * 1024**2
MAX_FILE_BYTES = 256 * 1024
CUT = "[The diff of this file is cut here.]"
_MAX_FILES = 4000
_MAX_HELD = 16 * MAX_BYTES
_LEAST = MAX_BYTES // _MAX_FILES


def abridge(patch: IO[bytes], file_bytes: int) -> str:
    parts, lengths, held, starts_line = [bytearray()], [0], 0, True
    while piece := patch.readline(65536):
        if starts_line and piece.startswith(b"diff --git "):
            if len(parts) > _MAX_FILES:
                break
            parts.append(bytearray())
            lengths.append(0)
        kept = piece[: max((file_bytes if held < _MAX_HELD else _LEAST) - lengths[-1], 0)]
        parts[-1] += kept
        lengths[-1] += len(piece)
        held, starts_line = held + len(kept), piece.endswith(b"\n")
    room = MAX_BYTES
    for done, (length, part) in enumerate(sorted(zip(lengths, parts, strict=True))):
        del part[max(room // (len(parts) - done), _LEAST) :]
        room -= len(part)
        part += f"\n{CUT}\n".encode() * (len(part) < length)
    more = f"[Only the first {_MAX_FILES:,} files are shown.]\n" if piece else ""
    return b"".join(parts).decode(errors="replace") + more
