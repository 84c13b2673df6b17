"""Storing bfloat16 weights in 12 bits loses nothing but what fixed point itself rounds away."""

import pytest
import torch

from headrace.ops import probe
from headrace.ops.cpu import native
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.table import SlotTable


@pytest.mark.parametrize("variant", native.runnable_variants())
def test_weights_come_back(variant):
    weights = torch.randn(70, 200, generator=torch.Generator().manual_seed(0))
    weights *= torch.logspace(-6, 3, 70)[:, None]
    weights[1], weights[2, 5], weights[3] = 0, 40.0, -1.0  # an empty row, an outlier, a flat row
    weights = weights.bfloat16()
    backend = CpuBackend(variant, "int16", 1, 70)
    table, slots = backend.load_matrix(weights), SlotTable(backend.device, 1, 70, 1)
    forward = backend.compile(lambda ops: ops.embed(table), slots)
    stored, weights = probe.run(forward, slots, [probe.Chunk(range(70), 0, range(5), 70)]), weights.float()

    assert table.matrix.storage == native.COMPACT
    # The step of the fixed point is at most twice what the row's length and peak require.
    step = 2 * torch.maximum(weights.norm(dim=1) / 46000, weights.abs().amax(1) / 16320)[:, None]
    assert ((stored - weights).abs() <= step / 2).all()
    large = weights.abs() >= 128 * step
    assert large.float().mean() > 0.8 and torch.equal(stored[large], weights[large])
