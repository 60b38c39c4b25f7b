import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from invfold.report.views import busiest_boxes, ranked_views, visible_change


@pytest.mark.parametrize(
    "shape, kind, values, shown",
    [
        ((), "number", "real", (1, 1, 1)),
        ((3,), "signal", "real", (1, 3, 1)),
        ((1, 2, 50), "signal", "real", (1, 50, 1)),
        ((1, 1, 8, 9), "image", "real", (8, 9, 1)),
        ((3, 1, 8, 9), "image", "real", (8, 9, 1)),
        ((1, 3, 8, 9), "image", "colour", (8, 9, 3)),
        ((3, 8, 9), "image", "colour", (8, 9, 3)),
        ((8, 9, 3), "image", "colour", (8, 9, 3)),
        ((1, 2, 8, 9), "image", "pair", (8, 9, 2)),
        ((1, 8, 9, 2), "image", "pair", (8, 9, 2)),
        ((1, 2, 7, 8, 9), "image", "pair", (8, 9, 2)),
        ((1, 1, 3, 8, 9), "image", "real", (8, 9, 1)),
    ],
)
def test_usual_layouts_are_recognised(shape, kind, values, shown):
    (view,) = ranked_views(torch.ones(shape), lambda view: view.slices(torch.ones(shape)))
    assert (view.kind, view.values, view(torch.ones(shape)).shape) == (kind, values, shown)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), max_size=5), st.sampled_from([torch.float16, torch.complex64]), st.data())
def test_a_change_of_any_one_entry_is_in_the_first_view(shape, dtype, data):
    before = {"other": torch.ones(5, 5), "this": [torch.ones(shape, dtype=dtype)]}
    changed = before["this"][0].clone()
    # A change of sign leaves the magnitude as it was.
    changed.view(-1)[data.draw(st.integers(0, changed.numel() - 1))] = -1
    after = {"this": [changed], "other": before["other"]}
    (view,) = ranked_views(before, lambda view: view.slices(after) - view.slices(before))
    assert np.abs(visible_change(view(after) - view(before))).sum() == 2
    stacked = {"this": [torch.stack([changed, before["this"][0]])]}
    assert np.array_equal(view(stacked), [view(after), view(before)])


def test_zooms_hold_the_two_largest_changes():
    change = np.zeros((60, 80, 1))
    change[0, 79], change[40, 20], change[10, 10] = -3, 2, 1
    first, second = busiest_boxes(change, (12, 12), 2)
    assert change[first].shape == change[second].shape == (12, 12, 1)
    assert (change[first].sum(), change[second].sum()) == (-3, 2)
