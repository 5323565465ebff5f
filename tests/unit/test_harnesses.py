import pytest

from coral.harnesses.base import Setup
from coral.harnesses.cursor_agent import CursorAgent

DELTA, BEFORE_A_TOOL = {"timestamp_ms": 1}, {"timestamp_ms": 1, "model_call_id": "m"}


@pytest.mark.parametrize(
    ("streamed", "events", "texts"),
    [
        (True, [("a", DELTA), ("b", DELTA), ("ab", BEFORE_A_TOOL), ("c", DELTA), ("c", {})], ["a", "b", "c"]),
        (False, [("ab", BEFORE_A_TOOL), ("c", {})], ["ab", "c"]),
    ],
)
def test_what_cursor_says_is_read_once(streamed, events, texts):
    cursor = CursorAgent(Setup(options={"stream_partial_output": streamed}))
    said = ({"type": "assistant", "message": {"content": [{"text": text}]}, **more} for text, more in events)
    steps = [step for event in said for step in cursor.read(event)]
    assert [(step.text, step.partial) for step in steps] == [(text, streamed) for text in texts]
