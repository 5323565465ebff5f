"""Activities on disk: a folder each, with a record and its pictures."""

import json
import re
import shutil
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypedDict

Picture = Literal["image", "preview"]
_SUFFIXES = {"image": "png", "preview": "jpg"}


class Capture(TypedDict):
    id: str
    capturedAt: str
    ocr: str


class Activity(TypedDict):
    id: str
    app: str
    startedAt: str
    endedAt: str | None
    announced: bool
    captures: list[Capture]


def id_at(kind: str, moment: float) -> str:
    """Ids sort by time."""
    return f"{kind}_{round(moment * 1e6):016}"


def moment_of(id: str) -> float:
    return int(id.partition("_")[2]) / 1e6


def is_id(kind: str, text: str) -> bool:
    return bool(re.fullmatch(kind + "_[0-9]{16}", text))


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Archive:
    def __init__(self, state: str) -> None:
        self._root = Path(state, "activities")

    def find(self, id: str) -> Activity | None:
        if not is_id("activity", id):
            return None
        try:
            activity: Activity = json.loads((self._root / id / "activity.json").read_bytes())
        except (FileNotFoundError, ValueError):  # Expired just now, or cut short by a power failure.
            return None
        return activity

    def newest_first(self, until: float = float("inf")) -> Iterator[Activity]:
        found = (self.find(id) for id in self._ids() if moment_of(id) <= until)
        return (activity for activity in found if activity)

    def picture(self, activity_id: str, capture_id: str, kind: Picture) -> Path:
        if not (is_id("activity", activity_id) and is_id("capture", capture_id)):
            raise FileNotFoundError("There is no such capture.")
        return self._root / activity_id / f"{capture_id}.{_SUFFIXES[kind]}"

    def save_picture(self, activity_id: str, capture_id: str, kind: Picture, content: bytes) -> None:
        _write(self.picture(activity_id, capture_id, kind), content)

    def save(self, activity: Activity) -> None:
        _write(self._root / activity["id"] / "activity.json", json.dumps(activity).encode())

    def size(self, id: str) -> int:
        return sum(file.stat().st_size for file in (self._root / id).glob("*"))

    def prune(self, seconds: float, room: float, spare: str | None = None) -> None:
        """Keeps the newest that fit, and the one to spare."""
        for id in self._ids():
            room -= self.size(id)
            if id != spare and (room < 0 or time.time() - moment_of(id) > seconds):
                shutil.rmtree(self._root / id)

    def _ids(self) -> list[str]:
        names = (folder.name for folder in self._root.glob("*"))
        return sorted((name for name in names if is_id("activity", name)), reverse=True)


def _write(path: Path, content: bytes) -> None:
    """At one stroke, since the command reads from another process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.replace(path)
