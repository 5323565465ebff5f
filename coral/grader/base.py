"""The general form of a grader. coral loads only TaskGrader's subclasses; these are for composing one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, runtime_checkable

from coral.types import Score, ScoreBundle, Task

Scoring = Callable[[str, list[Task]], Any]


@runtime_checkable
class GraderInterface(Protocol):
    async def grade(self, codebase_path: str, tasks: list[Task], **kwargs: Any) -> ScoreBundle: ...


class BaseGrader(ABC):
    def __init__(self, name: str, description: str = "", is_public: bool = True, **config: Any) -> None:
        self.name, self.description, self.is_public, self.config = name, description, is_public, config

    @abstractmethod
    async def grade(self, codebase_path: str, tasks: list[Task], **kwargs: Any) -> ScoreBundle: ...


class FunctionGrader(BaseGrader):
    """`func(codebase_path, tasks)` may be async, and returns a number, a Score or a ScoreBundle."""

    def __init__(
        self, name: str, func: Scoring, description: str = "", is_public: bool = True, **config: Any
    ) -> None:
        super().__init__(name, description, is_public, **config)
        self.func = func

    async def grade(self, codebase_path: str, tasks: list[Task], **kwargs: Any) -> ScoreBundle:
        result = self.func(codebase_path, tasks)
        result = await result if isinstance(result, Awaitable) else result
        if isinstance(result, ScoreBundle):
            return result
        score = result if isinstance(result, Score) else Score(float(result), self.name)
        return ScoreBundle({score.name: score}, score.value, self.is_public)


def function_grader(name: str, **options: Any) -> Callable[[Scoring], FunctionGrader]:
    return lambda func: FunctionGrader(name, func, **options)
