"""The images that a run needs."""

from __future__ import annotations

from pathlib import Path

from coral.context import RunContext
from coral.engine.spec import Image
from coral.images import steps
from coral.images.builder import ImageBuilder
from coral.progress import Progress
from coral.sandbox import paths
from coral.store.repository import EMPTY_TREE


def build_images(context: RunContext, progress: Progress) -> tuple[Image, Image]:
    """One for agents and submissions, and one for the grader, which alone may hold the grader's source."""
    definition, folder = context.definition, context.folder
    sandbox, hosts = definition.sandbox, definition.sandbox.allow_hosts
    builder = ImageBuilder(context.engine, context.settings, progress, context.limits, context.state.grants())

    def write_seed(scratch: Path) -> Path:
        context.store.write_files(EMPTY_TREE, context.seed, scratch)
        return scratch

    common = steps.packages(sandbox.packages.apt, sandbox.packages.pip, hosts)
    if commands := definition.workspace.setup:
        common.append(
            steps.setup("workspace", commands, steps.Folder(paths.WORKSPACE, context.seed, write_seed), hosts)
        )
    public = builder.image(sandbox.image, common)
    if not folder.grader_source.is_dir():
        return public, public
    source = steps.Folder(
        paths.GRADER_SOURCE, steps.folder_digest(folder.grader_source), lambda _: folder.grader_source
    )
    return public, builder.image(
        sandbox.image, [*common, steps.setup("grader", definition.grader.setup, source, hosts)]
    )
