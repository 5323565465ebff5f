"""Gathers captures into activities, and announces each once it is closed and saved."""

import contextlib
import sys
import time
from collections.abc import Callable

from archive import Activity, Archive, id_at, moment_of, timestamp
from frames import BadFrame, Frame
from ocr import read_text
from settings import Settings

# One command can export 500 files and 128 MiB, and a capture is two files.
_MAX_CAPTURES = 200
_MAX_BYTES = 64 * 1024**2
_RETRY_SECONDS = 5
_PRUNE_SECONDS = 600


class Recorder:
    """For one thread."""

    def __init__(self, archive: Archive, settings: Settings, emit: Callable[[object], object]) -> None:
        self._archive = archive
        self._settings = settings
        self._emit = emit
        self._unannounced = [each for each in archive.newest_first() if not each["announced"]][::-1]
        self._open: Activity | None = None
        for activity in self._unannounced:
            if not activity["endedAt"]:
                self._open = activity
        if self._open:
            self._unannounced.remove(self._open)
        self._last = self._last_saved_frame()
        self._announce_at = self._prune_at = 0.0

    def record(self, frame: Frame) -> None:
        if not frame.differs_from(self._last):
            return
        if self._open and (self._open["app"] != frame.app or self._is_full(self._open, frame.taken_at)):
            self._close(self._open)
        activity: Activity = self._open or {
            "id": id_at("activity", frame.taken_at),
            "app": frame.app,
            "startedAt": timestamp(frame.taken_at),
            "endedAt": None,
            "announced": False,
            "captures": [],
        }
        id, text = id_at("capture", frame.taken_at), read_text(frame.grey)
        image, preview = frame.image_and_preview()
        self._archive.save_picture(activity["id"], id, "image", image)
        self._archive.save_picture(activity["id"], id, "preview", preview)
        activity["captures"].append({"id": id, "capturedAt": timestamp(frame.taken_at), "ocr": text})
        self._archive.save(activity)
        self._open, self._last = activity, frame

    def do_what_is_due(self, is_changing: bool) -> None:
        now, settings = time.time(), self._settings
        if activity := self._open:
            is_quiet = now - moment_of(activity["captures"][-1]["id"]) >= settings.quiet_seconds
            if (is_quiet and not is_changing) or self._is_too_long(activity, now):
                self._close(activity)
        if now >= self._prune_at:
            self._prune_at = now + _PRUNE_SECONDS
            self._archive.prune(settings.keep_seconds, settings.keep_bytes, self._open and self._open["id"])
        if now >= self._announce_at:
            self._announce()

    def _is_too_long(self, activity: Activity, now: float) -> bool:
        return now - moment_of(activity["id"]) >= self._settings.longest_seconds

    def _is_full(self, activity: Activity, now: float) -> bool:
        return (
            self._is_too_long(activity, now)
            or len(activity["captures"]) >= _MAX_CAPTURES
            or self._archive.size(activity["id"]) >= _MAX_BYTES
        )

    def _close(self, activity: Activity) -> None:
        activity["endedAt"] = activity["captures"][-1]["capturedAt"]
        self._archive.save(activity)
        self._unannounced.append(activity)
        self._open, self._prune_at = None, 0

    def _announce(self) -> None:
        while self._unannounced:
            if activity := self._archive.find(self._unannounced[0]["id"]):
                content = [{"type": "screen.activity", "activityId": activity["id"]}]
                # By this reference the host drops a repeat, after a crash between emitting and saving.
                data = {"content": content, "source": {"externalRef": activity["id"]}}
                try:
                    self._emit({"type": "communication.sent", "data": data})
                except Exception as refusal:
                    print(f"{activity['id']} will be announced later: {refusal}", file=sys.stderr)
                    self._announce_at = time.time() + _RETRY_SECONDS
                    return
                activity["announced"] = True
                self._archive.save(activity)
            del self._unannounced[0]

    def _last_saved_frame(self) -> Frame | None:
        if activity := next(self._archive.newest_first(), None):
            path = self._archive.picture(activity["id"], activity["captures"][-1]["id"], "image")
            with contextlib.suppress(FileNotFoundError, BadFrame):
                return Frame(path.read_bytes(), activity["app"])
        return None
