"""The native operations against the reference, at shapes and in orders that tiny models do not reach."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from headrace.ops.cpu import native
from headrace.ops.parts import Activation, Heads, SavedRows
from headrace.ops.probe import Chunk
from tests.ops.passes import (
    EVERY_KERNEL,
    FASTEST,
    TOKENS,
    WINDOW,
    assert_like_reference,
    chunk,
    native_model,
    needs_kernels,
)

pytestmark = needs_kernels


class Shape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    size: int
    rotary_size: int
    window: int = 0
    cap: float = 0.0
    latent_size: int = 0
    has_norms: bool = False
    has_sinks: bool = False
    hides_first: bool = False

    def __call__(self, model):
        """A pass of one attention layer, whose input is the embedding."""
        heads = Heads(
            *self[:3], self.size**-0.5, model.rotary(self.rotary_size), self.window, self.cap,
            latent_size=self.latent_size, hides_first=self.hides_first,
        )  # fmt: skip
        if self.has_norms:
            heads = replace(heads, key_norm=model.norm(heads.value_size))
        if self.has_norms and not self.latent_size:
            heads = replace(heads, query_norm=model.norm(self.size), value_norm=model.norm(self.size))
        if self.has_sinks:
            heads = replace(heads, sinks=model.backend.load_vector(2 + model.random(self.num_heads)))
        num_stored = 1 if self.latent_size else 2 * self.num_kv_heads
        table, cache = model.embedding((self.num_heads + num_stored) * self.size), model.cache(heads)

        def forward(ops):
            x = ops.insert_embeddings(ops.embed(table))
            if self.latent_size:
                ops.store_latent(ops.columns(x, self.num_heads * self.size, self.size), heads, cache)
            queries = ops.rotate_and_store(x, heads, None if self.latent_size else cache)
            return ops.attend(*ops.keep_outputs(queries), heads, cache)

        return forward


SHAPES = {
    "odd": Shape(6, 2, 20, 10, has_norms=True),
    "sinks": Shape(8, 1, 64, 64, window=WINDOW, has_sinks=True),
    "capped": Shape(2, 2, 256, 64, window=WINDOW, cap=2.0),
    "wide": Shape(4, 2, 512, 512, has_norms=True),
    "many heads": Shape(26, 1, 16, 16, has_sinks=True, hides_first=True),
    "odd latent": Shape(3, 1, 30, 6, latent_size=24, has_norms=True, hides_first=True),
    "latent": Shape(128, 1, 576, 64, latent_size=512, has_norms=True),
}


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
@pytest.mark.parametrize("name", SHAPES)
def test_attention(name, variant, dtype):
    prompts = [chunk(0, 140, num_outputs=14), chunk(0, 3, 20)]
    assert_like_reference(SHAPES[name], variant, dtype, [prompts, [chunk(140, 141), chunk(3, 5, 20)]])


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
def test_shifted_and_placed_rows(variant, dtype):
    places = np.array([[2, 2, 2], [2, 2, 3], [2, 3, 2], [9, 5, 7]], np.int32)
    extras = {"shift": 5, "mrope_rows": np.array([2, 3, 4, 11], np.int32), "mrope_positions": places}
    assert_like_reference(SHAPES["odd"], variant, dtype, [[chunk(0, 9), chunk(0, 5, 20)]], **extras)


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("name", ["sinks", "capped", "many heads", "odd latent"])
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_attention_is_repeatable(name, dtype, fp8_cache):
    whole = native_model(SHAPES[name], dtype=dtype, num_threads=1, fp8_cache=fp8_cache).run([chunk(0, 300)])
    model = native_model(SHAPES[name], dtype=dtype, num_threads=3, fp8_cache=fp8_cache)
    for start, end in ((0, 127), (127, 128), (128, 201), (201, 288)):
        assert torch.equal(model.run([chunk(0, 7, 20), chunk(start, end)])[7:], whole[start:end])
    # Two sequences that share all but their last block.
    other = Chunk(TOKENS[288:290], 288, [*range(18), 50], 2)
    assert torch.equal(model.run([chunk(288, 300), other]), torch.cat([whole[288:], whole[288:290]]))


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_blocks_before_the_window_are_not_read(dtype, fp8_cache):
    model = native_model(SHAPES["sinks"], dtype=dtype, fp8_cache=fp8_cache)
    whole = model.run([chunk(0, 300)])
    for start in (55, 56, 130, 167, 168, 200, 295):
        num_unseen = (start + 1 - WINDOW) // 16
        blocks = [2**30] * num_unseen + [*range(num_unseen, 20)]  # reading one would crash
        rows = model.run([chunk(start, start + 5)._replace(blocks=blocks)])
        assert torch.equal(rows, whole[start : start + 5])


def test_a_large_rotary_key_costs_the_latent_no_precision():
    def build(model):
        heads = Heads(4, 1, 80, 0.1, model.rotary(16), latent_size=64)
        table, cache, factors = model.embedding(5 * 80), model.cache(heads), torch.ones(5, 80)
        factors[:4, :16], factors[4, :16] = 0.001, 1000  # the queries' rotary parts, and the key's
        skew = model.backend.load_norm(factors.flatten(), 0.0)

        def forward(ops):
            x = ops.normalize(ops.embed(table), skew)
            ops.store_latent(ops.columns(x, 4 * 80, 80), heads, cache)
            return ops.attend(ops.rotate_and_store(x, heads, None), heads, cache)

        return forward

    assert_like_reference(build, FASTEST[0], "int16", [[chunk(0, 20)]])


@pytest.mark.parametrize(("variant", "dtype"), EVERY_KERNEL)
@pytest.mark.parametrize("activation", Activation)
def test_small_operations(activation, variant, dtype):
    """On views at odd offsets, in buffers that wider rows have used."""

    def build(model):
        table, wide, gated = model.embedding(37), model.matrix(63, 37), model.matrix(2 * 37, 21, gated=True)
        down, norms = model.matrix(37, 37), [model.norm(size) for size in (21, 37, 37, 37)]

        def forward(ops):
            x = ops.insert_embeddings(ops.embed(table, 0.5))
            y = ops.linear(x, None, wide)
            z = ops.gated_linear(ops.columns(y, 3, 21), norms[0], gated, activation)
            x = ops.insert_embeddings(ops.add_linear(x, z, down, norms[1]), 1)
            x, y = ops.keep_outputs(ops.insert_embeddings(x, 2), y)
            z = ops.gate(ops.normalize(x, norms[2]), ops.columns(y, 25, 37), activation)
            z = ops.gate(ops.scale(z, 0.3), ops.columns(y, 62, 1), Activation.SIGMOID)
            return ops.add(ops.total(ops.add(x, z)), ops.columns(y, 1, 37), norms[3])

        return forward

    embeddings = torch.randn(3, 2 * 37, generator=torch.Generator().manual_seed(1))
    extras = {"embedded_rows": np.array([0, 8, 12], np.int32), "embeddings": embeddings}
    steps = [[chunk(0, 9, num_outputs=3), chunk(0, 2, num_outputs=0), chunk(9, 20, num_outputs=10)]]
    assert_like_reference(build, variant, dtype, steps, **extras)


def test_saved_rows():
    def build(model):
        table, cache = model.embedding(21), model.cache(SavedRows(21))

        def forward(ops):
            ops.save(ops.scale(ops.embed(table), 2.0), cache)
            return ops.previous(cache)

        return forward

    shared = Chunk(TOKENS[100:102], 15, [0, 30], 2, first_unwritten=16)
    steps = [[chunk(0, 16), chunk(0, 35, 20)], [chunk(16, 18), shared, chunk(35, 36, 20)]]
    assert_like_reference(build, FASTEST[0], "int16", steps)


def test_a_deep_model_takes_no_more_buffers_than_a_shallow_one(monkeypatch):
    def count_buffers(num_layers):
        def build(model):
            table, up, down = model.embedding(64), model.matrix(128, 64), model.matrix(64, 128)
            norm, allocate = model.norm(64), model.backend.device.arena.floats
            monkeypatch.setattr(
                model.backend.device.arena, "floats", lambda *shape: shapes.append(shape) or allocate(*shape)
            )

            def forward(ops):
                x = ops.embed(table)
                for _ in range(num_layers):
                    x = ops.add_linear(x, ops.linear(x, norm, up), down, norm)
                return ops.project_output(x, norm, None)

            return forward

        shapes = []
        native_model(build)
        return len(shapes)

    assert count_buffers(94) == count_buffers(1) == 3
