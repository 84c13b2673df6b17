"""Products with packed weights against the reference on the weights as they were given."""

from dataclasses import replace

import pytest
import torch

from headrace.models import self_check
from headrace.models.loading import load_model
from headrace.ops import probe
from headrace.ops.cuda import experts, hardware, inputs, matmul, packing, quantized_matmul
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.products import Products
from headrace.ops.parts import Activation, Expert, Stacked
from headrace.ops.quantized import Code, Quantized, pack
from headrace.ops.reference import experts as reference
from headrace.ops.reference import weights as reference_weights
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.reference.weights import Matrix, Norm, activate, multiply, normalize
from tests.cuda.comparing import assert_close, compare, interpreted_in
from tests.cuda.test_experts import make_router, route
from tests.engine.driving import engine_config
from tests.models.shapes import SHAPES
from tests.ops.quantized import LAYOUTS, random_quantized
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on lanes that are masked off
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")

ROUNDING = [name for name, layout in LAYOUTS.items() if layout.get("rounds_inputs")]
# Each layout, and whether its inputs are rounded. Where they may be, a GPU without FP8 does not.
CASES = [(name, False) for name in LAYOUTS] + [(name, True) for name in ROUNDING]


def by_default(cases, *chosen):
    return [pytest.param(*each, marks=() if each in chosen else pytest.mark.slow) for each in cases]


@pytest.fixture
def backend(device, dtype):
    return CudaBackend(device, str(dtype).removeprefix("torch."), False, 32)


def make_weight(name, outputs, size, device, seed=0):
    return random_quantized(outputs, size, **LAYOUTS[name], seed=seed).map(lambda each: each.to(device))


def round_like(x, weight):
    """To the nearest of the weight's codes, under a scale for each row or for each 128 inputs of it."""
    groups = x.float().split(128 if weight.group_size else x.shape[1], dim=1)
    rounded = []
    for group in groups:
        scale = group.abs().amax(1, keepdim=True) / (127 if weight.code == Code.INT8 else 448)
        codes = (
            (group / scale).round() if weight.code == Code.INT8 else (group / scale).to(torch.float8_e4m3fn)
        )
        rounded.append(codes.float() * scale)
    return torch.cat(rounded, dim=1)


def assert_within(actual, expected, tolerance):
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert actual.shape == expected.shape and errors.max() <= tolerance


def check_products(backend, noise, name, rounds, num_rows, outputs, size, repeatable=False):
    weight, bias = make_weight(name, outputs, size, backend.device.torch), noise(outputs)
    matrix, norm = backend.load_matrix(weight, bias), Norm(noise(size), 0.01)
    x = noise(num_rows + 1, size + 8)[:, :size]
    x[0] *= 50
    x[-1] = torch.nan
    products, is_rounded = Products(repeatable, rounds), rounds and matrix.weight.rounds_inputs

    def expect(rows):
        return multiply(round_like(rows, weight) if is_rounded else rows, weight, bias.float())

    plain = products.linear(Rows(x), None, matrix)
    gated = products.gated(Rows(x), norm, matrix, Activation.SILU).read()
    normed = normalize(x[:-1].float(), Norm(norm.weight.float(), norm.epsilon))
    # A number that lies halfway between two codes may go either way.
    tolerance = max(0.01 * is_rounded, 4 * torch.finfo(x.dtype).eps, 5e-5)
    assert_within(plain[:-1], expect(x[:-1].float()), tolerance)
    assert_within(gated[:-1], activate(*expect(normed).chunk(2, dim=1), Activation.SILU), 2 * tolerance)
    assert not plain[-1].isfinite().any()


@pytest.mark.parametrize("name", LAYOUTS)
def test_packing_keeps_the_weights_and_their_size(name, device, monkeypatch):
    monkeypatch.setattr(packing, "_WEIGHTS_AT_A_TIME", 400)
    backend = CudaBackend(device, "float32", False, 1)
    for weight in (
        make_weight(name, 5, 131, "cpu"),
        make_weight(name, 5, 400, "cpu").take_inputs(slice(37, 330)),
    ):
        assert backend.load_matrix(weight).weight.dequantize().cpu().equal(weight.dequantize())
    weight = make_weight(name, 8, 2880, "cpu")
    assert backend.load_matrix(weight).weight.nbytes <= 1.1 * weight.nbytes


