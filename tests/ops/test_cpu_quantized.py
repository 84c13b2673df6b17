"""The native products of quantized matrices against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.ops.cpu import native
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.parts import Activation, Expert, Router, Stacked
from headrace.ops.quantized import Code, Quantized, code_values, pack
from headrace.ops.reference.backend import ReferenceBackend
from headrace.protocol.errors import StartupError
from tests.ops.passes import FASTEST, VOCABULARY, Model, chunk, native_model, needs_kernels
from tests.ops.quantized import LAYOUTS, random_quantized

pytestmark = needs_kernels
every_variant = pytest.mark.parametrize("variant", native.runnable_variants())

# Also groups that are no power of two, that a chunk divides, or that are too wide for FP4's 16-bit sums.
EVERY_LAYOUT = LAYOUTS | {
    "int8-act-order": {"code": Code.INT8, "group_size": 48, "dtype": torch.float32, "shuffled": True},
    "fp8-small-groups": {"code": Code.FP8, "group_size": 96, "dtype": torch.bfloat16},
    "fp4-rows": {"code": Code.FP4},
}
every_layout = pytest.mark.parametrize("layout", EVERY_LAYOUT.values(), ids=EVERY_LAYOUT)
INPUTS = 333  # two chunks, the last of them ragged


def random_rows(count, size=INPUTS):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(1))


def run(model, rows):
    embedded_rows = np.arange(len(rows), dtype=np.int32)
    return model.run([chunk(0, len(rows))], embedded_rows=embedded_rows, embeddings=rows)


def on_given_rows(load, size=INPUTS):
    """`load(model)` returns a function of the operations and the rows that `run` gives."""

    def build(model):
        table, forward = model.embedding(size), load(model)
        return lambda ops: forward(ops, ops.insert_embeddings(ops.embed(table)))

    return build


def product(weight):
    def load(model):
        matrix = model.backend.load_matrix(weight)
        return lambda ops, x: ops.linear(x, None, matrix)

    return on_given_rows(load, weight.shape[1])


def mlp(layout):
    def load(model):
        gate_up = model.backend.load_matrix(random_quantized(202, INPUTS, **layout), model.random(202), True)
        down = model.backend.load_matrix(random_quantized(INPUTS, 101, **layout), model.random(INPUTS))
        head, norm = model.backend.load_matrix(random_quantized(70, INPUTS, **layout)), model.norm(INPUTS)

        def forward(ops, x):
            x = ops.add_linear(x, ops.gated_linear(x, norm, gate_up, Activation.SILU), down)
            return ops.project_output(x, norm, head, cap=9.0)

        return forward

    return on_given_rows(load)


def mixture(layout):
    def load(model):
        def read(number):
            gate_up = random_quantized(2 * 128, INPUTS, **layout, seed=number)
            down = random_quantized(INPUTS, 128, **layout, seed=number)
            return Expert(gate_up, down, model.random(2 * 128), model.random(INPUTS))

        router = Router(model.backend.load_vector(model.random(5 * INPUTS) / 20), 5, 2)
        experts, norm = model.backend.load_experts(5, read), model.norm(INPUTS)
        return lambda ops, x: ops.mix_experts(x, norm, ops.route(x, norm, router), experts, Activation.GELU)

    return on_given_rows(load)


def assert_near_reference(build, actual, rows, tolerance):
    expected = run(Model(ReferenceBackend("cpu", "float32"), build), rows)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert float(errors.median()) < tolerance and float(errors.max()) < 3 * tolerance


@every_variant
@every_layout
@pytest.mark.parametrize("block", [mlp, mixture])
def test_products_match_the_reference_in_any_batch(block, layout, variant):
    build, rows = block(layout), random_rows(45)
    whole = run(native_model(build, variant, num_threads=1), rows)
    assert_near_reference(build, whole, rows, 1e-3 if layout["code"] == Code.FP8 else 0.025)

    model = native_model(build, variant, "bfloat16", num_threads=3)
    for part, expected in zip(rows.split([*range(1, 10)]), whole.split([*range(1, 10)]), strict=True):
        assert torch.equal(run(model, part), expected)


@every_variant
@every_layout
def test_an_embedding_and_each_weight_come_back(layout, variant):
    weight = random_quantized(VOCABULARY, 77, **layout)

    def embedding(model):
        table = model.backend.load_matrix(weight)
        return lambda ops: ops.embed(table, 2.0)

    every_token = chunk(0, VOCABULARY)._replace(token_ids=range(VOCABULARY))
    expected = weight.dequantize()
    rows = native_model(embedding, variant).run([every_token])
    rounding = float(expected.abs().max()) / 2**13 if weight.code == Code.FP8 else 0
    torch.testing.assert_close(rows, 2 * expected, rtol=1e-6, atol=2 * rounding)
    model, rows = native_model(product(weight), variant), random_rows(20, 77)
    torch.testing.assert_close(run(model, torch.eye(77)).T, expected, rtol=1e-6, atol=rounding)
    # Rounding to int8 leaves an error of about 0.7%.
    assert (run(model, rows) - rows @ expected.T).norm() < 0.009 * (rows @ expected.T).norm()


@every_variant
def test_fp8_rounds_only_what_is_tiny_beside_its_row(variant):
    """Row n has every code up to n, of both signs."""
    sizes = torch.arange(127, dtype=torch.uint8).expand(127, -1).tril()
    weight = Quantized(Code.FP8, torch.cat([sizes, sizes + 128], dim=1), torch.ones(127))
    model, expected = native_model(product(weight), variant), weight.dequantize()
    actual = torch.cat([run(model, rows) for rows in torch.eye(254).split(64)]).T
    peaks = expected.amax(1, keepdim=True)
    is_tiny = (expected.abs() < peaks / 1024) & (peaks > 30)
    assert ((actual - expected).abs() <= 1e-6 * expected.abs() + is_tiny * peaks / 2**14).all()


@every_variant
@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
def test_no_sum_saturates(code, variant):
    """Each row repeats one code, and meets the activations that make the largest sums."""
    codes = torch.arange(2**code.bits, dtype=torch.uint8)[code_values(code, torch.device("cpu")).isfinite()]
    weight = Quantized(code, pack(codes[:, None].expand(-1, 512), code), torch.ones(len(codes)))
    pairs = torch.tensor([[1.0, 1], [-1, -1], [1, 0], [0, -1], [1, -1], [63.5, 63.5], [-1e20, -1e20]])
    rows, model = pairs.repeat(1, 256), native_model(product(weight), variant)
    expected = rows @ weight.dequantize().T
    for count in (len(rows), 2):
        torch.testing.assert_close(run(model, rows[:count]), expected[:count], rtol=0.01, atol=0)


@pytest.mark.parametrize("name", ["int8-rows", "int4-symmetric"])
def test_an_outlier_coarsens_only_its_neighbours(name):
    weight, rows = random_quantized(64, 2048, **LAYOUTS[name]), random_rows(8, 2048)
    weight.codes[:, 0], rows[:, 0] = 0x88 if weight.code == Code.INT4 else 0, 1000  # a weight of zero
    assert_near_reference(product(weight), run(native_model(product(weight)), rows), rows, 0.3)


@every_variant
@pytest.mark.parametrize("name", ["int8-rows", "fp8-rows", "int4-act-order", "nvfp4"])
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(name, variant):
    model = native_model(product(random_quantized(70, INPUTS, **LAYOUTS[name])), variant)
    rows = random_rows(7)
    rows[3] = 0
    expected = run(model, rows)
    rows[0, 3], rows[1, 300], rows[2, 64] = torch.nan, torch.inf, -torch.inf
    actual = run(model, rows)
    assert not actual[:3].isfinite().any() and not actual[3].any()
    assert torch.equal(actual[3:], expected[3:])


@pytest.mark.parametrize("sizes", [(70, 70), (3, 61, 127)])
def test_stacked_matrices_of_several_formats(sizes):
    def load(model):
        weights = [random_quantized(sizes[0], INPUTS, **LAYOUTS["int4-act-order"])]
        weights += [model.random(size, INPUTS) / 18 for size in sizes[1:]]
        stacked = Stacked(tuple(model.backend.load_matrix(each, model.random(len(each))) for each in weights))
        norm = model.norm(INPUTS)
        if len(sizes) == 2:
            return lambda ops, x: ops.gated_linear(x, norm, stacked, Activation.SILU)
        return lambda ops, x: ops.linear(x, norm, stacked)

    build, rows = on_given_rows(load), random_rows(9)
    assert_near_reference(build, run(native_model(build), rows), rows, 0.02)


def test_more_rows_than_are_multiplied_at_a_time():
    build, rows = product(random_quantized(70, 4000, **LAYOUTS["int4-zeros"])), random_rows(200, 4000)
    assert_near_reference(build, run(native_model(build), rows), rows, 0.015)


@every_layout
def test_weights_stay_packed(layout):
    weight = random_quantized(128, 3072, **layout)
    assert CpuBackend(FASTEST[0], "int16", 1, 1).load_matrix(weight).nbytes <= 1.01 * weight.nbytes


def test_experts_of_two_layouts_are_refused():
    weight = random_quantized(64, 64, **LAYOUTS["mxfp4"])
    experts = [Expert(weight, weight), Expert(weight, replace(weight, code=Code.INT4))]
    with pytest.raises(StartupError, match="Experts 0 and 1"):
        CpuBackend(FASTEST[0], "int16", 1, 1).load_experts(2, experts.__getitem__)
