"""The steps that make an image. Each is a recipe, its arguments and its files, and is keyed by them."""

from __future__ import annotations

import functools
import hashlib
import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import coral
from coral.bundled import IMAGES
from coral.engine.spec import FIXED_UID, Image, Kind, sandbox_user
from coral.harnesses.base import Install
from coral.sandbox import files, paths

LOCALHOST_PACKAGE = "libnss-myhostname"

_CONDA_CLIENT = "py-rattler==0.30.2"
_NODE = ("nodejs >=22.19,<23", "ripgrep")
_PACKAGE = Path(coral.__file__).parent


@dataclass(frozen=True)
class Folder:
    """Files that a step finds at `target`. They are only fetched if the step has to run."""

    target: str
    digest: str
    fetch: Callable[[Path], Path]
    """Given an empty folder that it may use, returns the folder that holds the files."""


@dataclass(frozen=True)
class Step:
    recipe: str
    title: str
    kind: Kind
    arguments: Sequence[str] = ()
    sources: Literal["python", "apt", "conda", "npm", "url"] | None = None
    """The package sources that it may reach. With none, it has no network at all."""
    hosts: Sequence[str] = ()
    """Entries of `sandbox.allow_hosts` that it may reach too."""
    folder: Folder | None = None
    version: str = ""
    donor: Image | None = None
    """An image whose /opt/harness is copied in."""

    @property
    def script(self) -> str:
        return (IMAGES / f"{self.recipe}.sh").read_text()

    def key(self, parent: str) -> str:
        inputs = [
            parent,
            self.script,
            self.arguments,
            self.hosts,
            self.folder and self.folder.digest,
            self.version,
            *([self.donor.id] if self.donor else ()),
        ]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]


@functools.cache
def library() -> dict[str, bytes]:
    """The part of coral that runs in containers, by its path there."""
    sources = [_PACKAGE / name for name in ("__init__.py", "errors.py", "types.py")]
    sources += [
        *(_PACKAGE / "grader").glob("*.py"),
        *(_PACKAGE / "graders").glob("*.py"),
        *(_PACKAGE / "sandbox").rglob("*.py"),
        *(_PACKAGE / "sandbox").rglob("*.mts"),
    ]
    return {
        f"{paths.LIBRARY}/coral/{path.relative_to(_PACKAGE)}": path.read_bytes() for path in sorted(sources)
    }


@functools.cache
def library_digest() -> str:
    return hashlib.sha256(repr(library()).encode()).hexdigest()[:24]


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name, status in sorted(files.walk(str(folder))):
        path = Path(name)
        digest.update(repr((name.removeprefix(str(folder)), status.st_mode & 0o170100)).encode())
        if path.is_symlink():
            digest.update(bytes(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def bootstrap() -> Step:
    return Step("bootstrap", "Installing Debian", Kind.SYSTEM)


def system() -> Step:
    return Step("system", "Preparing the base image", Kind.SYSTEM, [str(FIXED_UID)])


def environment(python: str = paths.SYSTEM_PYTHON) -> Step:
    return Step(
        "environment", "Making the Python environment", Kind.SETUP, [coral.__version__, python], "python"
    )


def other_python(version: str) -> list[Step]:
    folder = "/opt/tools/python"
    return [*_conda(f"Python {version}", folder, f"python {version}.*"), environment(f"{folder}/bin/python")]


def node() -> list[Step]:
    """For a composer in TypeScript."""
    return _conda("Node.js", paths.NODE, _NODE[0])


def _conda(title: str, folder: str, *specs: str) -> list[Step]:
    client = packages([], [_CONDA_CLIENT], [])
    return [*client, Step("conda", f"Installing {title}", Kind.SETUP, [folder, *specs], "conda")]


def commands(name: str, lines: Sequence[str], hosts: Sequence[str]) -> list[Step]:
    return [Step("commands", f"Running the set-up of {name}", Kind.SETUP, lines, "python", hosts)] * bool(
        lines
    )


def forget_seed() -> Step:
    return Step("forget-seed", "Making the grader's image", Kind.SETUP)


def wheels(requirements: Sequence[str]) -> Step:
    return Step("wheels", f"Installing {', '.join(requirements)}", Kind.SETUP, requirements, "python")


def packages(apt: Sequence[str], pip: Sequence[str], hosts: Sequence[str]) -> list[Step]:
    steps = [
        Step("apt", f"Installing {', '.join(apt)}", Kind.SYSTEM, sorted(apt), "apt"),
        Step("pip", f"Installing {', '.join(pip)}", Kind.SETUP, sorted(pip), "python", hosts),
    ]
    return [step for step in steps if step.arguments]


def setup(
    section: Literal["workspace", "grader"], commands: Sequence[str], folder: Folder, hosts: Sequence[str]
) -> Step:
    return Step(f"{section}-setup", f"Running {section}.setup", Kind.SETUP, commands, "python", hosts, folder)


def harness(name: str, install: Install) -> list[Step]:
    machine = platform.machine()
    names = {"machine": machine, "arch": "arm64" if machine == "aarch64" else "x64"}
    arguments = [install.source, install.package.format(**names), install.command.format(**names)]
    source: Any = "python" if install.source == "pip" else install.source
    node = _conda("Node.js", f"{paths.HARNESS}/node", *_NODE)
    return [
        *(node if source == "npm" else ()),
        Step("harness", f"Installing {name}", Kind.SETUP, arguments, source),
    ]


def copy(name: str, donor: Image) -> Step:
    return Step("copy", f"Adding {name} to the agents' image", Kind.SETUP, donor=donor)


def runtime() -> Step:
    user = [str(number) for number in sandbox_user()]
    return Step("runtime", "Adding coral to the image", Kind.SYSTEM, user, version=library_digest())
