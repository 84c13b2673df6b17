"""Random chats on real kernels with short pools: every stream has the tokens that it has alone."""

import random

import pytest

from headrace.engine.engine import Engine
from headrace.engine.sizing import CacheShape
from headrace.ops.cpu import native
from tests.engine.driving import engine_config, make_sequence, random_ids
from tests.models.prediction_heads import save_with_head
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built"),
]
LONGEST = 304


@pytest.fixture(scope="module", params=["qwen3.5", "deepseek-v3", "gpt-oss", "gemma4-shared-caches"])
def model(request, tmp_path_factory):
    """Its folder, and the settings that give it drafts."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in ("qwen3.5", "deepseek-v3"):
        return save_with_head(folder, request.param, agrees=True), {"mtp": True}
    save_tiny_model(folder, **SHAPES[request.param])
    return folder, {"draft_model": str(folder)} if request.param == "gpt-oss" else {}


def next_request(rng, name, earlier):
    """A new chat, a next turn, a branch of an earlier one, or the rest of a stream that has failed over."""
    history = rng.choice(earlier).token_ids if earlier and rng.random() < 0.8 else []
    history = history[: rng.choice([len(history), len(history) // 16 * 16, rng.randint(0, len(history))])]
    tokens = (history + random_ids(rng.choice([0, 3, 20, 90]), rng.random()))[: LONGEST - 60] or [1]
    sequence = make_sequence(name, tokens, rng.randint(6, 60), seed=rng.randrange(99))
    sequence.num_prompt_tokens = max(len(tokens) - rng.choice([0, 0, 5]), 1)
    sequence.speculative, sequence.priority = rng.random() < 0.8, rng.randrange(2)
    sequence.context = rng.choice(["", "a", "b"])
    return sequence


@pytest.mark.parametrize(("num_slots", "num_snapshots", "num_rows"), [(2, 0, 40), (6, 2, 512), (6, 40, 9)])
def test_random_chats(model, monkeypatch, num_slots, num_snapshots, num_rows):
    (folder, drafts), rng = model, random.Random(num_rows)
    alone = Engine(folder, engine_config())
    monkeypatch.setattr(CacheShape, "count_states", lambda *_: (num_slots, num_snapshots))
    limits = {"kv_cache_tokens": LONGEST, "max_num_batched_tokens": num_rows}
    engine = Engine(folder, engine_config(max_num_seqs=num_slots, **limits, **drafts))
    engine.speculator._draft_share = 0.05  # as in a model with many layers

    sequences, lengths = [], []
    for _ in range(20_000):
        if len(sequences) < 20 and rng.random() < 0.08:
            sequences.append(next_request(rng, str(len(sequences)), sequences))
            lengths.append(len(sequences[-1].token_ids))
            engine.add(sequences[-1])
        if engine.sequences and rng.random() < 0.005:
            engine.abort(rng.choice(list(engine.sequences)))
        if engine.has_work:
            engine.step()
    assert engine.cache.is_idle and not engine.has_work
    assert engine.speculator.num_accepted or not drafts

    for sequence, length in zip(sequences, lengths, strict=True):
        plain = make_sequence("", sequence.token_ids[:length], sequence.max_tokens)
        plain.sampling, plain.num_prompt_tokens = sequence.sampling, sequence.num_prompt_tokens
        plain.root_hash = sequence.id.encode()  # so that it finds nothing in the cache
        alone.add(plain)
        while alone.has_work:
            alone.step()
        assert sequence.token_ids == plain.token_ids[: len(sequence.token_ids)]
