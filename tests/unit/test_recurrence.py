"""The chunked recurrences over packed segments, held to a loop over each segment's tokens."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.recurrences import errors

LENGTHS = st.lists(st.sampled_from([1, 2, 7, 63, 64, 65, 130]), min_size=1, max_size=3)


@given(LENGTHS, st.booleans())
def test_no_state_leaks_between_segments_and_gradients_reach_the_first_state(lengths, erases):
    assert all(error <= 2e-5 for error in errors(lengths, erases, (2, 3, 5, 4)))
