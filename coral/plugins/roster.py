"""The plugins of Main or of a Fork. A new Revision restarts only those that it changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from coral.blueprint.swarm import Plugin
from coral.context import RunContext
from coral.engine.disk import DiskWatch
from coral.engine.spec import Image
from coral.errors import Refused
from coral.plugins.instance import Instance
from coral.runs.pins import Pin, read_pin
from coral.text import one_line

ImageFor = Callable[[RunContext, Plugin, Pin], Image]


class Roster:
    def __init__(self, context: RunContext, watch: DiskWatch, image_for: ImageFor) -> None:
        self.instances: dict[str, Instance] = {}
        self._context = context
        self._watch = watch
        self._image_for = image_for

    def set(self, plugins: Sequence[Plugin]) -> list[Instance]:
        """Returns those that are new, and so have no runtime yet."""
        kept = {p.id: old for p in plugins if (old := self.instances.get(p.id)) and old.plugin.runs_as(p)}
        gone = [each for id, each in self.instances.items() if id not in kept]
        each_at_once(gone, Instance.stop_runtime)
        each_at_once(gone, Instance.close)
        self.instances = {plugin.id: kept.get(plugin.id) or self._make(plugin) for plugin in plugins}
        return [each for id, each in self.instances.items() if id not in kept]

    def is_running(self, plugin_id: str) -> bool:
        return bool((found := self.instances.get(plugin_id)) and found.state == "running")

    def require(self, plugin_id: str) -> Instance:
        if not (found := self.instances.get(plugin_id)):
            raise Refused(f"No plugin {one_line(plugin_id)} is running. `coral plugins` lists them.")
        return found

    def stop_runtimes(self) -> None:
        each_at_once(self.instances.values(), Instance.stop_runtime)

    def close(self) -> None:
        each_at_once(self.instances.values(), Instance.close)

    def _make(self, plugin: Plugin) -> Instance:
        pin = read_pin(self._context.store, plugin.id, plugin.command, plugin.commit)
        made = Instance(self._context, plugin, pin, self._image_for(self._context, plugin, pin), self._watch)
        if former := self.instances.get(plugin.id):
            made.title = former.title  # Else its tab would leave the dashboard while it starts.
        return made


def each_at_once(instances: Iterable[Instance], action: Callable[[Instance], object]) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(action, list(instances)))
