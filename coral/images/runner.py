"""Runs one step of an image in a container, and saves the result."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import tarfile
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from coral.engine.client import Engine
from coral.engine.sandbox import Sandbox
from coral.engine.spec import (
    FIXED_UID,
    HOST_LABEL,
    IMAGE_LABEL,
    LOCALHOST_LABEL,
    ROLE_LABEL,
    VERSION_LABEL,
    Image,
    Kind,
    Limits,
    Spec,
)
from coral.errors import CoralError
from coral.images import steps
from coral.images.debian import sources_list
from coral.images.steps import Step
from coral.network.policy import Policy, Route, granted_routes
from coral.network.proxy import Proxy
from coral.network.sources import Sources, apt_proxy, debian_mirrors, python_sources
from coral.progress import Progress
from coral.sandbox import paths
from coral.settings import Settings

_OVERRIDES = "/opt/coral/uv-overrides.txt"
_VARIABLES = {
    **dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), paths.CA_BUNDLE),
    "GIT_SSL_CAINFO": paths.CA_BUNDLE,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "UV_NO_CACHE": "1",
    "UV_COMPILE_BYTECODE": "1",
    "UV_OVERRIDE": _OVERRIDES,
}
_LIST_APT_SOURCES = "apt-get indextargets --no-release-info --format '$(REPO_URI)' | sort -u"


class StepRunner:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        progress: Progress,
        limits: Limits,
        grants: Mapping[str, str],
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._progress = progress
        self._grants = grants
        # A task that gives its agents little must still be able to install its packages.
        self._limits = Limits(
            *(
                max(getattr(limits, name), getattr(settings, name))
                for name in ("cpus", "memory", "pids", "disk")
            )
        )

    def run(self, step: Step, parent: Image, name: str, debian: bool) -> None:
        sources = self._sources(step, parent, debian)
        if step.sources:
            variables = json.dumps({**_VARIABLES, **sources.variables})
            command = paths.python_command("build_step", step.script, variables, *step.arguments)
        else:
            command = _without_network(step.script, *step.arguments)
        refused: dict[str, str] = {}
        policy = Policy([*sources.routes, *granted_routes(step.hosts, self._grants)])
        # The role is unique so that this container's size can be asked for by it.
        spec = Spec(f"build-{uuid.uuid4().hex}", parent, command, self._limits, step.kind)
        with tempfile.TemporaryFile() as archive:
            _write_files(archive, step, sources)
            handlers = {"proxy": Proxy(policy, refused.__setitem__)}
            sandbox = Sandbox(self._engine, spec, handlers, files=archive, on_output=self._show)
        with contextlib.closing(sandbox):
            if problem := self._wait(sandbox):
                output = "\n".join(sandbox.output.decode(errors="replace").splitlines()[-25:])
                refusals = [f"\ncoral refused {target}: {why}." for target, why in list(refused.items())[:5]]
                raise CoralError(f"{step.title} failed: {problem}.\n{output}{''.join(refusals)}")
            labels = {IMAGE_LABEL: step.recipe, VERSION_LABEL: step.version, HOST_LABEL: "", ROLE_LABEL: ""}
            if step.recipe == "bootstrap" or steps.LOCALHOST_PACKAGE in step.arguments:
                labels[LOCALHOST_LABEL] = "yes"
            self._engine.commit(sandbox.id, name, labels)

    def _wait(self, sandbox: Sandbox) -> str | None:
        seconds, rest = self._settings.setup_timeout, 5.0
        with sandbox.deadline(seconds, f"it took more than {seconds:g} s (the setting setup_timeout)"):
            while not sandbox.wait(rest):
                started = time.monotonic()
                for found in self._engine.containers(f"{ROLE_LABEL}={sandbox.spec.role}", sizes=True):
                    if found.get("SizeRw", 0) > self._limits.disk:
                        sandbox.stop_at_limit("disk")
                rest = max(5.0, 5 * (time.monotonic() - started))
        if sandbox.stopped and sandbox.stopped.reason != "exited":
            return sandbox.stopped.detail
        code = sandbox.exit_code()
        return (
            None
            if code == 0
            else "it was killed, probably for lack of memory"
            if code == 137
            else f"exit code {code}"
        )

    def _show(self, output: bytes) -> None:
        for line in output.decode(errors="replace").strip().splitlines()[-1:]:
            self._progress.detail(line)

    def _sources(self, step: Step, parent: Image, debian: bool) -> Sources:
        if not step.sources:
            return Sources()
        sources = python_sources()
        if step.sources == "python":
            return sources
        sources = dataclasses.replace(sources, routes=[], variables={})
        mirrors = debian_mirrors()
        plain = {label: sources.add(url, apt_proxy(url)) for label, url in mirrors.items()}
        if debian and mirrors:
            sources.variables["APT_SOURCES"] = sources_list(plain)
        else:
            sources.routes += self._routes_of_image(parent)
        return sources

    def _routes_of_image(self, image: Image) -> list[Route]:
        """The image's own apt sources. The operator did not name them, so they must be public."""
        spec = Spec("build", image, _without_network(_LIST_APT_SOURCES), self._limits, Kind.SETUP)
        with contextlib.closing(Sandbox(self._engine, spec)) as sandbox:
            self._wait(sandbox)
        urls = [word for word in sandbox.output.decode(errors="replace").split() if word.startswith("http")]
        return [Route(url.split("/")[2]) for url in urls if url.count("/") > 2]


def _without_network(script: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-ec", f"exec < /dev/null >&2\n{script}", "step", *arguments]


def _write_files(archive: IO[bytes], step: Step, sources: Sources) -> None:
    contents = dict(steps.library()) if step.sources or step.version else {}
    if step.sources:
        # The override drops any dependency on `coral`, whatever version it asks for.
        contents |= {paths.CA_BUNDLE: sources.certificates, _OVERRIDES: b"coral ; sys_platform == 'never'\n"}
    with tarfile.open(fileobj=archive, mode="w") as tar, tempfile.TemporaryDirectory() as scratch:
        for path, content in contents.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        if step.folder:
            tar.add(step.folder.fetch(Path(scratch)), step.folder.target.lstrip("/"), filter=_owned_by_setup)
    archive.seek(0)


def _owned_by_setup(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = FIXED_UID
    member.uname = member.gname = ""
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    return member
