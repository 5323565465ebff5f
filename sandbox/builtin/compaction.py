"""Replaces the start of a long conversation with the model's own summary of it."""

from __future__ import annotations

import json
from collections.abc import Callable

from coral.sandbox.builtin.conversation import BYTES_A_TOKEN, Message, estimate
from coral.sandbox.wire import shorten

INSTRUCTIONS = """\
Below is the record of an agent's work, which it is about to forget. Write the notes that it needs to go on:
its task and constraints, what it has learned and changed, what failed, and what is next. Keep exact names,
paths and numbers."""


def compact(messages: list[Message], context_tokens: int, summarize: Callable[[str], str]) -> list[Message]:
    """Keeps the latest steps whole, and the latest task in its own words."""
    cut, room = len(messages), context_tokens // 5
    for index in reversed(range(1, len(messages))):
        if (room := room - estimate(messages[index])) < 0:
            break
        if messages[index]["role"] != "tool":
            cut = index
    earlier, later = messages[:cut], messages[cut:]
    budget = context_tokens * BYTES_A_TOKEN // 2
    lines = [
        f"[{each['role']}] {each['content']} "
        f"{json.dumps(each['tool_calls']) if each.get('tool_calls') else ''}"
        for each in earlier
    ]
    longest = budget
    while longest > 100 and sum(min(len(line), longest) for line in lines) > budget:
        longest = longest * 3 // 4
    notes = summarize(shorten("\n".join(shorten(line, longest) for line in lines), budget))
    task = next(
        (str(each.get("task", each["content"])) for each in earlier[::-1] if each["role"] == "user"), ""
    )
    text = f"Your notes on the work so far:\n{notes}\n\nThe request then was:\n{shorten(task, budget // 4)}"
    # Counts, and signed thoughts, hold only for the conversation as it was.
    kept = [
        {key: value for key, value in each.items() if key not in ("tokens", "thinking")} for each in later
    ]
    return [{"role": "user", "content": text, "task": task}, *kept]
