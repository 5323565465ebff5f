"""Teams of coding agents in containers, with sealed grading and a verifiable history."""

__version__ = "0.1.0"

# Every container and every command imports this package, so its exports load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.types import Attempt, Score, ScoreBundle, Task

__all__ = ["Attempt", "Score", "ScoreBundle", "Task"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'coral' has no attribute {name!r}")
    from coral import types

    return getattr(types, name)
