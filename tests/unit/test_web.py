import io
import itertools
import json
import math

from hypothesis import given
from hypothesis import strategies as st

from coral.runs.trajectory import last_entries
from coral.store import patches
from coral.web import charts, diffs, graphs


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5), st.floats(0, 1e8))
def test_any_finite_scores_fit_the_chart(scores, seconds):
    points = [
        {"number": n, "score": score, "seconds": seconds, "cost_usd": 0} for n, score in enumerate(scores)
    ]
    chart = charts.chart({"bests": {"run": points}, "sample": points}, "seconds")
    places = [place for x, y, _ in chart.lines[0]["points"] for place in (x, y)] + [
        y for y, _ in chart.y_ticks
    ]
    assert (
        all(math.isfinite(place) and 0 <= place <= 100 for place in places) and 1 <= len(chart.y_ticks) <= 8
    )


@given(st.lists(st.integers(0, 30), max_size=30))
def test_a_trees_boxes_never_overlap_and_children_lie_to_the_right(choices):
    parents = {str(n): str(choice) if choice < n else None for n, choice in enumerate(choices)}
    places = graphs.tree(parents, 100, 40).places
    assert places.keys() == parents.keys()
    assert all(
        abs(a[0] - b[0]) > 100 or abs(a[1] - b[1]) > 40 for a, b in itertools.combinations(places.values(), 2)
    )
    assert all(places[node][0] > places[parent][0] for node, parent in parents.items() if parent)


def patch(name, lines):
    return (
        f"diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n@@ -7,2 +7,2 @@\n same\n-old\n"
        + "+new\n" * lines
    )


def test_large_files_are_cut_and_marked_and_a_small_one_after_them_is_whole():
    whole = "".join(patch(f"big {n}", 100_000) for n in range(20)) + patch("small", 1)
    abridged = patches.abridge(io.BytesIO(whole.encode()), patches.MAX_FILE_BYTES)
    assert len(abridged) < 1.01 * patches.MAX_BYTES and abridged.count(patches.CUT) == 20
    (*big, small), hidden = diffs.Budget().files(abridged)
    assert (hidden, small.name, small.is_cut) == (0, "small", False) and all(file.is_cut for file in big)
    assert small.rows[1:] == [("same", 7, 7, " same"), ("del", 8, None, "-old"), ("add", None, 8, "+new")]


def test_paging_back_through_a_trajectory_gives_each_step_once(tmp_path):
    steps = [{"text": "x" * (n * 37 % 500), "n": n} for n in range(200)]
    for name, part in (("log.1", steps[:90]), ("log", steps[90:])):
        (tmp_path / name).write_text("".join(json.dumps(step) + "\n" for step in part))
    found, before = last_entries(tmp_path / "log", None, 300)
    while before:
        page, before = last_entries(tmp_path / "log", before, 300)
        found = page + found
    assert found == steps
