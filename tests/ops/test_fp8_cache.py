"""Keys and values in FP8, on the reference and on the cpu back end."""

import numpy as np
import pytest
import torch

from headrace.ops.paged import Cache
from headrace.ops.parts import Heads
from headrace.ops.reference.backend import ReferenceBackend
from tests.ops.passes import EVERY_KERNEL, LONGEST, Model, chunk, native_model
from tests.ops.test_cpu_ops import SHAPES

TOLERANCES = {"int16": 2e-3, "bfloat16": 1e-2}  # FP8's own error is above 2e-2


def given(rows):
    """Both back ends round the same numbers, where each one's embedding table would differ a little."""
    return {"embedded_rows": np.arange(len(rows), dtype=np.int32), "embeddings": rows}


def reference(build, fp8_cache=True):
    return Model(ReferenceBackend("cpu", "float32", fp8_cache), build)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def unturned(size):
    def build(model):
        rotary = model.backend.load_rotary(torch.tensor([1.0, 0.0]).repeat(LONGEST, 1))
        heads = Heads(1, 1, size, size**-0.5, rotary)
        table, cache = model.embedding(3 * size), model.cache(heads)

        def forward(ops):
            queries = ops.rotate_and_store(ops.insert_embeddings(ops.embed(table)), heads, cache)
            return ops.attend(queries, heads, cache)

        return forward

    return build


@pytest.mark.parametrize("magnitude", [0.0, 1e-8, 1.0, 1e9])
def test_the_reference_keeps_four_bits_of_any_head(magnitude):
    front, latent = 1000 * magnitude * (1 + torch.rand(3, 1, 8)), -magnitude * (1 + torch.rand(3, 1, 24))
    codes, places = torch.zeros(32, 1, 32, dtype=torch.int8), torch.tensor([17, 3, 31])
    cache = Cache(codes, codes[..., 8:], 0, torch.zeros(2, 1, 2, 16))
    cache.write(places, front, latent)
    expected = torch.cat([front, latent], dim=2), latent
    torch.testing.assert_close(cache.read(places), expected, rtol=1 / 16, atol=0)


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
@pytest.mark.parametrize("name", SHAPES)
def test_attention_reads_what_the_reference_rounds(name, variant, dtype):
    shape, generator = SHAPES[name], torch.Generator().manual_seed(0)
    width = (shape.num_heads + (1 if shape.latent_size else 2 * shape.num_kv_heads)) * shape.size
    models = native_model(shape, variant, dtype, fp8_cache=True), reference(shape), reference(shape, False)
    for chunks in ([chunk(0, 140, num_outputs=7), chunk(0, 3, 20)], [chunk(140, 141), chunk(3, 5, 20)]):
        rows = torch.randn(sum(len(each.token_ids) for each in chunks), width, generator=generator)
        actual, expected, unrounded = (model.run(chunks, **given(rows)) for model in models)
        assert error(actual, expected) < TOLERANCES[dtype] < error(unrounded, expected)


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
def test_every_number_of_e4m3_comes_back(variant, dtype):
    """A first token's output is its value."""
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    model = native_model(unturned(256), variant, dtype, fp8_cache=True)
    (actual,) = model.run([chunk(0, 1)], **given(torch.cat([0 * numbers, numbers, numbers])[None]))
    is_large = numbers.abs() >= 0.25
    torch.testing.assert_close(actual[is_large], numbers[is_large], rtol=1e-5, atol=0)
    torch.testing.assert_close(actual, numbers, rtol=1e-5, atol=0.126 if dtype == "int16" else 2**-7)


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
@pytest.mark.parametrize("size", [16, 512])
def test_huge_keys_along_their_queries_do_not_overflow(size, variant, dtype):
    """All of a key's numbers are its largest, and the second row's key is the first's opposite."""
    rows = torch.tensor([[1, 1e6, 3e7], [1, -1e6, -5.0]]).repeat_interleave(size, dim=1)
    actual = native_model(unturned(size), variant, dtype, fp8_cache=True).run([chunk(0, 2)], **given(rows))
    torch.testing.assert_close(actual, torch.full((2, size), 3e7), rtol=TOLERANCES[dtype], atol=0)
