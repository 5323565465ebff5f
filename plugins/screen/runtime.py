"""Takes frames from `coral screen`, and records them on a thread of its own."""

import threading
import traceback
from typing import Any
from urllib.parse import unquote

from archive import Archive
from bursts import Burst
from frames import BadFrame
from ocr import require_tesseract
from page import Page
from recorder import Recorder
from settings import Settings

_TICK_SECONDS = 0.1
_REST_SECONDS = 5
_STOP_SECONDS = 3
_MAX_APP_NAME = 100


class Screen:
    def __init__(self, context: Any) -> None:
        archive, self._settings = Archive(context.stateRoot), Settings(context.env)
        if not self._settings.disabled:
            require_tesseract()
        self.view = Page(archive)
        self._burst = Burst(self._settings.settle_seconds)
        self._recorder = Recorder(archive, self._settings, context.emit)
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def receive(self, request: Any) -> dict[str, object]:
        if request.path != "frames":
            return {"status": 404, "body": "Frames go to the path `frames`."}
        if self._settings.disabled:
            return {"status": 403, "body": "Screen capture is turned off by CORAL_SCREEN_DISABLED=1."}
        try:
            self._burst.add(request.body, unquote(request.headers.get("x-app", ""))[:_MAX_APP_NAME])
        except BadFrame as problem:
            return {"status": 400, "body": str(problem)}
        return {"status": 202}

    def stop(self) -> None:
        self._stopping.set()
        self._worker.join(_STOP_SECONDS)

    def _work(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                # First, so that a full disk gets pruned even though every recording fails.
                self._recorder.do_what_is_due(self._burst.is_going)
                if frame := self._burst.take_if_settled():
                    self._recorder.record(frame)
            except Exception:
                traceback.print_exc()
                self._stopping.wait(_REST_SECONDS)


def start(context: Any) -> Screen:
    return Screen(context)
