"""The file and line, or the override, that each value of a definition came from."""

from __future__ import annotations

from dataclasses import dataclass, field

from coral.text import one_line
from coral.yaml_text import Key


@dataclass
class Origins:
    """Where each value came from."""

    file: str
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)
    preset: str = ""
    preset_lines: dict[Key, int] = field(default_factory=dict)

    def override_of(self, key: Key) -> str | None:
        return next((word for start, word in self.overrides.items() if key[: len(start)] == start), None)

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(word for word in self.overrides.values() if "=" in word))

    def place(self, key: Key) -> str:
        inner = (word for start, word in self.overrides.items() if start[: len(key)] == key)
        if word := self.override_of(key) or (key not in self.lines and next(inner, None)):
            return f"The override {one_line(word)}"
        if key not in self.lines and key in self.preset_lines:
            return f"{self.preset}:{self.preset_lines[key]}"
        line = next(
            (self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), None
        )
        return f"{self.file}:{line}" if line else self.file
