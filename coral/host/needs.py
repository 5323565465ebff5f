"""What a task written for CORAL takes for granted, told from its files: a Python version, and packages."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from coral.context import RunContext
from coral.sandbox import files

SCIENCE = ("numpy", "pandas", "scikit-learn", "scipy")
_IMPORTS_SCIENCE = r"(import|from) +([a-z_]+, *)*(numpy|pandas|sklearn|scipy)"
_RUNS_PYTHON = r"get_python_command|run_program|run_script|sys\.executable|\buv\W+run\b"
_TAKE_A_VALUE = (
    "-r",
    "--requirement",
    "-e",
    "-c",
    "-p",
    "--python",
    "--only-binary",
    "--no-binary",
    "--group",
)
_BASE_PYTHON = "3.13"
_PYTHONS = (_BASE_PYTHON, "3.12", "3.11", "3.10", "3.14")
_MAX_SOURCE = 8 * 1024**2


class Needs:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._definition = context.definition

    @cached_property
    def python(self) -> str | None:
        """A version that the base image does not have."""
        if self._definition.base_image or self._definition.sandbox.python:
            wanted = self._definition.sandbox.python
            return wanted if wanted and (self._definition.base_image or wanted != _BASE_PYTHON) else None
        pinned = re.match(r"\D*(3\.1\d)", self._read_seed(".python-version"))
        required = str(self._project.get("requires-python", ""))
        wanted = pinned[1] if pinned else _python_that_fits(required) if required else _BASE_PYTHON
        return None if wanted == _BASE_PYTHON else wanted

    def python_like(self, locked: str) -> str | None:
        """For a run that was made on another operator's base image."""
        minor = locked.rpartition(".")[0]
        return minor if minor in _PYTHONS[1:] and not self._definition.base_image else None

    @cached_property
    def science(self) -> tuple[str, ...]:
        """CORAL came with these. A task that lists its own packages is not one that relies on that."""
        if self._definition.sandbox.packages.pip:
            return ()
        in_grader = re.search(_IMPORTS_SCIENCE, self._grader_text)
        return (
            SCIENCE
            if in_grader or self._context.store.mentions(self._context.seed, _IMPORTS_SCIENCE, "*.py")
            else ()
        )

    @cached_property
    def setup(self) -> list[str]:
        """CORAL ran a submission with `uv run`, which installs the seed's project."""
        own = self._definition.workspace.setup
        implied = self._project and self._runs_python and not any("uv sync" in line for line in own)
        return ["uv sync", *own] if implied else own

    @cached_property
    def from_grader(self) -> list[str]:
        """CORAL ran a submission with the grader's own packages, unless through the seed's project."""
        if not self._runs_python or (self._project and "sys.executable" not in self._grader_text):
            return []
        source = self._context.folder.grader_source
        listed = [
            requirement
            for path in (*source.glob("pyproject.toml"), *source.glob("*/pyproject.toml"))
            if not path.is_symlink() and not path.parent.is_symlink()
            for requirement in _project_of(path.read_text(errors="replace")).get("dependencies", ())
        ]
        for line in self._definition.grader.setup:
            for arguments in re.findall(r"pip install ([^;&|]+)", line):
                with contextlib.suppress(ValueError):
                    listed += _requirements_in(shlex.split(arguments), source)
        return sorted(set(_from_index(listed)))

    @cached_property
    def _project(self) -> dict[str, Any]:
        return _project_of(self._read_seed("pyproject.toml"))

    @cached_property
    def _runs_python(self) -> bool:
        return bool(re.search(_RUNS_PYTHON, self._grader_text))

    @cached_property
    def _grader_text(self) -> str:
        texts, room = [], _MAX_SOURCE
        for root in (self._context.folder.private, self._context.folder.grader_source):
            for path, status in files.walk(str(root)):
                if (
                    path.endswith(".py")
                    and status.st_size < room
                    and not Path(path).is_symlink()
                    and Path(path).is_file()
                ):
                    texts.append(Path(path).read_text(errors="replace"))
                    room -= status.st_size
        return "\n".join(texts)

    def _read_seed(self, path: str) -> str:
        return (self._context.store.read(self._context.seed, path) or b"").decode("utf-8-sig", "replace")


def _project_of(text: str) -> dict[str, Any]:
    """A file that cannot be read is left for the installer to explain."""
    with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
        if isinstance(project := tomllib.loads(text).get("project"), dict):
            return project
    return {}


def _requirements_in(words: list[str], folder: Path) -> Iterator[str]:
    for before, word in itertools.pairwise(["", *words]):
        path = (folder / word).resolve()
        if before in ("-r", "--requirement") and path.is_relative_to(folder.resolve()) and path.is_file():
            yield from (
                line.partition("#")[0] for line in path.read_text("utf-8-sig", "replace").splitlines()
            )
        elif before not in _TAKE_A_VALUE and not os.path.exists(path):
            yield word


def _python_that_fits(required: str) -> str:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        allowed = SpecifierSet(required)
    except InvalidSpecifier:
        return _BASE_PYTHON
    return next(
        (each for each in _PYTHONS if f"{each}.5" in allowed or f"{each}.99" in allowed), _BASE_PYTHON
    )


def _from_index(texts: list[Any]) -> Iterator[str]:
    for text in texts:
        from packaging.requirements import InvalidRequirement, Requirement

        with contextlib.suppress(InvalidRequirement):
            if not (requirement := Requirement(str(text))).url and requirement.name.lower() != "coral":
                yield str(requirement)
