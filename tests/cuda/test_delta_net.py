"""The delta net's kernels and cache against the reference, over whole histories of slots."""

import random

import numpy as np
import pytest
import torch

from headrace.ops.batch import RUN, Batch
from headrace.ops.cuda import delta_net, delta_plan
from headrace.ops.cuda.device import CudaDevice
from headrace.ops.cuda.layout import lay_out
from headrace.ops.cuda.runs import allocate_runs, write_runs
from headrace.ops.parts import DeltaNet
from headrace.ops.reference import delta_net as reference
from headrace.ops.reference.weights import Norm
from headrace.ops.table import FULL, MAX_DRAFTS, NO_SNAPSHOT, RECURRENT, SlotTable
from tests.cuda.comparing import assert_close, interpreted_in

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that are masked off

NUM_SLOTS, NUM_SNAPSHOTS = 3, 4


def make_net(noise, key_heads=1, value_heads=2, key_size=8, value_size=8, width=4):
    convolution = noise(width * (2 * key_heads * key_size + value_heads * value_size)).float()
    rates, biases = -noise(value_heads).float().exp() / 20, noise(value_heads).float()
    norm = Norm(noise(value_size), 1e-6)
    return DeltaNet(key_heads, value_heads, key_size, value_size, width, convolution, rates, biases, norm)


class Layer:
    """Runs passes on the kernels, and checks each against the reference."""

    def __init__(self, net, noise):
        self.net, self.noise, like = net, noise, noise(1)
        self.table = SlotTable(CudaDevice(like.device.type), NUM_SLOTS, 256, 1, [FULL, RECURRENT])
        self.snapshots = self.table.blocks[1].fill_(NO_SNAPSHOT)
        self.cache = delta_plan.allocate(net, NUM_SNAPSHOTS, self.table, like.dtype)
        self.cache.states.fill_(torch.nan), self.cache.inputs.fill_(torch.nan)
        self.expected_cache = reference.allocate_states(net, NUM_SNAPSHOTS, 1, like.device)

    def inputs(self, count):
        return self.noise(count, self.net.num_channels + self.net.num_value_heads * (self.net.value_size + 2))

    def run(self, *chunks, num_padding=2):
        """A chunk is a slot, a start and inputs, then optionally a number of drafts and `first_unwritten`."""
        runs = np.zeros(len(chunks), RUN)
        for number, (slot, start, rows, *rest) in enumerate(chunks):
            num_drafts, first_unwritten = (*rest, 0, 0)[:2]
            self.table.states[slot, 0] = length = start + len(rows) - num_drafts
            runs[number] = slot, start - length, len(rows), 1, first_unwritten
        batch, x = (
            Batch(runs, 256),
            torch.cat([*(each[2] for each in chunks), self.inputs(num_padding) * torch.nan]),
        )
        write_runs(on_device := allocate_runs(self.table), self.table, batch)
        layout = lay_out(on_device, self.table, len(x))
        plan = delta_plan.make_plan(layout.runs, self.table, self.cache, len(x), self.net.width)
        out = delta_net.recur(x, self.net, self.cache, plan)[: batch.num_rows]
        if chunks:
            assert_close(out, reference.recur(x, self.net, self.expected_cache, batch, self.table))
        return out


@pytest.mark.parametrize("sizes", [(2, 4, 12, 10, 3), (1, 1, 4, 16, 4), (2, 4, 128, 128, 4)])
def test_prompts_and_decoding_in_one_pass(noise, device, sizes, monkeypatch):
    if device == "cpu" and sizes[2] == 128:
        pytest.skip("too slow in the interpreter")
    monkeypatch.setattr(delta_net, "_WALKS_AT_ONCE", 2)
    layer = Layer(make_net(noise, *sizes), noise)
    layer.run((2, 0, layer.inputs(5)), (0, 0, layer.inputs(1)))
    layer.run((0, 1, layer.inputs(1)), (1, 0, layer.inputs(3)), (2, 5, layer.inputs(2)), num_padding=0)


@interpreted_in("float32")
def test_bits_are_the_same_in_any_chunking_and_from_a_snapshot(noise):
    layer = Layer(make_net(noise), noise)
    x, layer.snapshots[0, 1], layer.snapshots[1, 0] = layer.inputs(37), 3, 0
    whole = layer.run((0, 0, x))
    pieces = [layer.run((1, start, x[start:end])) for start, end in ((0, 2), (2, 15), (15, 16), (16, 19))]
    assert torch.cat(pieces).equal(whole[:19])
    # One row from a snapshot: the next run's convolution still needs the inputs before it.
    layer.snapshots[2, :2] = torch.tensor([0, 3])
    for start in (32, 16):
        assert layer.run((2, start, x[start : start + 1], 0, start)).equal(whole[start : start + 1])
        assert layer.run((2, start + 1, x[start + 1 : start + 4], 0, start)).equal(
            whole[start + 1 : start + 4]
        )


@interpreted_in("float32")
def test_rejected_drafts_leave_no_trace(noise):
    layer, rng = Layer(make_net(noise, value_heads=1), noise), random.Random(0)
    x = layer.inputs(70)
    whole, start = layer.run((0, 0, x)), 0
    layer.snapshots[1, :4] = torch.arange(4)
    cases = [(MAX_DRAFTS, MAX_DRAFTS), (MAX_DRAFTS, 0), (0, 0), (MAX_DRAFTS, MAX_DRAFTS - 1), (0, 0)]
    for num_drafts, num_accepted in cases + [(3, rng.randint(0, 3)) for _ in range(5)]:
        end = start + 1 + num_accepted
        rows = torch.cat([x[start:end], layer.inputs(num_drafts - num_accepted)])
        out = layer.run((2, 0, layer.inputs(3), 2), (1, start, rows, num_drafts))
        assert out[3 : 3 + end - start].equal(whole[start:end])
        start = end
    # A rejected draft and then the right token passed this edge.
    assert layer.run((1, 32, x[32:35], 0, 32)).equal(whole[32:35])


@interpreted_in("float16")
def test_a_pass_of_padding_alone_changes_nothing(noise):
    """Graphs are warmed up and captured so."""
    layer = Layer(make_net(noise), noise)
    layer.run((0, 0, layer.inputs(4), 2))
    before = [each.clone() for each in layer.cache[:3]]
    layer.run(num_padding=20)
    torch.testing.assert_close(list(layer.cache[:3]), before, rtol=0, atol=0, equal_nan=True)


def test_the_caches_size_is_what_the_back_end_says(noise, dtype):
    layer = Layer(net := make_net(noise), noise)
    expected = NUM_SLOTS * delta_plan.slot_bytes(net, dtype) + NUM_SNAPSHOTS * delta_plan.block_bytes(
        net, dtype
    )
    assert sum(each.nbytes for each in layer.cache[:3]) == expected
