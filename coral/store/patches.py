"""Shortens a patch. Its largest files are cut first, so that none can push a small change out of sight."""

from __future__ import annotations

from typing import IO

MAX_BYTES = 2 * 1024**2
MAX_FILE_BYTES = 256 * 1024
CUT = "[The diff of this file is cut here.]"
BINARY = "[Warning: this file is mostly not text. Its change is shown only if you ask for its path.]"
_CONTROL_CODES = bytes(set(range(32)) - set(b"\t\n\r"))
_MAX_FILES = 4000
_MAX_HELD = 16 * MAX_BYTES
_LEAST = MAX_BYTES // _MAX_FILES


def abridge(patch: IO[bytes], file_bytes: int, *, keep_binaries: bool = False) -> str:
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
    for part in () if keep_binaries else filter(_is_binary, parts):
        part[:] = part.partition(b"\n@@ ")[0] + f"\n{BINARY}".encode()
    room = MAX_BYTES
    for done, (length, part) in enumerate(sorted(zip(lengths, parts, strict=True), key=lambda p: len(p[1]))):
        del part[max(room // (len(parts) - done), _LEAST) :]
        room -= len(part)
        part += f"\n{CUT}\n".encode() * (len(part) < length)
    more = f"[Only the first {_MAX_FILES:,} files are shown.]\n" if piece else ""
    return b"".join(parts).decode(errors="backslashreplace") + more


def _is_binary(part: bytearray) -> bool:
    if b"\0" not in part or len(part) <= _LEAST:
        return False
    legible = part.decode(errors="ignore").encode().translate(None, _CONTROL_CODES)
    return len(legible) < 0.75 * len(part)
