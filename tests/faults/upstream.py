"""A model that numbers its answers by their token counts, and can be told to misbehave."""

import collections
import itertools
import time

from tests.models import Fail, Say

MODEL = "claude-haiku-4-5"


def _stall(seen):
    while not seen.hung_up():
        time.sleep(0.05)


def _cut(_seen):
    raise ConnectionAbortedError


def _then_cut(data):
    return lambda seen: _cut(seen.write(data))


_NONSENSE = b"""data: {"type": [], "delta": 7, "choices": 1, "message": {"usage": {"input_tokens": -1}}}

data: {"type": "content_block_delta", "index": "x"}

"""
# What it does after the first event of a stream, or else in place of an answer.
MIDWAY = {
    "stall midway": _stall,
    "cut stream": _cut,
    "cut event": _then_cut(b'data: {"type": "content_bl'),
    "binary garbage": _then_cut(b"data: " + bytes(range(256)) * 64),
    "wrong shapes": lambda seen: seen.write(_NONSENSE),
}
INSTEAD = {
    "stall at once": _stall,
    "hang up": lambda seen: None,
    "not a stream": lambda seen: Fail(200, ["<html>"]),
    "false encoding": lambda seen: Fail(200, headers={"Content-Encoding": "gzip"}),
    "not HTTP": lambda seen: Fail(99),
    "server error": lambda seen: Fail(500),
}


class Upstream:
    def __init__(self):
        self.faults = collections.deque()
        """The names of those to come, one a call."""
        self.begun = []
        """The numbers of the answers that it began."""
        self.others = 0
        self.answer = lambda seen, **facts: Say(**facts)
        self._numbers = itertools.count(1)

    def __call__(self, seen):
        fault = None
        try:
            fault = self.faults.popleft()
        except IndexError:
            time.sleep(0.05)  # So that kills find calls open.
        if fault in INSTEAD:
            self.others += 1
            return INSTEAD[fault](seen)
        self.begun.append(number := next(self._numbers))
        return self.answer(seen, tokens=(number, 0, 10), midway=MIDWAY.get(fault))

    def check(self, charged, unsent):
        """Up to `unsent` calls may have been charged that a fault kept from arriving."""
        assert len({call["callId"] for call in charged}) == len(charged)
        exact = collections.Counter(call["inputTokens"] for call in charged if not call["estimated"])
        assert not exact - collections.Counter(self.begun), "a call was charged twice"
        assert len(self.begun) <= len(charged) <= len(self.begun) + self.others + unsent, (
            f"{len(charged)} calls were charged, and {len(self.begun)} answered"
        )