@pytest.mark.parametrize("code", Code)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("bfloat16_arithmetic")
def test_every_code_is_decoded_exactly_in_every_field(code, half, device):
    codes = (torch.arange(2**code.bits)[:, None] + torch.arange(64)).remainder(2**code.bits).to(torch.uint8)
    if code == Code.FP8:
        codes[codes & 127 == 127] = 0
    weight = Quantized(code, pack(codes[::7], code), torch.ones(len(codes[::7])))
    matrix = CudaBackend(device, "float32", False, 1).load_matrix(weight)
    out = Products(False, False).linear(Rows(torch.eye(64, dtype=half, device=device)), None, matrix)
    assert out.T.float().cpu().equal(weight.dequantize())


@interpreted_in("float16")
@pytest.mark.parametrize(("name", "rounds"), CASES)
def test_a_dense_and_a_gated_product(backend, noise, name, rounds):
    check_products(backend, noise, name, rounds, 3, 44, 300)


@pytest.mark.slow
@pytest.mark.usefixtures("bfloat16_arithmetic")
@pytest.mark.parametrize("half", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "rounds"), CASES)
def test_products_of_several_tiles_in_the_other_formats(device, name, rounds, half):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, getattr(torch, half))

    check_products(CudaBackend(device, half, False, 1), noise, name, rounds, 130, 150, 256)


@interpreted_in("float16")
@pytest.mark.parametrize("name", ["int4-zeros", "nvfp4", "fp8-blocks"])
def test_a_ranks_share_whose_groups_are_cut(backend, noise, name):
    whole = make_weight(name, 20, 400, backend.device.torch)
    weights = [whole.take_inputs(slice(37, 330)), whole.take_inputs(slice(48, 400))]
    for weight in (*weights, random_quantized(20, 200, **LAYOUTS[name] | {"group_size": 48})):
        x, matrix = noise(2, weight.shape[1]), backend.load_matrix(weight)
        expected = x.float() @ weight.dequantize().to(x.device).T
        assert_close(Products(False, True).linear(Rows(x), None, matrix), expected)


@interpreted_in("float16")
@pytest.mark.parametrize("name", ROUNDING)
def test_an_activation_and_a_sum_are_rounded_in_their_own_kernels(backend, noise, name, monkeypatch):
    monkeypatch.setattr(inputs, "_WIDEST", 256)
    weight = make_weight(name, 16, 300, backend.device.torch)
    matrix, (x, other), norm = backend.load_matrix(weight), noise(2, 3, 300), Norm(noise(300), 0.01)
    if not matrix.weight.rounds_inputs:
        pytest.skip("this GPU has no FP8")
    x[:, 290] *= 30
    gated, summed = Rows(x, gate=inputs.Gate(other, Activation.GELU)), Rows(x, other)
    for rows, own_norm, exact in (
        (gated, None, activate(other.float(), x.float(), Activation.GELU)),
        (summed, norm, normalize((x + other).float(), norm)),
    ):
        out = Products(False, True).linear(rows, own_norm, matrix)
        assert_within(out, multiply(round_like(exact, weight), weight, None), 0.02)
    assert gated.gate is not None and summed.read().equal(x + other)


@interpreted_in("float16")
@pytest.mark.parametrize("repeatable", [False, True])
def test_stacked_formats_and_the_head(backend, noise, table, repeatable):
    names, norm = ("int4-act-order", "int8-rows"), Norm(noise(72), 0.01)
    first, second = (backend.load_matrix(make_weight(name, 24, 72, "cpu"), noise(24)) for name in names)
    plain = Matrix(noise(24, 72) / 8, None)

    def program(ops, x):
        stacked = ops.linear(x, norm, Stacked((first, plain, second)))
        gated = ops.scale(ops.gated_linear(x, None, Stacked((plain, first)), Activation.SILU), 2)
        return stacked, gated, ops.project_output(x, norm, second, cap=5)

    compare(
        program, table, probe.load(table, [probe.Chunk([1, 2], 0, [0])]), noise(2, 72), repeatable=repeatable
    )


