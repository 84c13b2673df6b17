"""Windows and recurrent states, in engines with tiny real models."""

import pytest

from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.table import FULL
from headrace.protocol.blocks import hash_blocks
from headrace.protocol.errors import StartupError
from headrace.replica.reporter import ALONE, Gauge, Reporter
from tests.engine.driving import REFERENCE, Trace, generated, make_engine, make_sequence, random_ids, run
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = ("mistral", "gemma2", "qwen3.5")  # only windows, windows beside full layers, and a hybrid
    return {name: save_tiny_model(tmp_path_factory.mktemp(name), **SHAPES[name]) for name in names}


def test_a_model_with_only_windows_runs_a_context_longer_than_its_cache(models):
    def tokens(kv_cache_tokens):
        engine = make_engine(models["mistral"], **REFERENCE, kv_cache_tokens=kv_cache_tokens)
        return run(engine, make_sequence("a", random_ids(300), 20, temperature=0)).tokens("a")

    assert tokens(96) == tokens(4096)


def test_windows_give_more_context_from_the_same_memory(models):
    engine = make_engine(models["gemma2"], **REFERENCE, kv_cache_tokens=256, max_num_batched_tokens=16)
    shape, num_blocks = engine.runner.cache_shape, engine.runner.num_blocks
    assert shape.bytes_of(num_blocks) <= 16 * sum(engine.runner.model.network.block_bytes.values())
    assert len(run(engine, make_sequence("a", random_ids(390), 10)).tokens("a")) == 10


@pytest.mark.parametrize("name", ["mistral", "gemma2", "qwen3.5"])
def test_next_turns_hit_and_give_the_tokens_of_a_cold_engine(models, name):
    engine = make_engine(models[name], **REFERENCE, max_num_batched_tokens=24)
    run(engine, first := make_sequence("a", random_ids(66), 20, temperature=0))
    for history, num_cached in [(first.token_ids, 80), (first.token_ids[:62], 48)]:
        warm, cold = (make_sequence("b", history + random_ids(9, 1), 4, temperature=0) for _ in range(2))
        run(engine, warm)
        run(make_engine(models[name], **REFERENCE), cold)
        assert warm.num_cached_tokens == num_cached and generated(warm) == generated(cold)


def test_a_windowed_draft_model_that_lags_behind_still_guesses_right(models):
    settings = {"draft_model": str(models["mistral"]), "kv_cache_tokens": 256}
    engine, sequence = (
        make_engine(models["mistral"], **REFERENCE, **settings),
        make_sequence("a", random_ids(120), 30),
    )
    engine.speculator._draft_share, sequence.speculative = 0.05, True
    run(engine, sequence)
    assert engine.speculator.num_accepted == engine.speculator.num_drafted > 10


def test_a_recurrent_draft_model_is_refused(models, tiny_model):
    with pytest.raises(StartupError, match="--draft-model has recurrent layers"):
        make_engine(tiny_model, **REFERENCE, draft_model=str(models["qwen3.5"]))


def test_running_states_that_do_not_fit_cost_slots_and_the_router_hears_of_it(models, monkeypatch):
    def engine_with(room):
        monkeypatch.setattr(ReferenceBackend, "default_cache_bytes", lambda _: room)
        return make_engine(models["qwen3.5"], **REFERENCE, kv_cache_tokens=None)

    slot_bytes = make_engine(models["qwen3.5"], **REFERENCE).runner.model.network.slot_bytes
    engine = engine_with(6 * slot_bytes)
    assert Reporter(engine, "replica", "node", "", ALONE, int).take(0).status.max_num_seqs == 2
    assert run(engine, *(make_sequence(str(i), random_ids(3, i), 2) for i in range(4))).widest_step == 2
    with pytest.raises(StartupError, match="no memory for the KV cache"):
        engine_with(slot_bytes)


def test_the_load_is_that_of_the_fullest_group(models):
    engine = make_engine(models["gemma2"], **REFERENCE, kv_cache_tokens=1024, max_num_batched_tokens=16)
    gauge, trace, (full, window) = Gauge(engine), Trace(engine), engine.runner.num_blocks.values()
    engine.add(sequence := make_sequence("a", random_ids(40), 2))
    trace.step()
    assert engine.cache.capacity == engine.runner.num_blocks[FULL] * 16 and full > 3 * window
    assert gauge.read().status["kv_used_tokens"] / engine.cache.capacity == pytest.approx(
        3 / window, abs=1e-3
    )
    trace.finish()
    load = gauge.read()
    assert load.status["kv_used_tokens"] == 0
    assert load.changes == dict.fromkeys(hash_blocks(b"", sequence.token_ids), True)
