"""The native delta net against the reference, and against itself through chunks, snapshots and drafts."""

import random

import numpy as np
import pytest
import torch

from headrace.ops.batch import RUN, Batch
from headrace.ops.cpu import native
from headrace.ops.parts import DeltaNet
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.table import MAX_DRAFTS, NO_SNAPSHOT, RECURRENT
from headrace.protocol.blocks import BLOCK_SIZE
from tests.ops.passes import Model, native_model, needs_kernels

pytestmark = needs_kernels

# Key heads, value heads, key size, value size, and the convolution's width.
SHAPES = {"odd": (2, 6, 10, 21, 3), "qwen": (1, 2, 128, 128, 4)}
LENGTH = 100


class Layer:
    """One delta net, whose input rows are given."""

    def __init__(self, shape, open_model=native_model, **options):
        key_heads, heads, key_size, value_size, width = shape
        channels = 2 * key_heads * key_size + heads * value_size
        self.size = channels + heads * value_size + 2 * heads

        def build(model):
            vectors = model.random(width, channels), -model.random(heads).exp() / 8, model.random(heads)
            net = DeltaNet(*shape, *map(model.backend.load_vector, vectors), model.norm(value_size, 1e-6))
            table, cache = model.embedding(self.size), model.cache(net)
            return lambda ops: ops.recur(ops.insert_embeddings(ops.embed(table)), net, cache)

        self.model = open_model(build, **options)
        self.blocks = self.model.table.blocks[self.model.table.groups.index(RECURRENT)]
        self.blocks.fill_(NO_SNAPSHOT)

    def inputs(self, seed, count=LENGTH):
        return torch.randn(count, self.size, generator=torch.Generator().manual_seed(seed))

    def run(self, *runs, first_unwritten=0):
        """Each run is a slot, its length, a start and rows. Those from the length on are drafts."""
        described = np.zeros(len(runs), RUN)
        for i, (slot, length, start, rows) in enumerate(runs):
            self.model.table.states[slot, 0] = length
            described[i] = slot, start - length, len(rows), len(rows), first_unwritten
        rows = torch.cat([run[-1] for run in runs])
        result = self.model.forward(Batch(described, LENGTH, np.arange(len(rows), dtype=np.int32), rows))
        self.model.backend.device.synchronize()
        return result.clone().split(described["count"].tolist())


def whole(rows, shape=SHAPES["odd"]):
    return Layer(shape, num_threads=1).run((0, LENGTH, 0, rows))[0]


@pytest.mark.parametrize("variant", native.runnable_variants())
@pytest.mark.parametrize("name", SHAPES)
def test_it_matches_the_reference(name, variant):
    reference = Layer(SHAPES[name], lambda build: Model(ReferenceBackend("cpu", "float32"), build))
    ours, first, second = Layer(SHAPES[name], variant=variant), reference.inputs(0), reference.inputs(1)
    first[5, -2:], first[6, -2:] = 100, -100  # the extremes of decay
    for runs in (
        [(2, 40, 0, first[:37]), (0, 1, 0, second[:1])],
        [(0, 2, 1, second[1:9]), (2, 40, 37, first[37:40])],
        [(0, 5, 4, second[20:22])],  # three of the seven drafts were accepted
    ):
        torch.testing.assert_close(ours.run(*runs), reference.run(*runs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_chunks_and_neighbours_change_no_bit(name):
    layer = Layer(SHAPES[name], num_threads=3)
    rows, other = layer.inputs(0), layer.inputs(1)
    other[30, 0] = torch.nan
    expected = whole(rows, SHAPES[name])
    for slot in (0, 1):  # the second time, in the slot that had the NaN
        for start, end in ((0, 1), (1, 2), (2, 16), (16, 17), (17, 67), (67, LENGTH)):
            runs = (1 - slot, LENGTH, start, other[start:end]), (slot, LENGTH, start, rows[start:end])
            assert torch.equal(layer.run(*runs)[1], expected[start:end])


def test_a_run_goes_on_from_a_snapshot_and_leaves_it_whole():
    layer = Layer(SHAPES["odd"])
    rows = layer.inputs(0)
    layer.blocks[:, 1], layer.blocks[:, 4] = 7, 0
    (expected,) = layer.run((0, LENGTH, 0, rows))
    for slot, start in ((1, 32), (1, 32), (3, 80)):
        (actual,) = layer.run((slot, LENGTH, start, rows[start:]), first_unwritten=start)
        assert torch.equal(actual, expected[start:])


@pytest.mark.parametrize("seed", range(5))
def test_rejected_drafts_leave_no_trace(seed):
    layer, chooser = Layer(SHAPES["odd"]), random.Random(seed)
    rows, wrong = layer.inputs(0), layer.inputs(1, MAX_DRAFTS)
    layer.blocks[:] = torch.arange(layer.blocks.shape[1])
    expected, length = whole(rows), 1
    while length + MAX_DRAFTS < LENGTH:
        num_drafts = chooser.choice([0, 1, 4, MAX_DRAFTS])
        end = length + chooser.choice([0, num_drafts // 2, num_drafts])  # of the accepted ones
        given = torch.cat([rows[length - 1 : end], wrong[: length + num_drafts - end]])
        (actual,) = layer.run((0, length, length - 1, given))
        assert torch.equal(actual[: end - length + 1], expected[length - 1 : end])
        length = end + 1
    # Drafts wrote snapshots too. Those of rejected ones have been replaced.
    layer.blocks[1] = NO_SNAPSHOT
    for start in range(BLOCK_SIZE, length, BLOCK_SIZE):
        layer.blocks[1, start // BLOCK_SIZE - 1] = start // BLOCK_SIZE - 1
        (actual,) = layer.run((1, LENGTH, start, rows[start : start + 3]), first_unwritten=start)
        assert torch.equal(actual, expected[start : start + 3])
