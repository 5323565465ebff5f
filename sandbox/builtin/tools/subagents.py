from __future__ import annotations

from collections.abc import Sequence

from coral.errors import Refused
from coral.sandbox.builtin.tools.base import Workplace, tool
from coral.sandbox.wire import shorten

_MAX_TASKS = 16


@tool(needs="subagent_limit")
def subagents(place: Workplace, *, tasks: Sequence[str]) -> str:
    """Gives independent tasks to helpers that work at once, and returns their answers. A helper knows only
    its task, and as a rule can only read."""
    from concurrent.futures import ThreadPoolExecutor

    if not 0 < len(tasks) <= _MAX_TASKS:
        raise Refused(f"Give 1 to {_MAX_TASKS} tasks.")
    with ThreadPoolExecutor(place.options.subagent_limit) as pool:
        answers = list(pool.map(place.delegate, tasks))
    share = place.options.max_output_bytes // len(tasks)
    return "\n\n".join(f"Task {number}: {shorten(text, share)}" for number, text in enumerate(answers, 1))
