"""Runs a few operations as a pass, on the cpu back end and on the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.ops import probe
from headrace.ops.cpu import native
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.probe import Chunk
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.table import FULL, RECURRENT, ROTARY_SHIFT, Retention, SlotTable

FASTEST = list(native.runnable_variants())[-1:]
EVERY_KERNEL = [(variant, dtype) for variant in native.runnable_variants() for dtype in native.DTYPES]
TOLERANCES = {"int16": 3e-3, "bfloat16": 3e-2}  # of the largest result
VOCABULARY, LONGEST, NUM_BLOCKS, WINDOW = 40, 320, 64, 40
GROUPS = (FULL, Retention(WINDOW), Retention(2), RECURRENT)
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, LONGEST).tolist()

needs_kernels = pytest.mark.skipif(not FASTEST, reason="the cpu back end was not built")


class Model:
    """Gives each back end the same random weights. `build(model)` loads them and returns the pass."""

    def __init__(self, backend, build):
        self.backend, self._generator = backend, torch.Generator().manual_seed(0)
        self.table = SlotTable(backend.device, 4, LONGEST, VOCABULARY, GROUPS)
        self.forward = backend.compile(build(self), self.table)

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def embedding(self, size):
        return self.backend.load_matrix(self.random(VOCABULARY, size))

    def matrix(self, outputs, inputs, gated=False):
        weight = 4 * self.random(outputs, inputs) / inputs**0.5
        return self.backend.load_matrix(weight, self.random(outputs), gated)

    def norm(self, size, epsilon=1e-2):
        return self.backend.load_norm(1 + 0.3 * self.random(size), epsilon)

    def rotary(self, size):
        angles = self.random(LONGEST + 8, size // 2)
        return self.backend.load_rotary(
            torch.cat([angles.cos(), angles.sin()], 1), torch.arange(size // 2) % 3
        )

    def cache(self, part):
        return self.backend.allocate_cache(part, NUM_BLOCKS, self.table)

    def run(self, chunks, shift=0, **extras):
        batch = replace(probe.load(self.table, chunks), **extras)
        self.backend.device.write(self.table.states[0, ROTARY_SHIFT:], np.array([shift], np.int32))
        result = self.forward(batch)
        self.backend.device.synchronize()
        return result.clone()


def native_model(build, variant=None, dtype="int16", num_threads=2, fp8_cache=False):
    return Model(CpuBackend(variant or FASTEST[0], dtype, num_threads, 2 * LONGEST, fp8_cache), build)


def assert_like_reference(build, variant, dtype, steps, **extras):
    ours, reference = native_model(build, variant, dtype), Model(ReferenceBackend("cpu", "float32"), build)
    for chunks in steps:
        expected = reference.run(chunks, **extras)
        tolerance = TOLERANCES[dtype] * float(expected.abs().max())
        torch.testing.assert_close(ours.run(chunks, **extras), expected, rtol=0, atol=tolerance)


def chunk(start, end, first_block=0, num_outputs=None):
    blocks = range(first_block, first_block + LONGEST // 16)
    return Chunk(TOKENS[start:end], start, blocks, end - start if num_outputs is None else num_outputs)
