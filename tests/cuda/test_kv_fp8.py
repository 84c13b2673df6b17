"""Writing an FP8 cache, and the check at start with one. `test_attention.py` reads one."""

from copy import deepcopy

import pytest
import torch

from headrace.models import self_check
from headrace.models.loading import load_model
from headrace.ops import probe
from headrace.ops.cuda import rotary, ties
from headrace.ops.paged import Cache
from headrace.ops.parts import Heads
from headrace.ops.reference.ops import ReferenceOps
from headrace.ops.reference.weights import Rotary
from tests.cuda.comparing import in_fp8, run_kernels
from tests.engine.driving import engine_config
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("num_kv_heads", "latent_size"), [(3, 0), (1, 20)])
def test_the_codes_are_those_of_the_reference(noise, table, num_kv_heads, latent_size):
    """Each head's largest number is 448 times a power of two, so that no division decides a tie."""
    unturned = Rotary(torch.tensor([1.0, 0.0]).repeat(40, 1).to(table.states.device), table.device.zeros(1))
    heads = Heads(3, num_kv_heads, 26, 1.0, unturned, latent_size=latent_size)
    x = noise(21, 9, 26)
    x = (x * 2 ** (5 * noise(21, 9, 26).clamp(-3, 1))).clamp(-448, 448)
    x[..., 3], x[..., 9] = 448, -448
    x = (x * 2 ** noise(21, 9, 1).round()).flatten(1)
    x[5] = 0

    def store(ops, x, cache):
        if latent_size:
            ops.store_latent(ops.columns(x, 3 * 26, 26), heads, cache)
        return ops.rotate_and_store(x, heads, None if latent_size else cache)

    keys = noise(64, num_kv_heads, 26)
    actual = in_fp8(Cache(keys, keys[..., -heads.value_size :]), latent_size)
    expected = deepcopy(actual)
    batch = probe.load(table, [probe.Chunk([0] * 18, 7, [2, 0]), probe.Chunk([0] * 3, 0, [3], 1, 1)])
    run_kernels(lambda ops, x: store(ops, x, actual), table, batch, x)
    store(ReferenceOps(batch, table, None, x.dtype), x, expected)
    places = torch.arange(64)
    torch.testing.assert_close(actual.read(places), expected.read(places), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "gemma4-shared-caches"])
@pytest.mark.slow
def test_a_family_passes_the_check_at_start(tmp_path, cuda, name):
    config = engine_config(**cuda, kv_cache_dtype="fp8", max_model_len=18)
    backend = load_model(save_tiny_model(tmp_path, **SHAPES[name]), config).network.backend
    assert backend.is_triton and backend.fp8_cache


def test_the_check_at_start_allows_flipped_codes_but_no_wrong_scale(tmp_path, cuda, monkeypatch):
    def with_wrong_scales(x, heads, cache, *rest, right=rotary.rotate_and_store):
        queries = right(x, heads, cache, *rest)
        cache.scales[1] *= 2
        return queries

    monkeypatch.setitem(self_check._TOLERANCES, "float16", 0.006)
    config = engine_config(**cuda | {"dtype": "float16"}, kv_cache_dtype="fp8", max_model_len=8)
    decoder = load_model(save_tiny_model(tmp_path, num_hidden_layers=2), config).network
    assert decoder.backend.is_triton
    with monkeypatch.context() as patch:
        patch.setattr(ties, "_FP8_TIE", 0)
        assert not self_check.passes(decoder, 8)
    monkeypatch.setattr(rotary, "rotate_and_store", with_wrong_scales)
    assert not self_check.passes(decoder, 8)
    assert self_check.as_reference(decoder).backend.fp8_cache