@interpreted_in("float16")
@pytest.mark.parametrize("name", LAYOUTS)
def test_embeddings(backend, dtype, name):
    weight = make_weight(name, 12, 300, backend.device.torch)
    ids = torch.tensor([3, 0, 40], dtype=torch.int32, device=backend.device.torch)
    out = quantized_matmul.embed(backend.load_matrix(weight).weight, ids, 2.5, dtype)
    assert_close(out, 2.5 * weight.dequantize()[[3, 0, 11]])


def check_experts(backend, noise, name, rounds, num_rows, count, size, inner):
    def read(number):
        shapes = (2 * inner, size), (size, inner)
        weights = (make_weight(name, *shape, "cpu", seed=number) for shape in shapes)
        return Expert(*weights, *(each[number] for each in biases))

    biases = noise(count, 2 * inner) / 4, noise(count, size) / 8
    x, router = noise(num_rows + 2, size), make_router(noise, size, count, top_k=2)
    x[num_rows:] = torch.nan
    choices = route(x, router, num_live=num_rows)
    tile = experts.choose_tile(choices, x.dtype, matmul.all_tiles(x.dtype))
    out = experts.mix(x, choices, backend.load_experts(count, read), Activation.SILU, tile, rounds)
    exact = ReferenceBackend(str(x.device), "float32").load_experts(count, read)
    own = reference.Choices(choices.experts[:num_rows].long(), choices.weights[:num_rows])
    tolerance = 0.1 if rounds else max(8 * torch.finfo(x.dtype).eps, 5e-5)
    assert_within(out[:num_rows], reference.mix(x[:num_rows].float(), own, exact, Activation.SILU), tolerance)
    assert not out[num_rows:].any()


@interpreted_in("float16")
@pytest.mark.parametrize(
    ("name", "rounds"), by_default(CASES, ("int4-act-order", False), ("mxfp4", False), ("fp8-blocks", True))
)
def test_experts(backend, noise, name, rounds):
    check_experts(backend, noise, name, rounds, 3, 3, 136, 72)


@interpreted_in("float16")
@pytest.mark.usefixtures("even_dot")
@pytest.mark.parametrize(("name", "rounds"), by_default(CASES, ("int4-zeros", False)))
def test_a_rows_bits_depend_on_neither_the_batch_nor_who_adds_the_splits(
    backend, noise, name, rounds, monkeypatch
):
    monkeypatch.setattr(quantized_matmul, "_LEAST_SPAN", 128)
    gpu = hardware.describe(backend.device.torch)
    monkeypatch.setattr(hardware, "describe", lambda device: gpu._replace(num_multiprocessors=1))
    monkeypatch.setattr(quantized_matmul, "_arrivals", quantized_matmul._arrivals.__wrapped__)
    x, weight = noise(130, 700), make_weight(name, 24, 700, backend.device.torch)
    matrix, products = backend.load_matrix(weight), Products(True, rounds)

    def run(rows):
        return products.linear(Rows(rows), None, matrix, rows.new_empty(len(rows), 24, dtype=rows.dtype))

    whole = run(x)
    assert_within(whole, multiply(x.float(), weight, None), 0.06 if rounds else 0.02)
    assert all(run(x[-count:]).equal(whole[-count:]) for count in (1, 20, 40))


@interpreted_in("float16")
@pytest.mark.parametrize(("name", "rounds"), by_default(CASES, ("mxfp4", False), ("fp8-blocks", True)))
def test_splits_leave_their_counts_at_zero(backend, noise, name, rounds, monkeypatch):
    monkeypatch.setattr(quantized_matmul, "_LEAST_SPAN", 256)
    check_products(backend, noise, name, rounds, 2, 72, 600)
    assert not quantized_matmul._arrivals(noise(1).device).any()


