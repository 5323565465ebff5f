"""Chooses who moves to which island."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coral.blueprint.definition import Migration


@dataclass(frozen=True)
class Resident:
    id: str
    island: str
    merit: float | None
    """The best of its recent attempts; larger is better."""
    eligible: bool


def plan_moves(
    residents: Sequence[Resident], islands: Sequence[str], rules: Migration, cycle: int, chance: random.Random
) -> dict[str, str]:
    """Destinations by agent. No move makes the islands less even, so even ones swap."""
    ranked = sorted(
        (each for each in residents if each.merit is not None), key=lambda each: -(each.merit or 0)
    )
    nominees: dict[str, Resident] = {}
    for resident in ranked:
        if resident.eligible:
            nominees.setdefault(resident.island, resident)
    standings = list(dict.fromkeys([*(each.island for each in ranked), *islands]))
    sizes = Counter(each.island for each in residents)
    moves: dict[str, str] = {}
    for origin, nominee in nominees.items():
        room = rules.max_per_cycle - len(moves)
        partners = {name for name, each in nominees.items() if each.id not in moves and room >= 2}
        options = [
            name
            for name in standings
            if name != origin and (name in partners or (room >= 1 and sizes[name] < sizes[origin]))
        ]
        if nominee.id in moves or not options:
            continue
        destination = moves[nominee.id] = _choose(options, origin, islands, rules, cycle, chance)
        if sizes[destination] < sizes[origin]:
            sizes.update({destination: 1, origin: -1})
        else:
            moves[nominees[destination].id] = origin
    return moves


def _choose(
    best_first: list[str],
    origin: str,
    islands: Sequence[str],
    rules: Migration,
    cycle: int,
    chance: random.Random,
) -> str:
    if rules.dest_weighting == "round_robin":
        onward = sorted(
            best_first, key=lambda name: (islands.index(name) - islands.index(origin)) % len(islands)
        )
        return onward[(cycle - 1) % len(onward)]
    places = range(1, len(best_first) + 1)
    weights = {"weakest": places, "score": places[::-1], "uniform": None}[rules.dest_weighting]
    return chance.choices(best_first, weights)[0]
