"""Boils a burst of changing frames down to its last."""

import threading
import time

from frames import Frame

_LONGEST_SECONDS = 5  # A video never settles.


class Burst:
    def __init__(self, settle_seconds: float) -> None:
        self._settle_seconds = settle_seconds
        self._lock = threading.Lock()
        self._latest: Frame | None = None
        self._began_at: float | None = None

    @property
    def is_going(self) -> bool:
        return self._began_at is not None

    def add(self, png: bytes, app: str) -> None:
        with self._lock:  # Around the decoding too, which takes much memory.
            if (frame := Frame(png, app)).differs_from(self._latest):
                self._latest, self._began_at = frame, self._began_at or frame.taken_at

    def take_if_settled(self) -> Frame | None:
        with self._lock:
            if not self._latest or self._began_at is None:
                return None
            settled_at = self._latest.taken_at + self._settle_seconds
            if time.time() < min(settled_at, self._began_at + max(_LONGEST_SECONDS, self._settle_seconds)):
                return None
            self._began_at = None
            return self._latest
