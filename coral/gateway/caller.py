"""Who is calling a model. It is fixed by the channel that a call arrives on, never by the call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from coral.gateway.screening import Rejection

MAX_REQUEST = 32 * 1024**2
_MAX_HELD = 2 * MAX_REQUEST


@dataclass
class Caller:
    id: str
    """`agent/ID`, or `grader`."""
    models: Collection[str]
    research: bool = False
    on_refusal: Callable[[str, str], object] = lambda subject, reason: None
    outlasts_stop: bool = False
    """A grading goes on while the run drains its queue."""
    out_of_budget: bool = False
    turn_id: str | None = None
    may_call: Callable[[str], bool] = lambda model: True
    """Asked before each call. After a no, the call is held until its client goes away."""

    last_active: float = 0
    last_status: int = 0
    """The answer to its latest call."""
    was_forwarded: bool = False
    """Whether that answer was the upstream's."""
    delays: int = 0
    """Answers in a row that began well, and then said that the upstream was busy."""
    _waiting: str = ""
    _waiting_until: float = 0
    _held: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def waiting(self) -> str:
        """Why the gateway is holding one of its calls back, if it is."""
        return self._waiting if time.monotonic() < self._waiting_until else ""

    @property
    def is_upstream_down(self) -> bool:
        return self.last_status == 429 or self.last_status >= 500

    @property
    def is_upstream_at_fault(self) -> bool:
        """With a 403 or a 404, the key may not use that model, or there is none."""
        return self.is_upstream_down or (self.was_forwarded and self.last_status in (403, 404))

    def note_wait(self, reason: str, seconds: float) -> None:
        self._waiting, self._waiting_until = reason, time.monotonic() + seconds + 0.5

    def hold(self, size: int) -> None:
        """Counts bytes of its requests that are in the host's memory. A negative size gives them back."""
        with self._lock:
            self._held += size
            if size > 0 and self._held > _MAX_HELD:
                raise Rejection(503, f"Its open requests hold over {_MAX_HELD >> 20} MiB. Try again.")
