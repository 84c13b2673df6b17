"""The whole engine on a model with delta nets and experts."""

import pytest
import torch

from tests.engine.driving import REFERENCE, make_engine, make_sequence, random_ids, run, with_planted_drafts
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 8}


def test_chunks_drafts_and_the_next_turn_give_the_references_logits(tmp_path, cuda):
    folder = save_tiny_model(tmp_path, **SHAPES["qwen3-next"] | SMALL)
    settings = {"max_model_len": 64, "max_num_seqs": 2}
    reference, prompt = make_engine(folder, **REFERENCE, **settings), random_ids(21)
    expected = run(reference, make_sequence("first", prompt, 16, seed=1))
    history = [*prompt, *expected.tokens("first"), 1, 2]
    expected.logits |= run(reference, make_sequence("next", history, 2, seed=2)).logits

    engine = make_engine(folder, **cuda, **settings, max_num_batched_tokens=12)
    assert engine.runner.backend.is_triton
    propose = engine.speculator.propose
    with_planted_drafts(engine, prompt, expected.tokens("first"))
    first = run(
        engine, make_sequence("first", prompt, 16, seed=1), make_sequence("other", random_ids(3, 1), 5)
    )
    engine.speculator.propose = propose
    second = run(engine, make_sequence("next", history, 2, seed=2))

    assert sum(map(len, first.chunks["first"])) > len(prompt) + 16, "no draft was rejected"
    assert engine.speculator.num_accepted and second.chunks["next"][0].start == 32
    for id, logits in (first.logits | second.logits).items():
        if id != "other":
            torch.testing.assert_close(
                torch.stack(logits), torch.stack(expected.logits[id]), rtol=0, atol=2e-3
            )