@pytest.mark.parametrize(("outputs", "size"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_one_row_of_llamas_matrices_fills_an_h100(outputs, size):
    x = torch.empty(1, size, dtype=torch.bfloat16)
    codes = torch.empty(1, size // 2, dtype=torch.uint8).expand(outputs, -1)
    weight = packing.Packed(Code.INT4, codes, torch.empty(outputs))
    plan = quantized_matmul.make_plan(x, weight, quantized_matmul.all_tiles(x, weight), repeatable=True)
    assert size % plan.span == 0 and 256 <= outputs // plan.tile.columns * (size // plan.span) <= 4 * 132


def test_torch_multiplies_the_interleaved_codes(device):
    if device == "cuda" and not hardware.describe(torch.empty(0, device=device).device).has_wgmma:
        pytest.skip("it is used only on Hopper")
    weight = make_weight("fp8-rows", 32, 100, device)
    x = torch.randn(70, 100, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    packed, bias = CudaBackend(device, "bfloat16", False, 1).load_matrix(weight, x[0, :32])
    out = quantized_matmul.by_torch(inputs.round_rows(x, packed), packed, bias, x.new_empty(70, 32))
    assert_within(out, multiply(round_like(x, weight), weight, bias.float()), 0.02)


def test_the_reference_expands_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(reference_weights, "_WEIGHTS_AT_A_TIME", 300)
    weight, x, bias = make_weight("int4-act-order", 7, 128, "cpu"), torch.randn(2, 128), torch.randn(7)
    assert_close(multiply(x, weight, bias), x @ weight.dequantize().T + bias)


@on_a_gpu
@pytest.mark.parametrize("num_rows", [1, 30, 63, 255, 2000])
@pytest.mark.parametrize(("name", "rounds"), CASES)
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_real_widths(backend, noise, name, rounds, num_rows):
    for repeatable in (False, True):
        check_products(backend, noise, name, rounds, num_rows, 4096, 4096, repeatable)
    check_experts(backend, noise, name, rounds, num_rows, 8, 2880, 768)


@on_a_gpu
@pytest.mark.parametrize("dtype", ["bfloat16"], indirect=True)
def test_a_graph_of_split_products_gives_the_same_bits_at_every_replay(backend, noise):
    matrix = backend.load_matrix(make_weight("int4-symmetric", 4096, 14336, "cpu"))
    rows, products, graph = noise(2, 16, 14336), Products(False, False), torch.cuda.CUDAGraph()
    expected, x = [products.linear(Rows(each), None, matrix) for each in rows], rows[0].clone()
    with torch.cuda.graph(graph):
        out = products.linear(Rows(x), None, matrix)
    for turn in range(500):
        x.copy_(rows[turn % 2])
        graph.replay()
        assert out.equal(expected[turn % 2])


@on_a_gpu
def test_rows_beyond_two_gigabytes_of_codes(device):
    few = make_weight("int8-rows", 64, 8192, device)
    packed = CudaBackend(device, "float16", False, 1).load_matrix(few).weight
    many = replace(packed, codes=packed.codes.repeat(4200, 1), row_scales=packed.row_scales.repeat(4200))
    x = torch.randn(2, 8192, dtype=torch.float16, device=device)
    assert_close(
        Products(False, False).linear(Rows(x), None, Matrix(many, None))[:, -64:],
        multiply(x.float(), few, None),
    )
    ids = torch.tensor([len(many) - 1], dtype=torch.int32, device=device)
    assert_close(quantized_matmul.embed(many, ids, 1, x.dtype), few[-1:].dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "qwen3.5-moe", "deepseek-v3", "gemma4-shared-caches"])
def test_a_quantized_family_passes_the_check_at_start(tmp_path, cuda, caplog, name, method):
    config = engine_config(**cuda, max_model_len=18, quantize=method)
    assert load_model(save_tiny_model(tmp_path, **SHAPES[name]), config).network.backend.is_triton
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("even_dot")
def test_the_check_at_start_finds_wrong_rounding_and_wrong_decoding(tmp_path, cuda, monkeypatch, caplog):
    config = engine_config(**cuda | {"dtype": "float16"}, max_model_len=2, quantize="fp8", repeatable=True)
    monkeypatch.setattr(self_check, "_has_true_bits", lambda logits: True)
    decoder = load_model(save_tiny_model(tmp_path, num_hidden_layers=1), config).network
    assert decoder.backend.is_triton and not caplog.text
    linear = quantized_matmul.linear
    if decoder.backend.rounds_inputs:
        monkeypatch.setattr(quantized_matmul, "linear", lambda *given: linear(*given).mul_(1.4))
        self_check.settle_rounding(decoder, 2)
        assert not decoder.backend.rounds_inputs and "8-bit activations" in caplog.text
    monkeypatch.setattr(quantized_matmul, "linear", lambda *given: linear(*given).mul_(1.03))
    assert not self_check.passes(decoder, 2)
