"""Removes what coral left on the engine. It goes by coral's own labels and names, and never by force."""

from __future__ import annotations

import contextlib

from coral.engine.client import Engine, EngineError
from coral.engine.spec import VERSION_LABEL
from coral.images.builder import REPOSITORY
from coral.images.steps import library_digest


def prune(*, every_image: bool, dry_run: bool) -> dict[str, list[str]]:
    engine = Engine()
    abandoned = [container["Id"] for container in engine.abandoned_containers()]
    in_use = {container["ImageID"] for container in engine.containers() if container["Id"] not in abandoned}
    images = {image["Id"]: image for image in engine.images()}
    needed = set()
    for image_id in in_use:
        while image_id in images:
            needed.add(image_id)
            image_id = images[image_id].get("ParentId")
    # Newest first, so that an image goes before the one it was built on.
    unwanted = [
        tag
        for image in sorted(images.values(), key=lambda image: image["Created"], reverse=True)
        if image["Id"] not in needed
        and (every_image or image["Labels"].get(VERSION_LABEL) not in (None, "", library_digest()))
        for tag in image["RepoTags"] or ()
        if tag.startswith(f"{REPOSITORY}:")
    ]
    if not dry_run:
        for container in abandoned:
            engine.remove_container(container)
        for tag in unwanted:
            with contextlib.suppress(EngineError):  # Someone has just started to use it.
                engine.remove_image(tag)
        unwanted = [tag for tag in unwanted if not engine.find_image(tag)]
    return {"containers": [container[:12] for container in abandoned], "images": unwanted}
