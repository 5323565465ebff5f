from __future__ import annotations

import itertools
import json
import os
import stat

from coral.errors import Refused
from coral.sandbox.builtin.tools.base import Workplace, tool
from coral.sandbox.builtin.tools.running import run

_RIPGREP = ("rg", "--no-config", "--hidden", "--glob=!.git", "--sort=path")


@tool(only_reads=True)
def read_file(place: Workplace, *, path: str, offset: int = 0, limit: int = 0) -> str:
    """Reads a text file. `offset` is the number of lines to skip, and `limit` the most to read."""
    room, lines = place.options.max_output_bytes, list[str]()
    if not os.path.isfile(found := place.readable(path)):
        raise Refused(f"There is no file {path}.")
    with open(found, encoding="utf-8", errors="replace", newline="") as file:
        for line in itertools.islice(file, offset, offset + limit if limit else None):
            if (room := room - len(line.encode())) < 0 and lines:
                return "".join(lines) + f"[There is more. Go on with offset {offset + len(lines)}.]"
            lines.append(line)
    return "".join(lines)


@tool()
def write_file(place: Workplace, *, path: str, content: str) -> str:
    """Creates or replaces a file, and its folders."""
    found, data = place.writable(path), content.encode()
    if os.path.exists(found) and not os.path.isfile(found):
        raise Refused(f"{path} is not a plain file.")
    os.makedirs(os.path.dirname(found), exist_ok=True)
    with open(found, "wb") as file:
        return f"Wrote {file.write(data)} bytes."


@tool()
def make_directory(place: Workplace, *, path: str) -> str:
    """Creates a folder, and its parents."""
    os.makedirs(place.writable(path), exist_ok=True)
    return "Done."


@tool(only_reads=True)
def file_info(place: Workplace, *, path: str) -> str:
    """Gives the kind, size, mode and time of a file or folder."""
    status = os.stat(place.readable(path))
    kind = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}.get(stat.S_IFMT(status.st_mode), "other")
    mode = stat.filemode(status.st_mode)
    return json.dumps({"type": kind, "size": status.st_size, "mode": mode, "modified": int(status.st_mtime)})


@tool(only_reads=True)
def list_files(place: Workplace, *, path: str = ".", glob: str = "") -> str:
    """Lists the files below a folder that Git does not ignore. `glob` is such as *.py."""
    return _ripgrep(place, path, glob, "--files")


@tool(only_reads=True)
def search(place: Workplace, *, pattern: str, path: str = ".", glob: str = "") -> str:
    """Finds the lines that match a regular expression, with ripgrep."""
    shape = ("--line-number", "--with-filename", "--max-columns=300", "--max-columns-preview")
    return _ripgrep(place, path, glob, *shape, f"--regexp={pattern}")


def _ripgrep(place: Workplace, path: str, glob: str, *options: str) -> str:
    found = place.readable(path)
    shown = (
        found if (near := os.path.relpath(found, os.path.realpath(place.folder))).startswith("..") else near
    )
    argv = [_RIPGREP[0], *[f"--glob={glob}"] * bool(glob), *_RIPGREP[1:], *options, "--", shown]
    return run(place, argv, fine=(0, 1)) or "Nothing was found."
