"""How a task's scores came about. A long run is sampled, so the answers stay small."""

from __future__ import annotations

import json
from typing import Any, Literal, cast, get_args

from coral.errors import Refused
from coral.ledger.state import State
from coral.runs.shapes import Point, ScoreHistory
from coral.types import Attempt

MAX_SERIES = 8
MAX_RELATIVES = 160
_POINTS_A_SERIES = 60
_SAMPLE = 300
_ANCESTORS = 60
_CHILDREN = 12
_COLUMNS = ", ".join(f"p.{name}" for name in Point.__annotations__)
_AMONG = "IN (SELECT value FROM json_each(?))"
_BESTS = "bests JOIN progress p USING (number) WHERE subject"
Grouping = Literal["run", "agent", "island"]


def score_history(state: State, by: Grouping) -> ScoreHistory:
    """Each new best of the run, or of its leading agents or islands, and an even sample of all results."""
    if by not in get_args(Grouping):
        raise Refused(f"Scores are grouped by one of: {', '.join(get_args(Grouping))}.")
    agents = state.agents()
    names = {"run": [""], "agent": [a.id for a in agents], "island": sorted({a.island for a in agents})}[by]
    latest = "SELECT merit, rank FROM bests WHERE subject = ? ORDER BY rank DESC LIMIT 1"
    subjects = {name or "run": f"{by}/{name}" if name else "run" for name in names}
    leaders = sorted(
        ((*row, name) for name in subjects for row in state.rows(latest, subjects[name])), reverse=True
    )
    ranks = {name: int(rank) for _, rank, name in leaders[:MAX_SERIES]}
    query = f"SELECT {_COLUMNS} FROM {_BESTS} = ? AND rank {_AMONG} ORDER BY rank"
    ((total,),) = state.rows("SELECT coalesce(max(number), 0) FROM progress")
    return {
        "bests": {
            name: _points(state, query, subjects[name], _spread(ranks[name], _POINTS_A_SERIES))
            for name in subjects
            if name in ranks
        },
        "sample": _points(
            state,
            f"SELECT {_COLUMNS} FROM progress p WHERE number {_AMONG} ORDER BY 1",
            _spread(total, _SAMPLE),
        ),
    }


def improvements(state: State, count: int) -> list[Attempt]:
    """The latest attempts that raised the run's best and beat the seed, newest first."""
    query = f"SELECT commit_hash FROM {_BESTS} = 'run' ORDER BY rank DESC LIMIT ?"
    bests = [state.find_attempt(commit) for (commit,) in state.rows(query, count)]
    run = state.run()
    if not (seed := state.attempt(run.seed)) or seed.score is None:
        return bests
    return [
        each for each in bests if each.score is not None and run.sign * each.score > run.sign * seed.score
    ]


def family(state: State, focus: str) -> list[dict[str, Any]]:
    """An attempt, its ancestors and then their best descendants, each with its number of children."""
    line = [focus]
    while len(line) < _ANCESTORS and (parent := state.find_attempt(line[-1]).parent_hash):
        line.append(parent)
    found, on_line = dict.fromkeys(line), set(line)
    for commit in (waiting := list(line)):
        for child in children(state, commit, _CHILDREN) if len(found) < MAX_RELATIVES else ():
            if child.commit_hash not in found:
                found[child.commit_hash] = None
                waiting.append(child.commit_hash)
    return [
        {
            "attempt": state.find_attempt(commit),
            "children": state.rows("SELECT count(*) FROM attempts WHERE parent_hash = ?", commit)[0][0],
            "is_ancestor": commit in on_line,
        }
        for commit in found
    ]


def children(state: State, commit: str, count: int) -> list[Attempt]:
    query = "SELECT shown FROM attempts WHERE parent_hash = ? ORDER BY merit DESC LIMIT ?"
    return [Attempt(**json.loads(shown)) for (shown,) in state.rows(query, commit, count)]


def builds(state: State, count: int) -> list[tuple[str, str, int]]:
    """How often each agent built on each other one."""
    return state.rows(
        "SELECT * FROM builds WHERE on_agent_id NOT IN (agent_id, 'seed') ORDER BY times DESC LIMIT ?", count
    )


def _spread(last: int, most: int) -> str:
    """Numbers from 1 to `last`, with both ends."""
    return json.dumps([1 + round(step * (last - 1) / (most - 1)) for step in range(most)])


def _points(state: State, query: str, *values: object) -> list[Point]:
    return [
        cast(Point, dict(zip(Point.__annotations__, row, strict=True))) for row in state.rows(query, *values)
    ]
