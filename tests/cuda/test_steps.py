"""The whole engine on the cuda back end: padded graphs, sampling, the look ahead, and lack of memory."""

import numpy as np
import pytest
import torch

from headrace.engine import sizing
from headrace.engine.constraint import Constraint
from headrace.engine.readout import PromptScores
from tests.engine.driving import REFERENCE, Trace, make_engine, make_sequence, random_ids, run
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Odd(Constraint):
    """Allows odd tokens after even ones, and the other way round."""

    def __init__(self):
        self.bits = 0xAA

    def allowed(self):
        return np.full(40, self.bits, np.uint8)

    def advance(self, token_id):
        self.bits = 0x55 if token_id % 2 else 0xAA


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=64)


def mixed():
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": -1}
    sequences = [
        make_sequence("greedy", random_ids(14, 1), 7, temperature=0, logprobs=0),
        make_sequence("filters", random_ids(3, 2), 9, seed=1, top_p=0.8, top_k=20, min_p=0.01, logprobs=3),
        make_sequence("penalties", random_ids(9, 3), 11, seed=2, logit_bias={5: 6, 6: 6}, **penalties),
        make_sequence("grammar", random_ids(5, 4), 9, seed=3),
        make_sequence("ends", random_ids(6, 5), 30, seed=4),
    ]
    sequences[3].constraint, sequences[4].end_token_ids = Odd(), frozenset(range(0, 300, 5))
    return sequences


def drive(engine):
    """With a stream that is cancelled, and others that arrive, while a step is under way."""
    trace = Trace(engine)
    for sequence in mixed():
        engine.add(sequence)
    for _ in range(3):
        trace.step()
    engine.abort("filters")
    engine.add(scored := make_sequence("late", random_ids(8, 6), 4, seed=5))
    scored.readout = PromptScores(scored.token_ids[:], 0)
    engine.add(copying := make_sequence("copying", [1, 2, 3] * 4, 3, temperature=0))
    copying.speculative = True
    while engine.sequences:
        for output in engine.step():
            trace.outputs[output.sequence.id].append(output)
    assert engine.pool.num_free == engine.pool.num_blocks
    return trace


def assert_same_outputs(actual, expected):
    for id, outputs in expected.outputs.items():
        assert actual.tokens(id) == expected.tokens(id), id
        for ours, theirs in zip(actual.outputs[id], outputs, strict=True):
            if theirs.logprobs:
                assert ours.logprobs.chosen == pytest.approx(theirs.logprobs.chosen, abs=1e-3)
                assert dict(ours.logprobs.top) == pytest.approx(dict(theirs.logprobs.top), abs=1e-3)


@pytest.mark.parametrize("cache", [4096, 96], ids=["roomy", "preempting"])
def test_a_mixed_batch_gives_the_references_tokens(model, cuda, cache):
    engine = make_engine(model, **cuda, kv_cache_tokens=cache)
    assert_same_outputs(drive(engine), drive(make_engine(model, **REFERENCE)))
    assert engine.runner.backend.name == "cuda" and engine.lookahead.num_rows_used > 5


def test_each_decode_step_is_launched_before_the_last_is_read(model, cuda):
    engine = make_engine(model, **cuda)
    run(engine, *(make_sequence(str(i), random_ids(13, i), 6) for i in range(3)))
    assert engine.lookahead.num_rows_used == 3 * 5


@pytest.mark.usefixtures("even_dot")
def test_with_repeatable_products_nothing_but_the_request_decides_a_bit(tmp_path, cuda, device):
    on_gpu = device == "cuda"
    sizes = (
        {"hidden_size": 1024, "intermediate_size": 3000, "head_dim": 128, "vocab_size": 30_001}
        if on_gpu
        else {}
    )
    folder, length = save_tiny_model(tmp_path, **sizes), 250 if on_gpu else 30
    settings = cuda | {"repeatable": True, "dtype": "bfloat16" if on_gpu else "float16"}
    settings |= {"max_model_len": length + 14, "max_num_seqs": 32}

    def request():
        return make_sequence(
            "request", random_ids(length), 12 if on_gpu else 4, seed=7, top_p=0.9, logprobs=1
        )

    engine = make_engine(folder, **settings)
    alone = run(engine, request())
    crowd = [make_sequence(str(i), random_ids(1 + i, i + 1), 3 + i % 9) for i in range(31 if on_gpu else 4)]
    cached = run(engine, *crowd, request())
    chunked = run(make_engine(folder, **settings, max_num_batched_tokens=7), request())
    for other in (cached, chunked):
        assert torch.equal(torch.stack(other.logits["request"]), torch.stack(alone.logits["request"]))
        assert [each[1:] for each in other.outputs["request"]] == [
            each[1:] for each in alone.outputs["request"]
        ]


@pytest.mark.parametrize("place", ["pass", "sampling"])
def test_lack_of_memory_shrinks_the_step_and_fails_only_a_single_row(model, cuda, monkeypatch, place):
    def sequences():
        return [make_sequence(str(i), random_ids(4, i), 3, seed=i) for i in range(3)]

    def limited(function, count):
        def call(first, *rest):
            if count(first) > room:
                raise torch.OutOfMemoryError
            return function(first, *rest)

        return call

    def finish():
        outputs = []
        for sequence in sequences():
            engine.add(sequence)
        while engine.sequences:
            outputs += engine.step()
        return sorted(outputs, key=lambda each: each.sequence.id)

    engine = make_engine(model, **cuda)
    expected, room = [each.token_id for each in finish()], 2
    if place == "pass":
        engine.runner.logits = limited(engine.runner.logits, lambda batch: len(batch.token_ids))
    else:
        monkeypatch.setattr(engine, "_draw", limited(engine._draw, len))
    assert [each.token_id for each in finish()] == expected
    room = 0
    assert [each.error.code for each in finish()] == ["out_of_memory"] * 3
    assert engine.pool.num_free == engine.pool.num_blocks


def test_the_worst_step_runs_and_leaves_a_cache(model, cuda, device):
    runner = make_engine(model, **cuda, kv_cache_tokens=None).runner
    seen = []
    sizing.worst_step(lambda batch: seen.append(batch) or runner.logits(batch), runner.backend, 70, 2, 64)
    assert (len(seen[0].output_rows), list(seen[0].segments[::4])) == (70, [0, 58])
    assert runner.num_blocks == 4 * 64 * 4
