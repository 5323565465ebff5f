from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from coral.engine.client import Engine
from coral.engine.spec import Limits
from coral.progress import Progress
from coral.settings import Settings


@dataclass(frozen=True)
class Site:
    """Where, and with what rights, images are built."""

    engine: Engine
    settings: Settings
    progress: Progress
    limits: Limits
    grants: Mapping[str, str]
