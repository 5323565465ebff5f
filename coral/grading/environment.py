"""The lock of a grading's environment: all that a score depends on, but the commit and the random seed."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import coral
from coral.context import RunContext
from coral.engine.spec import Image
from coral.images.inventory import inventory
from coral.images.steps import folder_digest, library_digest
from coral.json_text import leaves
from coral.ledger.chain import digest_of
from coral.ledger.events import EnvironmentLocked
from coral.runs.folder import RunFolder
from coral.sandbox import files
from coral.text import inert

LIMITS = ("cpus", "memory", "pids", "disk", "gpus")
LOCKED_KEYS: dict[str, Any] = {
    "task": {"name", "description"},
    "grader": {
        *("entrypoint", "setup", "timeout", "args", "private", "protected", "direction", "trust_submission"),
        *("models", "sandboxes", "repeats", "exclusive_cpus"),
    },
    "sandbox": {"image", "python", "packages", "allow_hosts"},
    "workspace": {"setup", "data"},
    "run": {"session", "docker_image"},
}


def lock_environment(context: RunContext, images: Mapping[str, Image]) -> EnvironmentLocked:
    """Records it too, unless the ledger has it."""
    lock = EnvironmentLocked(
        coral_version=coral.__version__,
        library=library_digest(),
        machine=platform.machine(),
        definition=context.definition.model_dump(include=LOCKED_KEYS),
        files=file_digests(context.folder),
        images={role: image.id for role, image in images.items()},
        packages={role: inventory(context.engine, image) for role, image in images.items()},
        limits={name: getattr(context.limits, name) for name in LIMITS},
    )
    with context.ledger.transaction():
        if not context.state.environment(lock.digest):
            context.ledger.within("").append(lock, "grader/runtime")
    return lock


def file_digests(folder: RunFolder) -> dict[str, str]:
    """A large data set is read again only if it has been touched."""
    entries = {"grader": folder.grader_source} if any(folder.grader_source.iterdir()) else {}
    for name, inner in (("private", folder.private), ("data", folder.data)):
        entries |= {f"{name}/{inert(path.name)}": path for path in sorted(inner.iterdir())}
    known = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(folder.hashes.read_bytes())
    stamps = {name: _stamp(path) for name, path in entries.items()}
    digests = {stamp: known.get(stamp) or folder_digest(entries[name]) for name, stamp in stamps.items()}
    if not digests.keys() <= known.keys():
        folder.hashes.write_text(json.dumps(known | digests))
    return {name: digests[stamp] for name, stamp in stamps.items()}


def differences(then: EnvironmentLocked, now: EnvironmentLocked) -> list[dict[str, Any]]:
    before, after = (dict(leaves(lock.model_dump())) for lock in (then, now))
    return [
        {"input": name, "recorded": before.get(name), "now": after.get(name)}
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]


def _stamp(path: Path) -> str:
    return digest_of(
        sorted(
            (name, found.st_ino, found.st_ctime_ns, found.st_size) for name, found in files.walk(str(path))
        )
    )
