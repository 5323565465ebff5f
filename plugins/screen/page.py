"""The plugin's page in the dashboard, and what that page fetches."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path

from archive import Archive, Picture, is_id, moment_of

_PAGE_SIZE = 20
_PICTURES: dict[str, tuple[Picture, str]] = {
    "capture": ("image", "image/png"),
    "preview": ("preview", "image/jpeg"),
}


class Page:
    plugin = "screen"
    title = "Screen"

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def render(self) -> str:
        return Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    def read(self, name: str, params: Mapping[str, str], extras: object) -> dict[str, object]:
        if name == "captures":
            return self._captures(params.get("before", ""))
        if name not in _PICTURES:
            return _failure(404, "There is no such resource.")
        kind, content_type = _PICTURES[name]
        try:
            path = self._archive.picture(params.get("activity", ""), params.get("capture", ""), kind)
            return {"contentType": content_type, "body": path.read_bytes()}
        except FileNotFoundError:
            return _failure(404, "There is no such capture.")

    def _captures(self, before: str) -> dict[str, object]:
        if before and not is_id("capture", before):
            return _failure(400, "`before` takes the nextCursor of an earlier answer.")
        until = moment_of(before) if before else float("inf")
        older = (
            {**capture, "activityId": activity["id"], "app": activity["app"]}
            for activity in self._archive.newest_first(until)
            for capture in reversed(activity["captures"])
            if moment_of(capture["id"]) < until
        )
        items = list(itertools.islice(older, _PAGE_SIZE))
        listing = {"items": items, "nextCursor": items[-1]["id"] if next(older, None) else None}
        return {"contentType": "application/json", "body": json.dumps(listing)}


def _failure(status: int, message: str) -> dict[str, object]:
    return {"status": status, "contentType": "text/plain", "body": message}
