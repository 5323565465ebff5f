"""Someone else's Git repository, read as plain files, so that its configuration never runs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from coral.errors import CoralError


@dataclass(frozen=True)
class Repository:
    """Where a Git repository keeps its data, found by reading its files."""

    head: Path
    common: Path

    @classmethod
    def at(cls, folder: Path) -> Repository | None:
        git_dir = folder / ".git"
        if git_dir.is_file():
            git_dir = folder / _first_line(git_dir).removeprefix("gitdir: ")
        if not (git_dir / "HEAD").is_file():
            return None
        return cls(git_dir / "HEAD", git_dir / _first_line(git_dir / "commondir"))

    def places(self) -> set[Path]:
        """Everywhere that reading it would lead, since links and pointers can leave its folder."""
        objects = self.common / "objects"
        inner = [self.common / "packed-refs", self.common / "refs", *self.common.glob("refs/heads/**/*")]
        inner += [objects, *objects.glob("*"), *objects.glob("pack/*"), *objects.glob("info/*")]
        places = {self.head.resolve(), self.common.resolve()} | {p.resolve() for p in inner if p.is_symlink()}
        alternates = objects / "info/alternates"
        for line in alternates.read_text(errors="replace").splitlines() if alternates.is_file() else ():
            places.add((objects / line.strip('"')).resolve())
        return places

    def commit(self) -> str | None:
        """What HEAD names, or None before the first commit."""
        value = _first_line(self.head)
        if name := re.fullmatch(r"ref: (refs/heads/(?!.*\.\.).+)", value):
            value, packed = _first_line(self.common / name[1]), self.common / "packed-refs"
            if not value and packed.is_file():
                lines = packed.read_text(errors="replace").splitlines()
                value = next((line.split()[0] for line in lines if line.endswith(" " + name[1])), "")
        if (self.common / "reftable").is_dir() or not re.fullmatch("([0-9a-f]{40})?", value):
            raise CoralError(
                f"coral cannot read HEAD in {self.common}: it takes SHA-1 repositories with their refs in "
                "files. Point workspace.repo_path at a copy of the files without .git."
            )
        return value or None


def _first_line(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return os.fsdecode(file.readline(4096)).strip()
