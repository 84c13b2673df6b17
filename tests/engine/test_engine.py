import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.ops.cpu import native
from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks, root_hash
from headrace.protocol.errors import InvalidRequestError
from tests.engine import released
from tests.engine.driving import (
    CPU_KERNELS,
    REFERENCE,
    Trace,
    generated,
    make_engine,
    make_sequence,
    random_ids,
    run,
)

every_backend = pytest.mark.parametrize("kernels", [pytest.param(REFERENCE, id="reference"), *CPU_KERNELS])
POISON = 299


@every_backend
def test_an_idle_step_does_nothing(tiny_model, kernels):
    engine = make_engine(tiny_model, **kernels)
    output = engine.step()
    assert not (output.sequence_ids or output.finished or engine.has_work)


def test_a_sequence_ends_at_its_length_or_an_end_token(tiny_model):
    engine, prompt = make_engine(tiny_model), random_ids(5)
    trace = run(engine, make_sequence("a", prompt, max_tokens=6))
    assert (len(trace.tokens("a")), trace.finished, trace.num_steps) == (6, {"a": None}, 6)

    tokens, stopped = trace.tokens("a"), make_sequence("a", prompt, max_tokens=6)
    stopped.end_token_ids = frozenset([tokens[2], prompt[-1]])
    assert run(engine, stopped).tokens("a") == generated(stopped) == tokens[:3]


@pytest.mark.parametrize("backend", released.BACKENDS)
def test_seeds_give_the_tokens_of_the_released_commit(tiny_model, backend):
    if backend not in ("reference", *native.runnable_variants()):
        pytest.skip("this CPU cannot run those kernels")
    assert released.generate(tiny_model, backend) == json.loads(released.RECORD.read_text())[backend]


def test_abort_ends_running_and_waiting_sequences(tiny_model):
    engine = make_engine(tiny_model, max_num_seqs=2)
    for i, id in enumerate(["kept", "running", "waiting"]):
        engine.add(make_sequence(id, random_ids(20, i), max_tokens=4))
    trace = Trace(engine)
    trace.step()
    trace.step()
    for id in ["running", "waiting", "running", "unknown"]:
        engine.abort(id)
    assert {id: len(outputs) for id, outputs in trace.finish().outputs.items()} == {"kept": 4, "running": 1}


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ([], {}),
        ([1, 300], {}),
        ([-1], {}),
        ([1], {"logit_bias": {300: 1.0}}),
        ([1], {"logit_bias": {-1: 1.0}}),
        ([1] * 60, {"max_tokens": 5}),
    ],
)
def test_a_request_that_cannot_run_is_refused(tiny_model, prompt, settings):
    engine = make_engine(tiny_model, max_model_len=64)
    with pytest.raises(InvalidRequestError):
        engine.add(make_sequence("a", prompt, **settings))
    assert not engine.sequences and not engine.scheduler.waiting


@every_backend
@pytest.mark.parametrize("limit", ["max_model_len", "kv_cache_tokens"])
def test_a_sequence_can_fill_the_context(tiny_model, kernels, limit):
    engine = make_engine(tiny_model, **kernels, **{limit: 48})
    assert engine.runner.info.max_model_len == 48
    trace = run(engine, *(make_sequence(id, random_ids(32), max_tokens=16) for id in "ab"))
    assert len(trace.tokens("a")) == 16 and trace.tokens("a") == trace.tokens("b")


def test_reference_gives_the_same_tokens_from_cache_and_after_preemption(tiny_model):
    def sequences():
        return [make_sequence(str(i), random_ids(32) + random_ids(i, i), 40, seed=i) for i in range(4)]

    engine, crowd = make_engine(tiny_model, **REFERENCE, kv_cache_tokens=10 * BLOCK_SIZE), sequences()
    run(engine, *reversed(crowd))
    assert engine.scheduler.num_preemptions > 0
    assert [sequence.num_cached_tokens for sequence in crowd] == [31, 32, 32, 0]
    for together, alone in zip(crowd, sequences(), strict=True):
        run(make_engine(tiny_model, **REFERENCE), alone)
        assert together.token_ids == alone.token_ids


def test_the_cache_reports_the_hashes_that_a_router_computes(tiny_model):
    engine = make_engine(tiny_model)
    for salt, num_cached in [("", 0), ("other", 0), ("", 32)]:
        sequence = make_sequence("a", random_ids(40), max_tokens=20)
        sequence.root_hash = root_hash(engine.runner.info.fingerprint, salt)
        run(engine, sequence)
        assert sequence.num_cached_tokens == num_cached
        stored = [] if num_cached else hash_blocks(sequence.root_hash, sequence.token_ids)
        assert engine.cache.take_changes() == dict.fromkeys(stored, True)


@pytest.fixture(scope="module", params=[math.nan, math.inf])
def poisoned_model(request, tiny_model, tmp_path_factory):
    """One token's embedding is not a number."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("poisoned"), dirs_exist_ok=True)
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON, 3] = request.param
    save_file(tensors, folder / "model.safetensors")
    return folder


@every_backend
def test_nan_logits_end_only_their_sequence(poisoned_model, kernels):
    def healthy():
        return make_sequence("healthy", random_ids(3), max_tokens=50, logit_bias={POISON: -100})

    def new_engine():
        return make_engine(poisoned_model, **kernels, kv_cache_tokens=4 * BLOCK_SIZE)

    # The cache is so small that the healthy sequence goes on in the poisoned one's blocks.
    trace = run(new_engine(), healthy(), make_sequence("poisoned", [POISON] * 30, logprobs=2))
    assert (trace.tokens("poisoned"), trace.finished["poisoned"].code) == ([], "invalid_logits")
    alone = run(new_engine(), healthy())
    assert len(trace.tokens("healthy")) == 50 and trace.tokens("healthy") == alone.tokens("healthy")
    torch.testing.assert_close(trace.logits["healthy"], alone.logits["healthy"], atol=1e-4, rtol=0)
