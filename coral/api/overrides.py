from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence


def words_of(overrides: Mapping[str, object] | Sequence[str]) -> list[str]:
    """As on the command line."""
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [
        f"{key}={json.dumps(value, ensure_ascii=False, default=os.fspath)}"
        for key, value in overrides.items()
    ]
