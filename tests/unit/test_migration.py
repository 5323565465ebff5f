import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from coral.blueprint.definition import Migration
from coral.research.migration import Resident, plan_moves

ISLANDS = ["a", "b", "c"]
RESIDENTS = st.lists(
    st.tuples(st.sampled_from(ISLANDS), st.none() | st.integers(-3, 3), st.booleans()), max_size=9
)
WEIGHTINGS = st.sampled_from(["weakest", "score", "uniform", "round_robin"])


@given(RESIDENTS, WEIGHTINGS, st.integers(1, 4))
def test_only_each_islands_best_moves_and_the_islands_get_no_less_even(listed, weighting, most):
    residents = [Resident(str(number), *each) for number, each in enumerate(listed)]
    moves = plan_moves(
        residents, ISLANDS, Migration(dest_weighting=weighting, max_per_cycle=most), 1, random.Random(0)
    )
    before, after = (
        Counter(r.island for r in residents),
        Counter(moves.get(r.id, r.island) for r in residents),
    )
    assert len(moves) <= most and sum(n * n for n in after.values()) <= sum(n * n for n in before.values())
    for mover in (each for each in residents if each.id in moves):
        rivals = [
            r.merit for r in residents if r.island == mover.island and r.eligible and r.merit is not None
        ]
        assert mover.eligible and mover.merit == max(rivals) and moves[mover.id] != mover.island


def test_each_weighting_favours_what_it_says():
    residents = [Resident(name, name, merit, True) for name, merit in zip(ISLANDS, (9, 5, 1), strict=True)]

    def destinations(weighting):
        rules, chance = Migration(dest_weighting=weighting), random.Random(1)
        return [plan_moves(residents, ISLANDS, rules, cycle, chance)["a"] for cycle in range(1, 301)]

    assert destinations("weakest").count("c") > 180 and destinations("score").count("b") > 180
    assert 120 < destinations("uniform").count("b") < 180 and destinations("round_robin")[:3] == [
        "b",
        "c",
        "b",
    ]
