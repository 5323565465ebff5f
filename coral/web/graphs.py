"""Lays out trees, for lineage and evolution, and a swarm's routes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_MARGIN = 16
MAX_ROUTES = 400


@dataclass(frozen=True)
class Layout:
    width: int
    height: int
    places: dict[str, tuple[int, int]]
    edges: list[tuple[str, str]]
    """Each one's path, and the node that it leads to."""


def tree(parents: Mapping[str, str | None], width: int, height: int) -> Layout:
    """Boxes from left to right. A node's first child is level with it; one with no parent here is a root."""
    children: dict[str | None, list[str]] = {}
    for node, parent in parents.items():
        children.setdefault(parent if parent in parents else None, []).append(node)
    places: dict[str, tuple[int, int]] = {}
    edges, column, row = [], width + 36, height + 12
    floors: dict[int, int] = {}
    waiting = [(root, 0, 0) for root in reversed(children.get(None, []))]
    while waiting:
        # A node and its line of first children take the highest row that is free all along it.
        node, depth, least = waiting.pop()
        line = [node]
        while line[-1] in children:
            line.append(children[line[-1]][0])
        level = max(least, *(floors.get(depth + n, 0) for n in range(len(line))))
        for n, each in enumerate(line):
            floors[depth + n] = level + 1
            x, y = places[each] = (_MARGIN + (depth + n) * column, _MARGIN + level * row)
            if origin := places.get(parents[each] or ""):
                edges.append(
                    (f"M{origin[0] + width} {origin[1] + height // 2}h18V{y + height // 2}H{x}", each)
                )
            waiting += [(child, depth + n + 1, level + 1) for child in reversed(children.get(each, [])[1:])]
        if depth:  # The line that leads to it passes every row above.
            floors[depth - 1] = max(floors[depth - 1], level)
    right, bottom = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    return Layout(right + width + _MARGIN, bottom + height + _MARGIN, places, edges)


def ring(nodes: Sequence[str], routes: Sequence[tuple[str, str]], width: int, height: int) -> Layout:
    """Boxes round an ellipse, with each route curved so that its reverse can be told from it."""
    across = max(width * 0.9, len(nodes) * width * 0.24) * (len(nodes) > 1)
    down = max(height * 1.6, len(nodes) * height * 0.36) * (len(nodes) > 2)
    turn, top = 2 * math.pi / max(len(nodes), 1), _MARGIN + 20
    places = {
        node: (
            round(_MARGIN + across * (1 - math.cos(n * turn))),
            round(top + down * (1 - math.sin(n * turn))),
        )
        for n, node in enumerate(nodes)
    }

    def rim(centre: complex, towards: complex) -> complex:
        way = towards - centre
        return centre + way / max(abs(way.real) / (width / 2 + 4), abs(way.imag) / (height / 2 + 4))

    edges = []
    for sender, to in list(dict.fromkeys(routes))[:MAX_ROUTES]:
        start, end = (complex(*places[node]) + complex(width, height) / 2 for node in (sender, to))
        if sender == to:
            edges.append((f"M{start.real - 14} {start.imag - height / 2}c0 -28 28 -28 28 -4", to))
        else:
            bend = (start + end) / 2 + (end - start) / abs(end - start) * -22j
            points = (
                f"{point.real:.0f} {point.imag:.0f}" for point in (rim(start, bend), bend, rim(end, bend))
            )
            edges.append(("M{}Q{} {}".format(*points), to))
    right, bottom = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    return Layout(right + width + _MARGIN, bottom + height + top, places, edges)
