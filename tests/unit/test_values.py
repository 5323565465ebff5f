import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral.sandbox.grading import values
from coral.sandbox.wire import Malformed
from coral.types import Score, ScoreBundle

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
PLAIN = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner),
    max_leaves=12,
)


@given(PLAIN)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(values.decode(*values.encode(value))) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.eye(3)[::2],
        np.array([1, 2], ">i2"),
        np.array(["é", "ab"]),
        np.zeros((0, 3)),
        np.array(True),
        np.array([1j]),
    ],
)
def test_arrays_keep_their_type_and_shape(array):
    back = values.decode(*values.encode(array))
    assert back.dtype == array.dtype and np.array_equal(back, array)


@pytest.mark.parametrize("value", [object(), {1}, np.array([None]), np.zeros(1, "i4,i4"), print])
def test_anything_else_is_refused(value):
    with pytest.raises(values.NotPlain):
        values.encode(value)


@pytest.mark.parametrize(
    "tree",
    [
        {"array": ["O", [1], [0, 8]]},
        {"array": ["<f8", [10**12], [0, 8]]},
        [{"bytes": [0, 8]}, {"bytes": [0, 8]}],
        {"dict": [[[], 1]]},
        {"a": 1, "b": 2},
    ],
    ids=["objects", "more than was sent", "the same bytes twice", "a list as a key", "no kind"],
)
def test_a_forged_encoding_is_malformed(tree):
    with pytest.raises(Malformed):
        values.decode(json.dumps(tree).encode(), bytes(8))


KINDS = st.sampled_from(["array", "bytes", "dict", "tuple", "<f8", "V8"])


@given(
    st.recursive(
        st.integers(-1, 9) | KINDS,
        lambda inner: st.lists(inner) | st.dictionaries(KINDS, inner, max_size=1),
        max_leaves=8,
    )
)
def test_whatever_decodes_is_plain(tree):
    with contextlib.suppress(Malformed):
        assert values.encode(values.decode(json.dumps(tree).encode(), bytes(8)))


def test_a_bundle_weighs_its_metrics_and_skips_those_without_a_value():
    bundle = ScoreBundle({"a": Score(1, "a"), "b": Score(4, "b"), "c": Score(None, "c")})
    assert (bundle.compute_aggregated(), bundle.compute_aggregated({"b": 2})) == (2.5, 3)
    assert bundle.get_score_value("c", -1) == -1 and ScoreBundle.from_dict(bundle.to_dict()) == bundle
