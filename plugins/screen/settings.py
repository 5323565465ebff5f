"""What the plugin entry's `env` can change."""

import math
from collections.abc import Mapping


class Settings:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.disabled = env.get("CORAL_SCREEN_DISABLED") == "1"
        self.settle_seconds = _positive(env, "CORAL_SCREEN_SETTLE_SECONDS", 0.75)
        self.quiet_seconds = _positive(env, "CORAL_SCREEN_QUIET_SECONDS", 10)
        self.longest_seconds = _positive(env, "CORAL_SCREEN_LONGEST_SECONDS", 600)
        self.keep_seconds = _positive(env, "CORAL_SCREEN_KEEP_DAYS", 7) * 24 * 3600
        self.keep_bytes = _positive(env, "CORAL_SCREEN_KEEP_MIB", 2048) * 1024**2


def _positive(env: Mapping[str, str], name: str, default: float) -> float:
    try:
        number = float(env.get(name, default))
    except ValueError:
        number = math.nan
    if not number > 0:
        raise ValueError(f"{name} should be a number above 0.")
    return number
