"""The images that a run needs."""

from __future__ import annotations

from pathlib import Path

from coral.blueprint.team import harnesses_of
from coral.context import RunContext
from coral.engine.spec import Image
from coral.harnesses.base import PROGRAM
from coral.images import steps
from coral.images.builder import ImageBuilder
from coral.images.site import Site
from coral.progress import Progress
from coral.sandbox import paths
from coral.store.repository import EMPTY_TREE


class Images:
    def __init__(self, context: RunContext, progress: Progress) -> None:
        self._context = context
        site = Site(context.engine, context.settings, progress, context.limits, context.state.grants())
        self._builder = ImageBuilder(site)
        sandbox = context.definition.sandbox
        self._common = steps.packages(sandbox.packages.apt, sandbox.packages.pip, sandbox.allow_hosts)
        if commands := context.definition.workspace.setup:
            seed = steps.Folder(paths.WORKSPACE, context.seed, self._write_seed)
            self._common.append(steps.setup("workspace", commands, seed, sandbox.allow_hosts))
        self.submission = self._with()
        self.grader = self._for_grader()

    def for_agents(self) -> dict[str, Image]:
        """By runtime: the submission's image, with the CLI on top."""
        harnesses = harnesses_of(self._context.definition).values()
        # An agent that names a program of its own needs no CLI of ours.
        installs = {h.name: h.install for h in harnesses if h.install and h.program == [PROGRAM]}
        built = {name: self._with(self._builder.harness_step(name, how)) for name, how in installs.items()}
        return {harness.name: built.get(harness.name, self.submission) for harness in harnesses}

    def _for_grader(self) -> Image:
        """It alone may hold the grader's source."""
        definition, folder = self._context.definition, self._context.folder.grader_source
        if not folder.is_dir():
            return self.submission
        source = steps.Folder(paths.GRADER_SOURCE, steps.folder_digest(folder), lambda _: folder)
        return self._with(
            steps.setup("grader", definition.grader.setup, source, definition.sandbox.allow_hosts)
        )

    def _with(self, *more: steps.Step) -> Image:
        return self._builder.image(self._context.definition.sandbox.image, [*self._common, *more])

    def _write_seed(self, scratch: Path) -> Path:
        self._context.store.write_files(EMPTY_TREE, self._context.seed, scratch)
        return scratch
