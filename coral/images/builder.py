"""Finds an image in the engine's cache, or builds the steps that it lacks."""

from __future__ import annotations

import fcntl
import hashlib
import tempfile
from collections.abc import Callable, Sequence

import platformdirs

from coral.bundled import IMAGES
from coral.engine.client import EngineError
from coral.engine.spec import Image
from coral.harnesses.base import Install
from coral.images import steps
from coral.images.site import Site
from coral.images.steps import Step
from coral.settings import Settings

REPOSITORY = "coral-cache"


class ImageBuilder:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._engine, self._settings, self._progress = site.engine, site.settings, site.progress

    def image(self, base: str | None, task_steps: Sequence[Step]) -> Image:
        """The operator's base image, or `base`, with coral's own steps around the task's."""
        return self._from_base(base, [*task_steps, steps.runtime()])

    def harness_step(self, name: str, install: Install) -> Step:
        """A CLI is fetched once, in an image that no task has touched, and copied from there."""
        return steps.copy(name, self._from_base(None, steps.harness(name, install)))

    def _from_base(self, base: str | None, more: Sequence[Step]) -> Image:
        chain = [steps.system(), steps.environment(), *more]
        name = base or self._settings.base_image
        if name != Settings.model_fields["base_image"].default:
            own = self._engine.find_image(name) or self._pull(name)
            return self._build(own.id, lambda: own, chain, debian=False)
        # Keyed by name, so that the cache works the same whether it was pulled or bootstrapped.
        recipe = name + steps.bootstrap().script + (IMAGES / "debian-packages.txt").read_text()
        key = hashlib.sha256(recipe.encode()).hexdigest()[:24]
        return self._build(key, lambda: self._default_base(name, key), chain, debian=True)

    def _build(self, base_key: str, base: Callable[[], Image], chain: Sequence[Step], debian: bool) -> Image:
        if not chain:
            return base()
        *before, step = chain
        key = base_key
        for each in chain:
            key = each.key(key)

        def run(name: str) -> None:
            from coral.images.runner import StepRunner

            parent = self._build(base_key, base, before, debian)
            self._progress.step(step.title)
            StepRunner(self._site).run(step, parent, name, debian)

        return self._cached(f"{step.recipe}-{key}", run)

    def _cached(self, tag: str, make: Callable[[str], object]) -> Image:
        name = f"{REPOSITORY}:{tag}"
        if image := self._engine.find_image(name):
            return image
        locks = platformdirs.user_cache_path("coral") / "image-locks"
        locks.mkdir(parents=True, exist_ok=True)
        with (locks / tag).open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._progress.step("Waiting for another coral that is building the same image")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._engine.find_image(name):
                make(name)
        image = self._engine.find_image(name)
        assert image
        return image

    def _default_base(self, name: str, key: str) -> Image:
        def imported() -> Image:
            return self._cached(f"debian-{key}", self._import_debian)

        try:
            pulled = self._engine.find_image(name) or self._pull(name)
        except EngineError:
            return self._build(key, imported, [steps.bootstrap()], debian=True)
        missing = steps.packages([steps.LOCALHOST_PACKAGE], [], [])
        return self._build(pulled.id, lambda: pulled, [steps.system(), *missing], debian=True)

    def _pull(self, name: str) -> Image:
        self._progress.step(f"Pulling {name}")
        for line in self._engine.pull_image(name):
            self._progress.detail(line)
        image = self._engine.find_image(name)
        assert image
        return image

    def _import_debian(self, name: str) -> None:
        from coral.images import debian

        self._progress.step("No registry answers: fetching Debian from this host's mirror")
        with tempfile.TemporaryFile() as archive:
            debian.write_root_archive(archive, self._progress)
            archive.seek(0)
            self._engine.import_image(archive, name)
