"""Removes a killed host's containers, even those that would not exit when their input ended."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from coral.engine.client import Engine, EngineError
from coral.engine.spec import HOST_LABEL
from coral.janitor import if_killed


@contextlib.contextmanager
def janitor(engine: Engine) -> Iterator[None]:
    # -P keeps the current folder, which may be a blueprint's, off the import path.
    with if_killed(sys.executable, "-P", "-m", __name__, engine.host_id):
        try:
            yield
        finally:
            engine.stop_creating()
            with contextlib.suppress(EngineError):
                _remove_all(engine, engine.host_id)


def _remove_all(engine: Engine, host_id: str) -> None:
    for container in engine.containers(f"{HOST_LABEL}={host_id}"):
        engine.remove_container(container["Id"])


if __name__ == "__main__":
    # The later rounds catch a container that the engine was still creating.
    for pause in (0, 1, 3):
        time.sleep(pause)
        with contextlib.suppress(EngineError):
            _remove_all(Engine(), sys.argv[1])
