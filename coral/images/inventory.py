"""The packages in an image, and the steps that bring another image to the same versions."""

from __future__ import annotations

import json
import re
import tarfile
import tempfile
from collections.abc import Mapping

import platformdirs

from coral.durable import write_once
from coral.engine.client import Engine
from coral.engine.spec import Image, Kind
from coral.images.steps import Step, packages

_LISTING = "/opt/coral/packages.txt"
_MAX_BYTES = 256 * 1024
_NAME, _VERSION = (
    re.compile(r"python|(pip|apt):[a-z0-9][\w.+-]*", re.ASCII),
    re.compile(r"\w[\w.+:~!-]*", re.ASCII),
)


def inventory(engine: Engine, image: Image) -> dict[str, str]:
    """Versions by `pip:NAME`, `apt:NAME` or `python`."""
    cached = platformdirs.user_cache_path("coral") / "inventories" / image.id.removeprefix("sha256:")
    if not cached.exists():
        write_once(cached, json.dumps(_read(engine, image)).encode())
    return dict(json.loads(cached.read_text()))


def pinning_steps(found: Mapping[str, str], wanted: Mapping[str, str]) -> list[Step]:
    """`wanted` may be anyone's words."""
    changed = [
        (*name.split(":"), version)
        for name, version in sorted(wanted.items())
        if found.get(name) != version
        and ":" in name
        and _NAME.fullmatch(name)
        and _VERSION.fullmatch(version)
    ]
    apt = [f"{name}={version}" for kind, name, version in changed if kind == "apt"]
    pip = [f"{name}=={version}" for kind, name, version in changed if kind == "pip" and name != "coral"]
    pip += [name[4:] for name in sorted(found.keys() - wanted.keys()) if name.startswith("pip:")]
    title = "Installing the locked versions of Python packages"
    return [*packages(apt, (), ()), *[Step("pin", title, Kind.SETUP, pip, "python")] * bool(pip)]


def _read(engine: Engine, image: Image) -> dict[str, str]:
    with tempfile.TemporaryFile() as archive:
        engine.read_folder(image, _LISTING, archive)
        archive.seek(0)
        with tarfile.open(fileobj=archive, mode="r|") as tar:
            file = next((tar.extractfile(member) for member in tar if member.isreg()), None)
            text = file.read(_MAX_BYTES).decode(errors="replace") if file else ""
    rows = (
        (name.lower(), version) for name, _, version in (line.partition(" ") for line in text.splitlines())
    )
    return {name: version for name, version in rows if _NAME.fullmatch(name) and _VERSION.fullmatch(version)}
