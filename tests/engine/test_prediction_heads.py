import pytest
import torch

from headrace.engine.runner import Runner
from headrace.ops import probe
from headrace.ops.cpu import native
from headrace.protocol.errors import StartupError
from tests.engine.driving import (
    REFERENCE,
    engine_config,
    generated,
    make_engine,
    make_sequence,
    random_ids,
    run,
)
from tests.models.parity import TOLERANCE, assert_close
from tests.models.prediction_heads import WITH_HEADS, save_with_head, transformers_drafts
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

needs_kernels = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")


@pytest.mark.parametrize("name", WITH_HEADS)
def test_a_chain_of_drafts_has_the_logits_of_transformers(tmp_path, name):
    folder = save_with_head(tmp_path, name)
    runners = [Runner(folder, engine_config(mtp=True, backend=each)) for each in ("reference", "auto")]
    for ids in (random_ids(5), random_ids(34)):  # the first position counts for most in a short one
        known = len(ids) - 3
        expected = transformers_drafts(folder, ids, num_drafts=2)[-3:]
        for runner in runners:
            probe.run(runner.logits, runner.table, [probe.Chunk(ids[:known], 0, range(3))])
            chunks = [probe.Chunk([ids[at]], at, range(3)) for at in range(known, len(ids))]
            actual = torch.cat([probe.run(runner.drafts, runner.table, [chunk]) for chunk in chunks])
            assert_close({"drafts": actual}, {"drafts": expected}, TOLERANCE[runner.backend.dtype])


@pytest.fixture(scope="module", params=["deepseek-v3", "qwen3.5"])
def model(request, tmp_path_factory):
    return save_with_head(tmp_path_factory.mktemp("model"), request.param, agrees=True)


def with_head(model, **settings):
    engine = make_engine(model, mtp=True, **settings)
    engine.speculator._draft_share = 0.05  # as in a model with many layers
    return engine


def speculative(id, prompt, max_tokens):
    sequence = make_sequence(id, prompt, max_tokens, seed=len(prompt))
    sequence.speculative = True
    return sequence


@needs_kernels
@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 192}, {"max_num_batched_tokens": 7}])
def test_a_head_saves_steps_and_changes_no_token(model, settings):
    plain, drafted = ([speculative(str(i), random_ids(30 + i, i), 80) for i in range(3)] for _ in range(2))
    for sequence in plain:
        sequence.speculative = False
    engine = with_head(model, **settings)
    assert run(engine, *drafted).num_steps < 0.85 * run(make_engine(model, **settings), *plain).num_steps
    assert list(map(generated, drafted)) == list(map(generated, plain))
    assert 0 < engine.speculator.num_accepted < engine.speculator.num_drafted


def test_each_step_drafts_from_the_models_own_hidden_states(model):
    """After accepted and rejected drafts, and on a next turn whose prompt is in the cache."""
    engine, first_drafts = with_head(model, **REFERENCE, max_num_seqs=1), {}
    drafts = engine.runner.drafts

    def recording(batch):
        logits = drafts(batch)
        if batch.runs["offset"][0] == -1:
            first_drafts[int(engine.runner.table.states[0, 0]) - 1] = logits[0]
        return logits

    engine.runner.drafts = recording
    run(engine, first := speculative("first", random_ids(20), 30))
    run(engine, second := speculative("second", first.token_ids + random_ids(3), 30))
    assert second.num_cached_tokens == 48 and min(first_drafts) < 50 < max(first_drafts)
    expected = transformers_drafts(model, second.token_ids)[[position - 1 for position in first_drafts]]
    assert_close(
        {"drafts": torch.stack(list(first_drafts.values()))}, {"drafts": expected}, TOLERANCE["float32"]
    )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mixtral", {}, "mixtral models have none"),
        ("glm4-moe", {}, "have no layers.2.eh_proj.weight"),
        ("qwen3.5", {}, "have no mtp.fc.weight"),
        ("glm4-moe", {"backend": "transformers"}, "--mtp needs the fused decoder"),
    ],
)
def test_a_model_without_a_head_is_refused(tmp_path, name, settings, message):
    with pytest.raises(StartupError, match=message):
        Runner(save_tiny_model(tmp_path, **SHAPES[name]), engine_config(mtp=True, **settings))
