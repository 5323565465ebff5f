"""Tokens and money: what was spent, and the caps on it."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from coral.text import count


@dataclass(frozen=True)
class Spending:
    calls: int = 0
    estimated_calls: int = 0
    input_tokens: int = 0
    """All of the input, cached or not."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    cost_usd: float = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Spending) -> Spending:
        return Spending(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __str__(self) -> str:
        remarks = [
            f"{self.cache_read_tokens:,} from the cache" if self.cache_read_tokens else "",
            f"{self.unpriced_tokens:,} with no known price" if self.unpriced_tokens else "",
            f"{count(self.estimated_calls, 'call')} estimated" if self.estimated_calls else "",
        ]
        more = ", ".join(filter(None, remarks))
        return f"{dollars(self.cost_usd)}, {count(self.tokens, 'token')}" + (f" ({more})" if more else "")


@dataclass(frozen=True)
class Caps:
    cost_usd: float
    tokens: int
    unpriced_only: bool
    """Whether `tokens` counts only the models that have no known price."""

    def reached(self, spent: Spending) -> tuple[str, str] | None:
        """The key under `run.stop` that raises the cap, and what happened."""
        if round(spent.cost_usd, 9) >= self.cost_usd:
            return "max_cost_usd", f"it reached its spending cap of {dollars(self.cost_usd)}"
        if (spent.unpriced_tokens if self.unpriced_only else spent.tokens) >= self.tokens:
            return "max_tokens", f"it reached its cap of {count(self.tokens, 'token')}"
        return None


class Purse:
    """Caps, with what has been spent and what open calls could still cost. Several runs may share one.

    A call begins only if the caps would still have room should every open call cost its worst. So parallel
    calls cannot multiply an overrun: the total passes a cap by one call at most.
    """

    changed = threading.Condition()
    """One for all, since a call may need room in two."""

    def __init__(self, caps: Caps, spent: Spending) -> None:
        self.caps = caps
        self.spent = spent
        self.promised: dict[str, Spending] = {}

    def reached(self) -> tuple[str, str] | None:
        return self.caps.reached(self.spent)

    def has_room(self) -> bool:
        return not self.caps.reached(sum(self.promised.values(), self.spent))

    def settle(self, call_id: str, spent: Spending) -> None:
        with self.changed:
            self.promised.pop(call_id, None)
            self.spent += spent
            self.changed.notify_all()


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.095 or not amount else f"${amount:.4f}"
