"""Sandboxes started ahead of need. Each is handed out once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

from coral.engine.sandbox import Sandbox


class Holder(Protocol):
    sandbox: Sandbox


_T = TypeVar("_T", bound=Holder)


class WarmPool(Generic[_T]):
    def __init__(self, start: Callable[[str], _T], warm: Callable[[_T], object], size: int) -> None:
        """`start` is given the CPUs to use, or nothing for any. A pool that names them has no spares."""
        self._start = start
        self._warm = warm
        self._most = size
        self._size = min(size, 1)
        """It grows whenever the spares did not keep up."""
        self._has_refilled = False
        self._waiting: deque[Future[_T]] = deque()
        self._open: set[Sandbox] = set()
        self._threads = ThreadPoolExecutor(2 * size + 2)
        self._lock = threading.Lock()
        self._closed = False

    def take(self, cpuset: str) -> _T:
        while True:
            with self._lock:
                future = self._waiting.popleft() if self._waiting else None
                if self._has_refilled and not (future and future.done()):
                    self._size = min(self._size + 1, self._most)
            if future is None:
                return self._launch(cpuset)
            holder = future.result()
            if not holder.sandbox.stopped:
                return holder
            # It died while it waited, which is no fault of the next attempt. `tidy` clears it away.

    def tidy(self, *, refill: bool) -> None:
        """In the background, removes the containers of stopped sandboxes and starts spare ones."""
        with self._lock:
            for sandbox in [sandbox for sandbox in self._open if sandbox.stopped]:
                self._open.remove(sandbox)
                self._threads.submit(sandbox.close)
            while refill and not self._closed and len(self._waiting) < self._size:
                self._has_refilled = True
                self._waiting.append(self._threads.submit(self._launch_and_warm))

    def close(self) -> None:
        """Stops every sandbox that came from here, in use or not."""
        with self._lock:
            self._closed = True
            for sandbox in self._open:
                sandbox.stop()
                self._threads.submit(sandbox.close)
            self._open.clear()
        self._threads.shutdown()

    def _launch(self, cpuset: str = "") -> _T:
        holder = self._start(cpuset)
        with self._lock:
            if not self._closed:
                self._open.add(holder.sandbox)
                return holder
        holder.sandbox.close()
        return holder

    def _launch_and_warm(self) -> _T:
        holder = self._launch()
        try:
            self._warm(holder)
        except ConnectionError as error:
            holder.sandbox.explain(error)
        return holder
