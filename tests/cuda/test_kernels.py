"""Each kernel against the reference."""

import random

import pytest
import torch
from torch.nn import functional

from headrace.ops import sampling
from headrace.ops.batch import Batch
from headrace.ops.cuda import matmul
from headrace.ops.cuda.activation import gate
from headrace.ops.cuda.backend import CudaBackend, CudaOps, Hidden
from headrace.ops.cuda.layout import flatten, upload
from headrace.ops.cuda.norm import norm
from headrace.ops.cuda.paged import TritonAttention
from headrace.ops.cuda.sampling import draw
from headrace.ops.interface import Geometry, Heads
from headrace.ops.paged import Cache, PagedAttention
from headrace.ops.reference import Matrix, ReferenceOps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that are masked off


@pytest.fixture
def noise(device, dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def assert_close(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 4 * torch.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize("size", [72, 2304])
def test_norm_with_residual(noise, size):
    x, branch, weight = noise(37, size), noise(37, size), noise(size)
    total = x + branch
    assert_close(
        norm(x, weight, 0.01, branch), functional.rms_norm(total.float(), [size], weight.float(), 0.01)
    )
    assert_close(x, total)


@pytest.mark.parametrize(("gelu", "size"), [(False, 101), (True, 2100)])
def test_gated_activation(noise, gelu, size):
    x, up = (both := 3 * noise(19, 2 * size)).float().chunk(2, 1)
    assert_close(
        gate(both, gelu), up * (functional.gelu(x, approximate="tanh") if gelu else functional.silu(x))
    )


@pytest.mark.usefixtures("even_dot")
def test_a_matrix_products_rows_do_not_depend_on_the_batch(noise):
    x, weight, bias = noise(70, 200), noise(130, 200), noise(130)
    out = matmul.linear(x, weight, bias)
    assert_close(out, functional.linear(x.float(), weight.float(), bias.float()))
    assert torch.equal(matmul.linear(x[67:68].clone(), weight, bias), out[67:68])


@pytest.mark.parametrize(("size", "turned", "has_norms"), [(64, 64, False), (24, 18, True)])
def test_rotary_and_the_write_to_the_cache(noise, device, dtype, size, turned, has_norms):
    geometry, batch = Geometry(32, 6, 2, size, 1e-3, 1.0), Batch()
    backend = CudaBackend(geometry, device, str(dtype).removeprefix("torch."), False, None)
    batch.add([0] * 20, 10, [3, 1], first_unwritten=16)
    batch.add([0], 0, [2])
    flat = flatten(batch, 1)
    heads = Heads(noise(32, turned).float(), norms=noise(2 * size) if has_norms else None)
    x, weights = noise(21, 32), (noise(32), Matrix(noise(10 * size, 32) / 6, None), heads)
    actual, expected = (Cache(*noise(2, 64, 2, size).zero_()) for _ in range(2))
    ops = CudaOps(backend, flat.layout(upload(flat.numbers, backend.device)), None)
    queries = ReferenceOps(backend, batch).project_qkv(x, *weights, expected)
    assert_close(ops.project_qkv(Hidden(x), *weights, actual), queries)
    assert_close(torch.stack(actual).flatten(1), torch.stack(expected).flatten(1))
    assert not actual.keys[48:].any()  # the shared block


@pytest.mark.parametrize(
    ("heads", "key_size", "value_size", "window", "cap"),
    [((4, 1), 128, 128, 0, 0), ((7, 1), 24, 16, 300, 0), ((2, 2), 256, 256, 37, 2.0)],
)
@pytest.mark.usefixtures("even_dot")
def test_attention_and_that_decoding_gives_the_bits_of_prefill(
    noise, device, heads, key_size, value_size, window, cap
):
    blocks, device = random.Random(0).sample(range(60), 60), torch.device(device)
    cache = Cache(noise(960, heads[1], key_size), noise(960, heads[1], value_size))
    for part in cache:  # just past the end of a context
        part[16 * blocks[48] + 9 : 16 * blocks[48] + 16] = torch.nan

    def attend(kind, queries, *runs):
        batch = Batch()
        for start, count, first_block in runs:
            batch.add([0] * count, start, blocks[first_block:])
        return kind(batch, device).attend(queries, cache, key_size**-0.5, window, cap)

    runs, queries = (
        [(755, 22, 0), (0, 3, 50), (250, 9, 2)],
        noise(34, heads[0], key_size),
    )  # over two splits' edges
    out = attend(TritonAttention, queries, *runs)
    assert_close(out, attend(PagedAttention, queries.float(), *runs))
    rows = [0, 12, 13, 30, 31]
    decoded = attend(
        TritonAttention, queries[rows], (755, 1, 0), (767, 1, 0), (768, 1, 0), (255, 1, 2), (256, 1, 2)
    )
    assert torch.equal(decoded, out[rows])


def test_sampling_follows_its_definition(device):
    rng, logits = random.Random(0), 3 * torch.randn(40, 3001, generator=torch.Generator().manual_seed(0))
    logits[0, 7], logits[1], logits[2, 5:], logits[3, :99] = torch.nan, -torch.inf, -torch.inf, 20
    choices = ([0, 0.5, 1, 2], [1, 0.9, 0.2, 0], [0, 0, 0.1], [0, 1, 30, 3001])
    draws = [sampling.Draw(rng.getrandbits(64), *map(rng.choice, choices)) for _ in logits]
    assert draw(logits.to(device), draws).tolist() == list(map(sampling.sample, logits, draws))
