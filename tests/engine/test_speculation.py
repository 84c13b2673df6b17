import shutil

import pytest

from headrace.ops.cpu import native
from tests.engine.driving import generated, make_engine, make_sequence, random_ids, run
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")
LOOPING = {"temperature": 0, "logit_bias": {7: 100.0}}


def decode(engine, speculative, count=1, max_tokens=80, **sampling):
    """The outputs, and the steps that they took."""
    sequences = [
        make_sequence(str(i), random_ids(30, i), max_tokens, seed=i, **sampling) for i in range(count)
    ]
    for sequence in sequences:
        sequence.speculative = speculative
    steps = run(engine, *sequences).num_steps
    return list(map(generated, sequences)), steps


def with_drafter(model, draft, **settings):
    engine = make_engine(model, draft_model=str(draft), **settings)
    engine.speculator._draft_share = 0.1  # as if it were much smaller
    return engine


@pytest.mark.parametrize("sampling", [LOOPING, {"temperature": 0}, {"top_k": 2}, {"frequency_penalty": 1.0}])
@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 160}, {"max_num_batched_tokens": 7}])
def test_drafts_change_no_token(tiny_model, sampling, settings):
    expected, _ = decode(make_engine(tiny_model), False, 3, **sampling)
    for engine in (make_engine(tiny_model, **settings), with_drafter(tiny_model, tiny_model, **settings)):
        assert decode(engine, True, 3, **sampling)[0] == expected


def test_a_lookup_speeds_up_repetition(tiny_model):
    assert decode(make_engine(tiny_model), True, **LOOPING)[1] < 25


def test_a_good_draft_model_speeds_up_sampling(tiny_model, tmp_path):
    engine = with_drafter(tiny_model, shutil.copytree(tiny_model, tmp_path / "twin"))
    assert decode(engine, True)[1] < 30
    assert not engine.speculator._streams


def test_it_gives_up_on_a_bad_draft_model(tiny_model, tmp_path):
    engine = with_drafter(tiny_model, save_tiny_model(tmp_path, seed=1, vocab_size=320), max_model_len=400)
    assert decode(engine, True, max_tokens=300)[0] == decode(engine, False, max_tokens=300)[0]
    assert 0 < engine.speculator.num_drafted < 40


def test_a_full_batch_gets_no_drafts(tiny_model):
    engine = make_engine(tiny_model)
    decode(engine, True, 32, max_tokens=20, **LOOPING)
    assert engine.speculator.num_drafted < 32


def test_a_guess_costs_more_where_it_reads_further_experts(tmp_path):
    few_of_many = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    engine = make_engine(save_tiny_model(tmp_path, **SHAPES["qwen3-moe"] | few_of_many))
    model, cost = engine.runner.model, engine.speculator._cost
    assert model.active_bytes == pytest.approx(4 * (2 * 2 * 3 * 256 * 64 + 2 * 18432 + 2 * 19200), rel=0.02)
    assert (
        cost(1) == pytest.approx(5)
        and cost(2) - cost(1) > 3
        and cost(201) - cost(200) == pytest.approx(1, abs=0.01)
    )
