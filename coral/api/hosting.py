"""Starting a run in this process."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coral.api.run import Run
from coral.bundled import find_blueprint
from coral.errors import CoralError
from coral.json_text import words_of
from coral.progress import Progress
from coral.runs.folder import LEDGER

if TYPE_CHECKING:
    from coral.blueprint.grants import Consent
    from coral.context import Approval, Ties
    from coral.harnesses.base import Harness
    from coral.host.host import Host


def opened(
    path: Path,
    folder: Path | str | None,
    overrides: Sequence[str],
    consent: Consent,
    progress: Progress,
    ties: Ties | None = None,
) -> contextlib.AbstractContextManager[Host]:
    """The host of a new run of a task or a snapshot, or of a stopped run, ready for its `run`."""
    from coral.context import Ties
    from coral.host import opening

    ties = ties or Ties()
    # What holds a blueprint's file is that blueprint, whatever else it has brought along.
    if not (path / LEDGER).is_file() or any(
        (path / name).exists() for name in ("task.yaml", "snapshot.json")
    ):
        named = words_of({"workspace.run_dir": folder} if folder else {})
        return opening.start(find_blueprint(path), [*overrides, *named], consent, progress, ties)
    if folder:
        raise CoralError(f"{path} is a run already, so it takes no other folder.")
    return opening.resume(path.resolve(), overrides, consent, progress, ties=ties)


class HostedRun(Run):
    """A run that a thread of this process hosts. Leaving its `with` block stops it."""

    def __init__(self, opening: contextlib.AbstractContextManager[Host]) -> None:
        with contextlib.ExitStack() as stack:
            self.host = stack.enter_context(opening)
            super().__init__(self.host.context.folder.path)
            self.folder.socket.unlink(missing_ok=True)
            stack = stack.pop_all()
        self._fault: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(stack,), daemon=True)
        _hosted.add(self)
        _stop_hosted_at_exit()
        self._thread.start()
        while self._thread.is_alive() and not self.folder.socket.exists():
            time.sleep(0.005)

    def __exit__(self, *raised: object) -> None:
        try:
            self.stop(now=any(raised))
        finally:
            super().__exit__()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has stopped. Raises the fault that stopped it, if one did."""
        self._thread.join(seconds)
        if self._fault:
            fault, self._fault = self._fault, None
            raise fault
        return not self._thread.is_alive()

    def stop(self, *, now: bool = False, wait: bool = True) -> None:
        if self._thread.is_alive():
            self.host.stop(now=now)
        self.wait(None if wait else 0)

    def _run(self, stack: contextlib.ExitStack) -> None:
        try:
            with stack:
                self.host.run()
        except Exception as error:
            self._fault = error
        finally:
            _hosted.remove(self)

    def _end(self) -> None:
        self.host.stop(now=True)
        self._thread.join()


_hosted: set[HostedRun] = set()


@functools.cache
def _stop_hosted_at_exit() -> None:
    def stop_all() -> None:
        for run in list(_hosted):
            run._end()

    # A host needs executors, which close before `atexit` in a hook of this kind. Later hooks run first.
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(stop_all)  # type: ignore[attr-defined]


def start(
    path: Path | str,
    folder: Path | str | None = None,
    *,
    overrides: Mapping[str, object] | None = None,
    yes: bool = False,
    grants: Sequence[str] = (),
    harnesses: Sequence[type[Harness]] = (),
    approval: Approval | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    progress: Progress | None = None,
) -> HostedRun:
    """Starts a task or a snapshot in `folder`, or carries on with a stopped run. Returns once it is going."""
    from coral.blueprint.grants import Consent
    from coral.context import Ties
    from coral.harnesses import register

    for harness in harnesses:
        register(harness)
    consent, ties = Consent(yes, grants), Ties(approval, on_event)
    return HostedRun(
        opened(Path(path), folder, words_of(overrides or ()), consent, progress or Progress(), ties)
    )


def open_run(path: Path | str | None = None) -> Run:
    """A run's folder, its name under `results/`, or an archive. By default, the newest."""
    return Run.find(path)
