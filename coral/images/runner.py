"""Runs one step of an image in a container, and saves the result."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import posixpath
import tarfile
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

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
from coral.images.site import Site
from coral.images.steps import Step
from coral.janitor import temporary_folder
from coral.network.policy import Policy, Route, granted_routes
from coral.network.proxy import Proxy
from coral.network.sources import (
    Sources,
    apt_proxy,
    conda_forge,
    debian_mirrors,
    npm_registry,
    python_sources,
)
from coral.sandbox import files, paths

_OVERRIDES = "/opt/coral/uv-overrides.txt"
_VARIABLES = {
    **dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), paths.CA_BUNDLE),
    **dict.fromkeys(("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"), paths.CA_BUNDLE),
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    "UV_NO_CACHE": "1",
    "UV_COMPILE_BYTECODE": "1",
    "UV_OVERRIDE": _OVERRIDES,
}
_LIST_APT_SOURCES = "apt-get indextargets --no-release-info --format '$(REPO_URI)' | sort -u"
_DEFAULT_CHANNEL = """python -c 'import rattler; print(rattler.Channel("conda-forge").base_url)'"""
_DEFAULT_REGISTRY = f"PATH={paths.HARNESS}/node/bin:$PATH npm config get registry"


class StepRunner:
    def __init__(self, site: Site) -> None:
        self._engine, self._settings, self._progress = site.engine, site.settings, site.progress
        self._grants = site.grants
        # A task that gives its agents little must still be able to install its packages.
        larger = {
            name: max(getattr(site.limits, name), getattr(site.settings, name))
            for name in ("cpus", "memory", "pids", "disk")
        }
        self._limits = Limits(**larger, cpuset=site.limits.cpuset)

    def run(self, step: Step, parent: Image, name: str, debian: bool) -> None:
        """Saves the result as the image `name`."""
        labels = {IMAGE_LABEL: step.recipe, VERSION_LABEL: step.version, HOST_LABEL: "", ROLE_LABEL: ""}
        if step.recipe == "bootstrap" or steps.LOCALHOST_PACKAGE in step.arguments:
            labels[LOCALHOST_LABEL] = "yes"
        with self._finished(step, parent, debian) as container:
            self._engine.commit(container, name, labels)

    def harvest(self, step: Step, parent: Image, source: str, folder: Path, max_bytes: int) -> None:
        """Saves no image, but copies the regular files that the step left in `source`."""
        with tempfile.TemporaryFile(dir=folder) as archive, tempfile.TemporaryFile(dir=folder) as spool:
            with self._finished(step, parent, debian=False) as container:
                self._engine.read_from_container(container, source, archive)
            archive.seek(0)
            sender = files.FileSender(spool.write)
            with tarfile.open(fileobj=archive, mode="r|") as tar:
                for member in tar:
                    if member.isreg() and "/" in member.name and (content := tar.extractfile(member)):
                        if spool.tell() + member.size > max_bytes:
                            raise CoralError("The packages that agents added are over sandbox.disk.")
                        kind = files.EXECUTABLE if member.mode & 0o100 else files.FILE
                        sender.add(kind, member.name.partition("/")[2], member.size, content.read)
            sender.finish()
            files.unspool(spool, str(folder))

    @contextlib.contextmanager
    def _finished(self, step: Step, parent: Image, debian: bool) -> Iterator[str]:
        """The container in which the step has succeeded."""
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
            if step.donor:
                self._engine.read_folder(step.donor, paths.HARNESS, archive)
            else:
                _write_files(archive, step, sources)
            placed = {posixpath.dirname(paths.HARNESS) if step.donor else "/": archive}
            handlers = {"proxy": Proxy(policy, refused.__setitem__)}
            sandbox = Sandbox(self._engine, spec, handlers, files=placed, on_output=self._show)
        with contextlib.closing(sandbox):
            if problem := self._wait(sandbox):
                output = "\n".join(sandbox.output.decode(errors="replace").splitlines()[-25:])
                refusals = [f"\ncoral refused {target}: {why}." for target, why in list(refused.items())[:5]]
                raise CoralError(f"{step.title} failed: {problem}.\n{output}{''.join(refusals)}")
            yield sandbox.id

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
        if step.sources == "url":
            sources.add(step.arguments[1])
        elif step.sources == "conda":
            sources.variables["CONDA_FORGE"] = sources.add(
                conda_forge() or self._ask(parent, _DEFAULT_CHANNEL)[0]
            )
        elif step.sources == "npm":
            registry = sources.add(npm_registry() or self._ask(parent, _DEFAULT_REGISTRY)[0])
            sources.variables["npm_config_registry"] = registry
        else:
            self._add_apt(sources, parent, debian)
        return sources

    def _add_apt(self, sources: Sources, parent: Image, debian: bool) -> None:
        mirrors = debian_mirrors()
        plain = {label: sources.add(url, apt_proxy(url)) for label, url in mirrors.items()}
        if debian and mirrors:
            sources.variables["APT_SOURCES"] = sources_list(plain)
        else:
            # The operator did not name the image's own sources, so they must be public.
            sources.routes += [Route(url.split("/")[2]) for url in self._ask(parent, _LIST_APT_SOURCES)]

    def _ask(self, image: Image, script: str) -> list[str]:
        """The addresses that a program in the image would use by default."""
        spec = Spec("build", image, _without_network(script), self._limits, Kind.SETUP)
        with contextlib.closing(Sandbox(self._engine, spec)) as sandbox:
            self._wait(sandbox)
        words = sandbox.output.decode(errors="replace").split()
        return [word for word in words if word.startswith("http") and word.count("/") > 2]


def _without_network(script: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-ec", f"exec < /dev/null >&2\n{script}", "step", *arguments]


def _write_files(archive: IO[bytes], step: Step, sources: Sources) -> None:
    contents = dict(steps.library()) if step.sources or step.version else {}
    if step.version:
        contents["/opt/coral/library.txt"] = "\n".join(steps.library()).encode()
    if step.sources:
        # The override drops any dependency on `coral`, whatever version it asks for.
        contents |= {paths.CA_BUNDLE: sources.certificates, _OVERRIDES: b"coral ; sys_platform == 'never'\n"}
    with tarfile.open(fileobj=archive, mode="w") as tar, temporary_folder() as scratch:
        for path, content in contents.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        if step.folder:
            tar.add(step.folder.fetch(scratch), step.folder.target.lstrip("/"), filter=_owned_by_setup)


def _owned_by_setup(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = FIXED_UID
    member.uname = member.gname = ""
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    return member
