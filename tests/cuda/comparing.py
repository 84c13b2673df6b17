"""Runs the same operations on the cuda back end and on the reference."""

from copy import deepcopy

import pytest
import torch

from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.graphs import Shape
from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.ops import CudaOps
from headrace.ops.cuda.runs import write_runs
from headrace.ops.reference.ops import ReferenceOps

PADDING = 2


def interpreted_in(dtype):
    """Marks a test that takes too long in the interpreter to run in each dtype, as it does on a GPU."""
    dtypes = ["float32", "float16", "bfloat16"] if torch.cuda.is_available() else [dtype]
    return pytest.mark.parametrize("dtype", dtypes, indirect=True)


def assert_close(actual, expected):
    """Row by row. A row of zeros must be exact."""
    tolerance = 1e-5 if actual.dtype == torch.float32 else 4 * torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    errors, lengths = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    assert (errors <= tolerance * lengths).all(), (errors / lengths).max()


def in_fp8(cache, latent_size=0):
    """Its heads' scales differ by a factor of up to 8, and a latent's from its front's."""
    codes, places = torch.empty_like(cache.keys, dtype=torch.int8), torch.arange(len(cache.keys))
    scales = codes.new_empty(len(codes) // 16, codes.shape[1], 2, 16, dtype=torch.float32)
    values = codes[..., -latent_size:] if latent_size else torch.empty_like(codes)
    rounded = cache._replace(keys=codes, values=values, scales=scales)
    rounded.write(places, cache.keys[..., : codes.shape[2] - latent_size], cache.values)
    scales /= 1 + 7 * torch.rand(scales.shape, generator=torch.Generator().manual_seed(0)).to(scales)
    return rounded


def run_kernels(program, table, batch, *inputs, repeatable=False):
    """`program(ops, *inputs)` returns rows, or a tuple of them. The padding of the inputs is NaN."""
    shape = Shape(batch.num_rows + PADDING, batch.num_outputs + PADDING)
    dtype = str(inputs[0].dtype).removeprefix("torch.")
    forward = CudaBackend(str(table.device.torch), dtype, repeatable, shape.num_rows).compile(None, table)
    write_runs(forward.runs, table, batch)
    forward.images.write(batch)
    padded = (Rows(torch.cat([x, x.new_full((PADDING, x.shape[1]), torch.nan)])) for x in inputs)
    return [rows.read()[:-PADDING] for rows in _listed(program(CudaOps(forward, shape), *padded))]


def compare(program, table, batch, *inputs, caches=(), repeatable=False):
    """`program(ops, *inputs, *caches)`. Both start from the same caches, and must leave them alike."""
    own, ops = deepcopy(caches), ReferenceOps(batch, table, lambda x: x, torch.float32)
    expected = _listed(program(ops, *(x.clone() for x in inputs), *own))
    actual = run_kernels(
        lambda *given: program(*given, *caches), table, batch, *inputs, repeatable=repeatable
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs.flatten(1))
    for ours, theirs in zip(caches, own, strict=True):
        for our_part, their_part in zip(ours, theirs, strict=True):
            if not torch.is_tensor(our_part):
                continue
            assert torch.equal(our_part.isnan(), their_part.isnan())
            assert_close(our_part.nan_to_num(), their_part.nan_to_num())


def _listed(results):
    return results if isinstance(results, tuple) else (results,)
