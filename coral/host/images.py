"""The images that a run needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from coral.blueprint.swarm import Plugin
from coral.blueprint.team import harnesses_of
from coral.context import RunContext
from coral.engine.client import EngineError
from coral.engine.spec import Image
from coral.errors import CoralError
from coral.gateway.server import Gateway
from coral.grading.grader import Grader
from coral.harnesses.base import PROGRAM
from coral.host.needs import Needs
from coral.images import steps
from coral.images.builder import ImageBuilder
from coral.images.inventory import inventory, pinning_steps
from coral.images.site import Site
from coral.progress import Progress
from coral.runs.pins import Pin
from coral.sandbox import paths
from coral.store.repository import EMPTY_TREE


def plugin_image(context: RunContext, plugin: Plugin, pin: Pin, progress: Progress) -> Image:
    site = Site(context.engine, context.settings, progress, context.default_limits, {})
    node = steps.node() if pin.needs_node else []
    return ImageBuilder(site).image(
        None, [*node, *steps.packages(plugin.packages.apt, plugin.packages.pip, [])]
    )


class Images:
    def __init__(
        self, context: RunContext, progress: Progress, locked: Mapping[str, Mapping[str, str]] | None = None
    ) -> None:
        """`locked` has the package versions to bring a grading's images to, as far as that can be done."""
        self._locked = locked or {}
        self._context = context
        self._site = Site(context.engine, context.settings, progress, context.limits, context.state.grants())
        self._builder = ImageBuilder(self._site)
        sandbox, needs = context.definition.sandbox, Needs(context)
        python = needs.python or needs.python_like(self._locked.get("submission", {}).get("python", ""))
        self._common = [
            *(steps.other_python(python) if python else ()),
            *steps.packages([], needs.science, []),
            *steps.packages(
                sandbox.packages.apt, [*sandbox.packages.pip, *needs.from_grader], sandbox.allow_hosts
            ),
        ]
        self._has_setup = bool(needs.setup)
        if needs.setup:
            seed = steps.Folder(paths.WORKSPACE, context.seed, self._write_seed)
            self._common.append(steps.setup("workspace", needs.setup, seed, sandbox.allow_hosts))

    @cached_property
    def submission(self) -> Image:
        return self._pinned("submission", [])

    def make_grader(
        self, gateway: Gateway, image: Image | None = None, context: RunContext | None = None
    ) -> Grader:
        return Grader(
            context or self._context,
            gateway,
            self.submission,
            image or self.grader,
            self._for_extra_sandboxes(),
        )

    def for_agents(self) -> dict[str, Image]:
        """By runtime: the submission's image, with the CLI on top."""
        harnesses = harnesses_of(self._context.definition).values()
        # An agent that names a program of its own needs no CLI of ours.
        installs = {h.name: h.install for h in harnesses if h.install and h.program[0] == PROGRAM}
        node = steps.node() if self._needs_node() else []
        built = {
            name: self._with(*node, self._builder.harness_step(name, how)) for name, how in installs.items()
        }
        for kind in {type(harness) for harness in harnesses if harness.system_packages}:
            built[kind.name] = self._with(*node, *steps.packages(kind.system_packages, (), ()))
        plain = self._with(*node) if node else self.submission
        return {harness.name: built.get(harness.name, plain) for harness in harnesses}

    def _needs_node(self) -> bool:
        store = self._context.store
        heads = self._context.state.heads().values() if self._context.definition.swarm else ()
        return any(store.read(head, "context.ts") is not None for head in set(heads))

    def _for_extra_sandboxes(self) -> dict[str, Image]:
        hosts = self._context.definition.sandbox.allow_hosts
        return {
            name: self._builder.image(
                extra.image,
                [
                    *steps.packages(extra.packages.apt, extra.packages.pip, hosts),
                    *steps.commands(name, extra.setup, hosts),
                ],
            )
            for name, extra in self._context.definition.grader.sandboxes.items()
        }

    def install_wheels(self, requirements: Sequence[str], folder: Path, max_bytes: int) -> None:
        from coral.images.runner import StepRunner

        runner = StepRunner(replace(self._site, progress=Progress()))
        runner.harvest(steps.wheels(requirements), self.submission, "/opt/setup/added", folder, max_bytes)

    @cached_property
    def grader(self) -> Image:
        """It alone may hold the grader's source."""
        definition, folder = self._context.definition, self._context.folder.grader_source
        more = steps.packages(
            [], ["pytest"] * definition.grader.loaded.startswith("coral.graders.test_suite:"), []
        )
        if any(folder.iterdir()):
            source = steps.Folder(paths.GRADER_SOURCE, steps.folder_digest(folder), lambda _: folder)
            more.append(
                steps.setup("grader", definition.grader.setup, source, definition.sandbox.allow_hosts)
            )
        if self._has_setup and not definition.grader.trust_submission:
            more.append(steps.forget_seed())
        return self._pinned("grader", more) if more else self.submission

    def _pinned(self, role: str, more: list[steps.Step]) -> Image:
        image = self._with(*more)
        if role in self._locked:
            for step in pinning_steps(inventory(self._context.engine, image), self._locked[role]):
                try:
                    image, more = self._with(*more, step), [*more, step]
                except EngineError:
                    raise
                except CoralError:
                    self._site.progress.note("Your package sources do not have all of the locked versions.")
        return image

    def _with(self, *more: steps.Step) -> Image:
        return self._builder.image(self._context.definition.base_image, [*self._common, *more])

    def _write_seed(self, scratch: Path) -> Path:
        self._context.store.write_files(EMPTY_TREE, self._context.seed, scratch)
        return scratch
