"""Python packages that agents add. Each set is installed once, as wheels, and named by its attempts."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from coral.context import RunContext
from coral.engine import disk
from coral.engine.client import EngineError
from coral.errors import CoralError, Refused
from coral.ledger import events
from coral.text import one_line

MAX_REQUIREMENTS = 50
MAX_SETS = 200
Installer = Callable[[Sequence[str], Path, int], None]
"""Installs requirements into a folder, which may grow to so many bytes."""


class Packages:
    def __init__(self, context: RunContext, install: Installer) -> None:
        self._context = context
        self._install = install
        self._lock = threading.Lock()

    def change(self, agent_id: str, words: Sequence[str], *, remove: bool) -> str | None:
        """Returns the key of the agent's set."""
        if not self._context.definition.agents_add_packages:
            raise Refused("This task does not let agents add packages. Work with those that are installed.")
        with self._lock:
            wanted, named = self._requirements(self._context.state.agent(agent_id).packages), by_name(words)
            kept = {name: text for name, text in wanted.items() if name not in named}
            return self._choose(agent_id, kept if remove else kept | named)

    def adopt(self, agent_id: str, key: str | None) -> str | None:
        """For an agent that checks out an attempt: it gets that attempt's packages as well."""
        own = self._context.state.agent(agent_id).packages
        if key in (None, own):
            return own
        with self._lock:
            own = self._context.state.agent(agent_id).packages
            return self._choose(agent_id, self._requirements(own) | self._requirements(key))

    def _requirements(self, key: str | None) -> dict[str, str]:
        return by_name(self._context.state.package_sets()[key][0]) if key else {}

    def _choose(self, agent_id: str, wanted: dict[str, str]) -> str | None:
        requirements = sorted(wanted.values())
        if len(requirements) > MAX_REQUIREMENTS:
            raise Refused(f"An agent can add at most {MAX_REQUIREMENTS} packages.")
        key = hashlib.sha256(json.dumps(requirements).encode()).hexdigest()[:16] if requirements else None
        installed = self._installed(key, requirements) if key else []
        event = events.PackagesChosen(
            agent_id=agent_id, key=key, requirements=requirements, installed=installed
        )
        self._context.ledger.append(event, f"agent/{agent_id}")
        return key

    def _installed(self, key: str, requirements: list[str]) -> list[str]:
        context, folder = self._context, self._context.folder.packages / key
        with tempfile.TemporaryDirectory(dir=context.folder.scratch) as scratch:
            if not folder.is_dir():
                if len(list(folder.parent.iterdir())) >= MAX_SETS:
                    raise Refused(f"This run has made {MAX_SETS} sets of packages, which is the limit.")
                (draft := Path(scratch, "set")).mkdir()
                try:
                    self._install(requirements, draft, context.limits.disk - disk.usage([folder.parent]))
                except EngineError:
                    raise
                except CoralError as error:
                    raise Refused(f"{error}\nOnly wheels from the operator's index can be added.") from error
                shutil.move(draft, folder)
        names = sorted(path.name.removesuffix(".dist-info") for path in folder.glob("site/*.dist-info"))
        return [one_line("==".join(name.rsplit("-", 1)), 200) for name in names[:1000]]


def by_name(words: Sequence[str]) -> dict[str, str]:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    found: dict[str, str] = {}
    for word in words:
        try:
            requirement = Requirement(word)
        except InvalidRequirement:
            requirement = None
        # pip would take the name of an archive for a file to install.
        if (
            not requirement
            or requirement.url
            or requirement.name.lower().endswith((".whl", ".zip", ".gz", ".tar"))
        ):
            raise Refused(f"'{one_line(word)}' is not a package's name. Write it as in numpy or 'numpy>=2'.")
        found[canonicalize_name(requirement.name)] = str(requirement)
    return found
