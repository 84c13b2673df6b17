"""`--kv-cache-dtype fp8`, through the engine."""

import pytest
import torch

from headrace.engine.runner import Runner
from headrace.models.files import fingerprint
from headrace.ops.table import FULL
from headrace.protocol.errors import StartupError
from tests.engine.driving import assert_same, engine_config, generated, make_engine, run
from tests.engine.test_repeatability import make_request, others
from tests.engine.test_speculation import decode, with_drafter
from tests.models.shapes import SHAPES
from tests.ops.passes import needs_kernels
from tests.tiny_models import save_tiny_model

FP8 = {"kv_cache_dtype": "fp8"}


@needs_kernels
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5", "deepseek-v3"])
def test_cold_cached_and_chunked_give_equal_logits(tmp_path, name):
    folder = save_tiny_model(tmp_path, **SHAPES[name])
    engine = make_engine(folder, backend="cpu", **FP8)
    alone = run(engine, request := make_request(max_tokens=20))
    assert_same(run(engine, cached := make_request(max_tokens=20)), alone)
    assert cached.num_cached_tokens > 200
    chunked = make_engine(folder, backend="cpu", max_num_batched_tokens=7, threads=2, **FP8)
    assert_same(run(chunked, *others(3), make_request(max_tokens=20)), alone)

    first, unrounded = (
        trace.logits["request"][0] for trace in (alone, run(make_engine(folder), make_request(max_tokens=1)))
    )
    assert len(generated(request)) == 20 and not torch.equal(first, unrounded)
    assert (first - unrounded).norm() < 0.2 * unrounded.norm()


@needs_kernels
def test_a_draft_model_has_such_a_cache_too(tiny_model):
    engine = with_drafter(tiny_model, tiny_model, **FP8)
    assert engine.runner.draft_model.network.block_bytes == engine.runner.model.network.block_bytes
    tokens, num_steps = decode(engine, True)
    assert tokens == decode(make_engine(tiny_model, **FP8), False)[0] and num_steps < 30


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=needs_kernels)])
def test_the_default_cache_holds_nearly_twice_the_tokens(tmp_path, monkeypatch, backend):
    folder = save_tiny_model(tmp_path, head_dim=128)
    config = {"backend": backend, "dtype": "bfloat16", "kv_cache_tokens": None}
    monkeypatch.setattr(Runner, "_estimate_room", lambda *_: 4 << 20)
    wide, narrow = (Runner(folder, engine_config(**config, **each)).num_blocks[FULL] for each in ({}, FP8))
    assert 1.9 * wide < narrow < 2 * wide


def test_only_fp8_changes_the_fingerprint(tiny_model):
    cases = ({}, {"quantize": "int8"}, FP8, {"quantize": "fp8"}, {"quantize": "fp8"} | FP8)
    infos = [Runner(tiny_model, engine_config(backend="reference", **each)).info for each in cases]
    assert [info.fingerprint for info in infos[:2]] == [
        fingerprint(tiny_model, each) for each in (None, "int8")
    ]
    assert all(sum(other.is_named(info.fingerprint) for other in infos) == 1 for info in infos)


def test_another_format_is_refused(tiny_model):
    with pytest.raises(StartupError, match="cannot be fp8_e5m2"):
        Runner(tiny_model, engine_config(kv_cache_dtype="fp8_e5m2"))
