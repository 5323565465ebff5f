"""What a container may have. Every container that coral starts is configured here."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coral.sandbox import paths

RUN_LABEL = "coral.run"
HOST_LABEL = "coral.host"
ROLE_LABEL = "coral.role"
IMAGE_LABEL = "coral.image"
LOCALHOST_LABEL = "coral.resolves-localhost"
VERSION_LABEL = "coral.library"

FIXED_UID = 61000
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_APT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID"]


def sandbox_user() -> tuple[int, int]:
    """The operator's ids, so that they own what agents write, but never root's."""
    return os.getuid() or FIXED_UID, (os.getuid() and os.getgid()) or FIXED_UID


class Kind(enum.Enum):
    SANDBOX = "runs agents, graders and submissions"
    SETUP = "builds an image: unprivileged, but can write the folders that it owns"
    SYSTEM = "installs system packages: root, with apt's capabilities"


@dataclass(frozen=True)
class Limits:
    cpus: float
    memory: int
    pids: int
    disk: int
    gpus: int = 0
    """-1 for all."""
    cpuset: str = ""
    """The CPUs that it may run on, as in `0,1`. Empty for any."""


@dataclass(frozen=True)
class Image:
    id: str
    path: str = _SYSTEM_PATH
    """Its PATH, which may lead to its Python."""
    resolves_localhost: bool = False
    """Whether it can do so without /etc/hosts, which the quick way to start a container leaves empty."""


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    writable: bool = False


@dataclass(frozen=True)
class Spec:
    role: str
    image: Image
    command: Sequence[str]
    limits: Limits
    kind: Kind = Kind.SANDBOX
    run_id: str | None = None
    mounts: Sequence[Mount] = ()
    scratch: Sequence[str] = ()
    """Folders held in memory."""
    env: Mapping[str, str] = field(default_factory=dict)


def container_config(spec: Spec, host_id: str, runtime: str | None) -> dict[str, Any]:
    """The body of the engine's "create a container" request."""
    is_sandbox = spec.kind is Kind.SANDBOX
    assert is_sandbox or not spec.mounts
    uid, gid = {Kind.SANDBOX: sandbox_user(), Kind.SETUP: (FIXED_UID, FIXED_UID), Kind.SYSTEM: (0, 0)}[
        spec.kind
    ]
    limits = spec.limits
    cpus = min(limits.cpus, len(limits.cpuset.split(",")) if limits.cpuset else os.cpu_count() or 1)
    scratch = f"exec,nosuid,nodev,mode=0755,uid={uid},gid={gid},size={min(limits.disk, limits.memory)}"
    gpus = [{"Count": limits.gpus, "Capabilities": [["gpu"]]}] if limits.gpus and is_sandbox else []
    return {
        "Image": spec.image.id,
        "Entrypoint": list(spec.command),
        "Cmd": [],
        "User": f"{uid}:{gid}",
        "Hostname": "sandbox",
        "WorkingDir": paths.TEMP if is_sandbox else "/",
        "Env": [f"{name}={value}" for name, value in _environment(spec, cpus).items()],
        "Labels": {
            HOST_LABEL: host_id,
            ROLE_LABEL: spec.role,
            **({RUN_LABEL: spec.run_id} if spec.run_id else {}),
        },
        "Healthcheck": {"Test": ["NONE"]},
        "AttachStdin": True,
        "OpenStdin": True,
        # When the host goes, the supervisor's input ends, it exits, and the engine removes the container.
        "StdinOnce": True,
        "NetworkDisabled": spec.image.resolves_localhost,
        "HostConfig": {
            "AutoRemove": is_sandbox,
            "NetworkMode": "none",
            "IpcMode": "private",
            "CapDrop": ["ALL"],
            "CapAdd": _APT_CAPABILITIES if spec.kind is Kind.SYSTEM else [],
            "SecurityOpt": ["no-new-privileges"],
            "ReadonlyRootfs": is_sandbox,
            "Init": False,
            "Runtime": runtime or "",
            "LogConfig": {"Type": "none"},
            "NanoCpus": int(cpus * 1e9),
            "CpusetCpus": limits.cpuset,
            "Memory": limits.memory,
            "MemorySwap": limits.memory,
            "PidsLimit": limits.pids,
            "Ulimits": [
                {"Name": "fsize", "Soft": limits.disk, "Hard": limits.disk},
                {"Name": "core", "Soft": 0, "Hard": 0},
            ],
            "DeviceRequests": gpus,
            "Tmpfs": dict.fromkeys(spec.scratch, scratch),
            "Mounts": [
                {
                    "Type": "bind",
                    "Source": str(mount.source),
                    "Target": mount.target,
                    "ReadOnly": not mount.writable,
                }
                for mount in spec.mounts
            ],
        },
    }


def _environment(spec: Spec, cpus: float) -> dict[str, str]:
    """Nothing comes from the host's environment."""
    added = [f"{paths.ADDED_PACKAGES}/bin"] * (spec.kind is Kind.SANDBOX)
    folders = [
        "/opt/coral/bin",
        *added,
        f"{paths.ENVIRONMENT}/bin",
        "/opt/tools/bin",
        f"{paths.NODE}/bin",
        *spec.image.path.split(":"),
        paths.PLUGIN_COMMANDS,  # Last, so that no plugin can stand in for another program.
    ]
    common = {
        "PATH": ":".join(dict.fromkeys(folders)),
        "HOME": paths.HOME,
        "USER": "coral",
        "LANG": "C.UTF-8",
        "VIRTUAL_ENV": paths.ENVIRONMENT,
        "UV_PROJECT_ENVIRONMENT": paths.ENVIRONMENT,
    }
    if spec.kind is not Kind.SANDBOX:
        return common
    # Numerical libraries count the host's cores, and would run into the process limit on a large one.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(math.ceil(cpus)))
    return {**common, **threads, "UV_NO_SYNC": "1", "UV_OFFLINE": "1", **spec.env}
