"""Checks the host by trying things, since an engine can accept a limit and then not enforce it."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from coral.agents.quarters import make_writable_folder
from coral.engine import disk
from coral.engine.client import Engine
from coral.engine.sandbox import Sandbox
from coral.engine.spec import Limits, Mount, Spec
from coral.errors import CoralError
from coral.images.builder import ImageBuilder
from coral.images.site import Site
from coral.janitor import temporary_folder
from coral.progress import Progress
from coral.sandbox import paths
from coral.sandbox.spawning import RemoteProcess
from coral.settings import MIB, load_settings, settings_file
from coral.text import format_size

_PROBED = Limits(cpus=0.25, memory=64 * MIB, pids=32, disk=16 * MIB)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def examine(progress: Progress) -> Iterator[Check]:
    settings = load_settings()
    limits = f"{settings.cpus:g} CPUs, {format_size(settings.memory)} of memory, {settings.pids} processes"
    yield Check(
        "settings", True, f"{limits} and {format_size(settings.disk)} of disk a sandbox ({settings_file()})"
    )
    git = shutil.which("git")
    yield check_git(subprocess.check_output([git, "--version"], text=True).strip() if git else "No Git")
    free = disk.free_space(Path.cwd())
    yield Check(
        "free disk",
        free >= settings.min_free_disk,
        f"{format_size(free)} here; a run stops below {format_size(settings.min_free_disk)}",
    )
    try:
        engine = Engine(settings.runtime)
        info = engine.describe()
        runtime = settings.runtime or info.get("DefaultRuntime")
        facts = f"{runtime}, cgroup v{info.get('CgroupVersion')}, {info.get('Driver')}"
        yield Check("engine", True, f"Docker {info['ServerVersion']} at {engine.endpoint} ({facts})")
        yield from check_user_mapping(info.get("SecurityOptions") or [])
        image = ImageBuilder(Site(engine, settings, progress, _PROBED, {})).image(None, [])
        yield Check("image", True, image.id[:19])
        progress.step("Probing a sandbox")
        command = paths.python_command("supervisor", "agent")
        yield from _probe(engine, Spec("doctor", image, command, _PROBED, scratch=[paths.TEMP]))
    except CoralError as error:
        yield Check("engine", False, str(error))


def check_git(found: str) -> Check:
    version = tuple(map(int, re.findall(r"\d+", found)[:2]))
    if version < (2, 32):  # An older one ignores GIT_CONFIG_GLOBAL, and would use the operator's settings.
        return Check("git", False, f"{found}. Install Git 2.38 or later.")
    return Check("git", True, found + ". Approving a Fork can take 2.38." * (version < (2, 38)))


def check_user_mapping(security_options: list[str]) -> Iterator[Check]:
    """Either mode runs a sandbox under a subordinate uid, which owns none of a run's folders."""
    for name, mode in (("rootless", "is rootless"), ("userns", "has userns-remap on")):
        if f"name={name}" in security_options:
            detail = f"The engine {mode}, so agents cannot write their folders. Set DOCKER_HOST to another."
            yield Check("user mapping", False, detail)


def _probe(engine: Engine, spec: Spec) -> Iterator[Check]:
    with temporary_folder() as scratch:
        make_writable_folder(folder := scratch / "work")
        output = _run(
            engine, replace(spec, mounts=[Mount(folder, paths.WORKSPACE, writable=True)]), "facts", 0
        )
        mounted = (folder / "probe").exists()
    try:
        facts = json.loads(output)
    except ValueError:
        raise CoralError(f"A sandbox could not be probed: {output}") from None
    yield Check("user", facts["uid"] != 0, f"uid {facts['uid']}")
    yield Check(
        "capabilities",
        not facts["capabilities"],
        f"{facts['capabilities']:#x}" if facts["capabilities"] else "none",
    )
    for name in ("no_new_privileges", "seccomp", "read_only_root"):
        yield Check(name.replace("_", " "), facts[name], "on" if facts[name] else "off")
    yield Check("network", facts["interfaces"] == ["lo"], f"interfaces: {', '.join(facts['interfaces'])}")
    yield Check(
        "own folder",
        mounted,
        "writable" if mounted else "not shared with the host: is the engine remote or rootless?",
    )
    yield Check(
        "cpu limit",
        facts["cpu_share"] < 2 * _PROBED.cpus,
        f"a busy loop got {facts['cpu_share']:.2f} of {_PROBED.cpus} CPUs",
    )
    sizes = (facts["file_size"], facts["scratch_size"])
    yield Check(
        "disk limit",
        sizes == (_PROBED.disk,) * 2,
        "a file may be {}, and /tmp holds {}".format(*map(format_size, sizes)),
    )
    for name, amount in (("memory", 4 * _PROBED.memory), ("pids", 4 * _PROBED.pids)):
        outcome = _run(engine, spec, name, amount)
        enforced = f"(sandbox.{name})" in outcome
        yield Check(
            f"{name} limit", enforced, outcome if enforced else "a sandbox went over it, and was not stopped"
        )


def _run(engine: Engine, spec: Spec, test: str, amount: int) -> str:
    """What the probe printed, or why its sandbox was stopped."""
    output = bytearray()
    with contextlib.closing(Sandbox(engine, spec)) as sandbox, sandbox.deadline(60, "it took too long"):
        try:
            process = RemoteProcess(
                sandbox.channel, paths.python_command("probe", test, str(amount)), paths.TEMP
            )
            process.wait(lambda _, data: output.extend(data))
        except ConnectionError as error:
            return f"a probe was stopped: {sandbox.explain(error).detail}"
    return output.decode(errors="replace")
