"""The amx variant, on a CPU that has it or on the model in tiles.h."""

import ctypes

import pytest
import torch

from headrace.ops.cpu import native
from headrace.ops.quantized import Code
from headrace.ops.select import select_backend
from tests.ops.passes import native_model
from tests.ops.quantized import random_quantized
from tests.ops.test_cpu_quantized import EVERY_LAYOUT, mixture, mlp, product, random_rows, run

PATH = native.runnable_variants().get("amx")
LIBRARY = PATH and native.open_library(PATH)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PATH, reason="needs AMX, or make check-isa")]
needs_model = pytest.mark.skipif(not hasattr(LIBRARY, "tiles_num_products"), reason="needs make check-isa")

INPUTS = 1100  # several chunks of any storage, the last of them ragged
ROW_COUNTS = [*range(15, 35), 47, 48, 49, 300]  # the last is more than one block


def weight_of(name):
    if name in EVERY_LAYOUT:
        return random_quantized(70, INPUTS, **EVERY_LAYOUT[name])
    weight = torch.randn(70, INPUTS, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2, 1:], weight[3, :-1] = (
        1,
        -1,
        0,
        0,
    )  # the longest rows and the highest peaks
    return weight.to(getattr(torch, name))


def both_variants(build, dtype="int16"):
    tiles, vectors = native_model(build, "amx", dtype), native_model(build, native.AMX_LIBRARY, dtype)
    assert tiles.backend.variant == "amx"
    return tiles, vectors


@pytest.mark.parametrize("name", ["float32", "bfloat16", *EVERY_LAYOUT])
def test_tiles_give_the_bits_of_vectors(name):
    tiles, vectors = both_variants(product(weight_of(name)))
    rows = random_rows(max(ROW_COUNTS), INPUTS)
    rows[0], rows[1], rows[2, 1:], rows[3, :-1], rows[4] = 1, -1, 0, 0, 0
    rows[5, 7], rows[6, 700] = torch.nan, torch.inf
    expected = run(vectors, rows)
    for count in ROW_COUNTS:
        torch.testing.assert_close(run(tiles, rows[:count]), expected[:count], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["int8-rows", "int4-act-order", "mxfp4"])
@pytest.mark.parametrize("block", [mlp, mixture])
def test_so_do_whole_blocks(block, name):
    tiles, vectors = both_variants(block(EVERY_LAYOUT[name]))
    assert torch.equal(run(tiles, random_rows(90)), run(vectors, random_rows(90)))


def uses_tiles(model, num_rows):
    count = ctypes.c_long.in_dll(LIBRARY, "tiles_num_products")
    before = count.value
    run(model, random_rows(num_rows, INPUTS))
    return count.value > before


@needs_model
@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("name", ["float32", "bfloat16", *EVERY_LAYOUT])
def test_which_products_use_tiles(name, dtype):
    if layout := EVERY_LAYOUT.get(name):
        suits = layout["code"] != Code.FP8 and layout.get("group_size", 0) % 32 == 0
    else:
        suits = dtype == "int16"
    tiles, vectors = both_variants(product(weight_of(name)), dtype)
    assert (uses_tiles(tiles, 16), uses_tiles(tiles, 15), uses_tiles(vectors, 16)) == (suits, False, False)


def select(variant):
    sizes = {"num_threads": 1, "max_rows": 1, "repeatable": False, "kv_cache_dtype": "auto"}
    return select_backend(backend="cpu", device="cpu", dtype="auto", variant=variant, **sizes)


def test_amx_is_the_default_and_can_be_turned_off():
    assert [select(each).variant for each in ("auto", "avx512_bf16")] == ["amx", "avx512_bf16"]


@needs_model
@pytest.mark.parametrize(("switch", "warning"), [("refused", "Linux refused"), ("faulty", "other results")])
def test_tiles_that_fail_are_left_out_with_one_warning(switch, warning, caplog, request):
    flag = ctypes.c_int.in_dll(LIBRARY, f"tiles_are_{switch}")
    request.addfinalizer(native.start_amx.cache_clear)
    request.addfinalizer(lambda: setattr(flag, "value", 0))
    native.start_amx.cache_clear()
    flag.value = 1

    assert select("auto").variant == "avx512_bf16"
    assert not uses_tiles(native_model(product(weight_of("float32")), "amx"), 32)
    assert len(caplog.messages) == 1 and warning in caplog.messages[0]
