"""The native router, experts and per-head products against the reference."""

import numpy as np
import pytest
import torch

from headrace.ops.cpu import native
from headrace.ops.parts import Activation, Expert, Router
from headrace.ops.reference.experts import route
from tests.ops.passes import FASTEST, assert_like_reference, chunk, native_model, needs_kernels

pytestmark = needs_kernels

# Compact is int16 with bfloat16 weights.
KERNELS = [
    pytest.param(variant, dtype, weights, id=f"{variant}-{name}")
    for variant in native.runnable_variants()
    for name, dtype, weights in [
        *((dtype, dtype, torch.float32) for dtype in native.DTYPES),
        ("compact", "int16", torch.bfloat16),
    ]
]
HIDDEN = 70


def given(rows):
    """The pass's input in float32, so that both back ends choose from the same numbers."""
    return {"embedded_rows": np.arange(len(rows), dtype=np.int32), "embeddings": rows}


def random_rows(count, size=HIDDEN):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(1))


def load_router(load, num_experts, top_k, vectors=(), **options):
    generator = torch.Generator().manual_seed(2)
    matrix = torch.randn(num_experts * HIDDEN, generator=generator) / 4
    loaded = {name: load(torch.rand(num_experts, generator=generator)) for name in vectors}
    return Router(load(matrix), num_experts, top_k, **loaded, **options)


def choices_of(rows, variant, make_router):
    def build(model):
        table, router = model.embedding(HIDDEN), make_router(model.backend.load_vector)
        return lambda ops: ops.route(ops.insert_embeddings(ops.embed(table)), None, router)

    choices = native_model(build, variant).run([chunk(0, len(rows))], **given(rows))
    return choices.view(torch.int32)[:, ::2].long(), choices[:, 1::2]


ROUTERS = {
    "softmax": {"num_experts": 128, "top_k": 8},
    "every expert": {"num_experts": 3, "top_k": 3, "vectors": ["bias"]},
    "scaled": {"num_experts": 21, "top_k": 1, "vectors": ["scales"], "renormalize": False},
    "groups": {
        "num_experts": 40,
        "top_k": 6,
        "vectors": ["choice_bias", "scales"],
        "sigmoid": True,
        "num_groups": 8,
        "top_groups": 3,
    },
}


@pytest.mark.parametrize("variant", native.runnable_variants())
@pytest.mark.parametrize("name", ROUTERS)
def test_routing(name, variant):
    rows = random_rows(53)
    rows[7] = 0  # without a bias, all experts tie
    experts, weights = choices_of(rows, variant, lambda load: load_router(load, **ROUTERS[name]))
    expected = route(rows, load_router(torch.clone, **ROUTERS[name]))
    assert torch.equal(experts, expected.experts)
    torch.testing.assert_close(weights, expected.weights, rtol=2e-5, atol=0)


def mixture(num_experts, top_k, size, weights=torch.bfloat16, activation=Activation.SILU, biases=False):
    def build(model):
        def read(number):
            gate_up = 4 * model.random(2 * size, HIDDEN) / HIDDEN**0.5
            down = model.random(HIDDEN, size) / size**0.5
            extra = (model.random(2 * size), model.random(HIDDEN)) if biases else ()
            return Expert(gate_up.to(weights), down.to(weights), *extra)

        table, norm = model.embedding(HIDDEN), model.norm(HIDDEN)
        router = load_router(model.backend.load_vector, num_experts, top_k)
        experts = model.backend.load_experts(num_experts, read)

        def forward(ops):
            x = ops.insert_embeddings(ops.embed(table))
            return ops.mix_experts(x, norm, ops.route(x, norm, router), experts, activation)

        return forward

    return build


@pytest.mark.parametrize(("variant", "dtype", "weights"), KERNELS)
@pytest.mark.parametrize("activation", Activation)
def test_experts(activation, variant, dtype, weights):
    """Each expert gets from none to about ten rows."""
    build = mixture(13, 3, 101, weights, activation, biases=activation % 2)
    assert_like_reference(build, variant, dtype, [[chunk(0, 19)]], **given(random_rows(19)))


def test_an_expert_with_more_rows_than_are_multiplied_at_a_time():
    rows = random_rows(300)
    assert_like_reference(mixture(3, 2, 1100), FASTEST[0], "int16", [[chunk(0, 300)]], **given(rows))


@pytest.mark.parametrize(("variant", "dtype", "weights"), KERNELS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(variant, dtype, weights):
    build, rows = mixture(9, 4, 40, weights, biases=True), random_rows(120)
    rows[60:] = rows[0] + rows[60:] / 100  # so that a few experts get most rows
    whole = native_model(build, variant, dtype, num_threads=1).run([chunk(0, 120)], **given(rows))
    model = native_model(build, variant, dtype, num_threads=3)
    for start, end in ((0, 1), (1, 3), (3, 14), (14, 120)):
        assert torch.equal(model.run([chunk(start, end)], **given(rows[start:end])), whole[start:end])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(value):
    model, rows = native_model(mixture(9, 4, 40)), random_rows(6)
    expected = model.run([chunk(0, 6)], **given(rows))
    rows[0, 3] = value
    actual = model.run([chunk(0, 6)], **given(rows))
    assert actual[0].isnan().all() and torch.equal(actual[1:], expected[1:])


@pytest.mark.parametrize(("variant", "dtype", "weights"), KERNELS)
@pytest.mark.parametrize(("inputs", "outputs", "num_passed"), [(19, 70, 6), (128, 9, 0)])
def test_a_matrix_for_each_head(inputs, outputs, num_passed, variant, dtype, weights):
    def build(model):
        size = 3 * (num_passed + inputs)
        table = model.embedding(size + 1)
        matrices = model.backend.load_per_head(model.random(3, outputs, inputs).to(weights))
        return lambda ops: ops.linear_per_head(ops.columns(ops.embed(table), 1, size), matrices, num_passed)

    assert_like_reference(build, variant, dtype, [[chunk(0, 1)], [chunk(0, 55)]])
