"""Taking, stacking and dividing a quantized matrix changes none of its weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.ops.quantized import LEAST_GROUP, dense, stack
from tests.ops.quantized import LAYOUTS, random_quantized


@given(st.sampled_from(list(LAYOUTS)), st.integers(1, 300), st.data())
def test_any_share_of_the_inputs_has_the_same_weights(name, inputs, data):
    whole = random_quantized(5, inputs, **LAYOUTS[name])
    start = data.draw(st.integers(0, inputs - 1))
    share = slice(start, data.draw(st.integers(start + 1, inputs)))
    part = whole.take_inputs(share)
    assert part.dequantize().equal(whole.dequantize()[:, share])
    assert part.group_size % LEAST_GROUP == 0


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "int4-act-order"])
def test_a_share_of_whole_groups_is_no_larger(name):
    whole = random_quantized(8, 1024, **LAYOUTS[name])
    part = whole.take_inputs(slice(512, 1024))
    assert part.order is None and part.group_size == whole.group_size
    assert part.nbytes - part.row_scales.nbytes == (whole.nbytes - whole.row_scales.nbytes) / 2


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_are_taken_and_stacked(name):
    whole = random_quantized(9, 200, **LAYOUTS[name])
    rows = torch.tensor([7, 0, 3])
    (joined,) = stack([whole[rows], whole[1::2]])
    assert joined.dequantize().equal(torch.cat([whole.dequantize()[rows], whole.dequantize()[1::2]]))


def test_only_neighbours_of_one_format_and_order_are_joined():
    first, second = (random_quantized(2, 128, **LAYOUTS["int4-act-order"], seed=seed) for seed in (0, 1))
    weights = [first, first, second, torch.ones(1, 128), torch.zeros(2, 128), first]
    stacked = stack(weights)
    assert [len(each) for each in stacked] == [4, 2, 3, 2]
    assert torch.cat([dense(each) for each in stacked]).equal(torch.cat([dense(each) for each in weights]))
