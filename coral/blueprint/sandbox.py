"""The `sandbox:` section, of a task or of a swarm's definition."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field, FiniteFloat

from coral.blueprint.section import Count, Host, Number, Section, lower, matching
from coral.fields import Size

Image = Annotated[str, matching(r"([a-z0-9][\w.:/@-]*)?", "an image's name, such as debian:13")]


Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]


class Packages(Section):
    apt: list[Annotated[str, matching(r"[a-z0-9][a-z0-9+.-]+(=[\w.+:~-]+)?", "a Debian package's name")]] = []
    pip: list[Annotated[str, matching(r"[A-Za-z0-9][^\n]*", "a requirement such as numpy>=2")]] = []


class SandboxSection(Section):
    """A limit that is not given is the operator's."""

    image: Image = ""
    python: Annotated[str, matching(r"(3\.1\d)?", 'a version from "3.10" on, in quotes')] = ""
    packages: Packages = Field(default_factory=Packages)
    agents_add_packages: bool = True
    cpus: Annotated[FiniteFloat, Field(ge=0.01), Number] | None = None
    memory: Annotated[Size, Field(ge=32 * 1024**2)] | None = None
    pids: Annotated[Count, Field(ge=32, le=4_000_000)] | None = None
    disk: Size | None = None
    gpus: Annotated[
        int, Field(ge=-1), BeforeValidator(lambda value: -1 if lower(value) == "all" else value)
    ] = 0
    allow_hosts: list[Host] = []
    secrets: list[Variable] = []
