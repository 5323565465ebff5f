"""Wraps text for a terminal."""

from wcwidth import wcswidth


def pad(line: str, columns: int) -> str:
    return line + " " * (columns - wcswidth(line))


def wrap(text: str, columns: int) -> list[str]:
    """A word that is too wide gets a line of its own."""
    lines: list[str] = []
    for word in text.split():
        if lines and len(f"{lines[-1]} {word}") <= columns:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
