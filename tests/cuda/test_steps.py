"""The whole engine on the cuda back end: padded graphs, sampling, drafts, and lack of memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.engine.constraint import Constraint
from headrace.engine.readout import PromptScores
from headrace.ops.cuda import sizing
from headrace.ops.cuda.device import CudaDevice
from tests.engine.driving import REFERENCE, Trace, make_engine, make_sequence, random_ids, run
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Alternating(Constraint):
    """Allows odd tokens after even ones, and the other way round."""

    def __init__(self):
        self.last = 0

    def masks(self, drafts):
        return [np.full(40, 0x55 if last % 2 else 0xAA, np.uint8) for last in (self.last, *drafts)]

    def advance(self, token_id):
        self.last = token_id


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=64)


def drive(engine):
    """With a stream that is cancelled, and others that arrive, while a step is under way."""
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": -1}
    trace = Trace(engine)
    engine.runner.device.is_queued = True  # the reference too, so that the same steps have run by the cancel
    for sequence in (
        make_sequence("greedy", random_ids(14, 1), 6, temperature=0, logprobs=0),
        make_sequence("filters", random_ids(3, 2), 9, seed=1, top_p=0.8, top_k=20, min_p=0.01, logprobs=3),
        replace(
            make_sequence("ends", random_ids(6, 5), 30, seed=4), end_token_ids=frozenset(range(0, 300, 3))
        ),
        replace(make_sequence("grammar", random_ids(5, 4), 5, seed=3), constraint=Alternating()),
        make_sequence("penalties", random_ids(14, 3), 6, seed=2, logit_bias={5: 6, 6: 6}, **penalties),
    ):
        engine.add(sequence)
    for _ in range(3):
        trace.step()
    engine.abort("filters")
    engine.add(replace(make_sequence("scored", random_ids(5, 6), 2, seed=5), readout=PromptScores(5, 2)))
    return trace.finish()


@pytest.fixture(scope="module")
def expected(model):
    return drive(make_engine(model, **REFERENCE))


def assert_same_logprobs(actual, expected):
    assert actual.chosen == pytest.approx(expected.chosen, abs=1e-3)
    assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-3)


def assert_same_outputs(actual, expected):
    assert actual.finished == expected.finished
    for id, outputs in expected.outputs.items():
        assert actual.tokens(id) == expected.tokens(id), id
        for (_, ours), (_, theirs) in zip(actual.outputs[id], outputs, strict=True):
            if theirs:
                assert_same_logprobs(ours, theirs)
    for id, scores in expected.scores.items():
        for ours, theirs in zip(actual.scores[id], scores, strict=True):
            assert ours.rank == theirs.rank
            assert_same_logprobs(ours, theirs)


@pytest.mark.parametrize(("cache", "preempts"), [(4096, False), (64, True)], ids=["roomy", "preempting"])
def test_a_mixed_batch_gives_the_references_outputs(model, cuda, expected, monkeypatch, cache, preempts):
    engine, preemptions = make_engine(model, **cuda, kv_cache_tokens=cache), []
    preempt = engine.scheduler.preempt
    monkeypatch.setattr(engine.scheduler, "preempt", lambda *given: preemptions.append(preempt(*given)))
    assert_same_outputs(drive(engine), expected)
    assert isinstance(engine.runner.device, CudaDevice)
    assert bool(preemptions) == preempts and len(expected.scores["scored"]) == 4


def test_min_tokens_holds_back_an_end_token(model, cuda):
    sequence = make_sequence("a", random_ids(4), 9, min_tokens=2, logit_bias={9: 100})
    tokens = run(make_engine(model, **cuda), replace(sequence, end_token_ids=frozenset([9]))).tokens("a")
    assert tokens.index(9) == len(tokens) - 1 == 2


def speculate(model, cuda, make_request, **settings):
    """Checks the outputs against a run without drafts, and returns the speculator."""
    engine = make_engine(model, **cuda, **settings)
    engine.speculator._draft_share = 0.01  # or a draft model as large as the model would never pay
    actual = run(engine, replace(make_request(), speculative=True))
    assert_same_outputs(actual, run(make_engine(model, **REFERENCE), make_request()))
    return engine.speculator


def test_drafts_from_a_lookup_change_no_output(model, cuda):
    """It copies the prompt, as the grammar asks, until the penalty has undone the bias."""
    options = {"temperature": 0, "logit_bias": {7: 70, 8: 70}, "frequency_penalty": 20, "logprobs": 1}

    def request():
        return replace(make_sequence("request", [7, 8] * 4, 11, **options), constraint=Alternating())

    speculator = speculate(model, cuda, request)
    assert 0 < speculator.num_accepted < speculator.num_drafted


def test_a_model_that_drafts_for_itself_is_always_right(model, cuda):
    def request():
        return make_sequence("request", random_ids(5), 7, seed=1, repetition_penalty=1.3, logprobs=1)

    speculator = speculate(model, cuda, request, draft_model=str(model))
    assert 0 < speculator.num_accepted == speculator.num_drafted


@pytest.mark.usefixtures("even_dot")
def test_with_repeatable_products_nothing_but_the_request_decides_a_bit(tmp_path, cuda, device):
    on_gpu = device == "cuda"
    large = {"hidden_size": 1024, "intermediate_size": 3000, "head_dim": 128, "vocab_size": 30_001}
    folder = save_tiny_model(tmp_path, **large if on_gpu else {"num_hidden_layers": 1})
    length = 250 if on_gpu else 20
    settings = cuda | {"repeatable": True, "dtype": "bfloat16" if on_gpu else "float16"}
    settings |= {"max_model_len": length + 14, "max_num_seqs": 32}

    def request():
        num_tokens = 12 if on_gpu else 2
        return make_sequence("request", random_ids(length), num_tokens, seed=7, top_p=0.9, logprobs=1)

    engine = make_engine(folder, **settings)
    alone = run(engine, request())
    crowd = [make_sequence(str(i), random_ids(1 + i, i + 1), 1 + i % 9) for i in range(31 if on_gpu else 2)]
    cached = run(engine, *crowd, request())
    chunked = run(make_engine(folder, **settings, max_num_batched_tokens=7), request())
    for other in (cached, chunked):
        assert torch.equal(torch.stack(other.logits["request"]), torch.stack(alone.logits["request"]))
        assert other.outputs["request"] == alone.outputs["request"]


@pytest.mark.parametrize("place", ["pass", "sampling"])
def test_lack_of_memory_shrinks_the_step_and_fails_only_a_single_row(model, cuda, monkeypatch, place):
    def sequences():
        return [make_sequence(str(i), random_ids(2, i), 2, seed=i) for i in range(3)]

    def limit(owner, name, count_rows):
        function = getattr(owner, name)

        def limited(first, *rest):
            if count_rows(first) > room:
                raise torch.OutOfMemoryError
            return function(first, *rest)

        monkeypatch.setattr(owner, name, limited)

    engine, room = make_engine(model, **cuda), 2
    if place == "pass":
        limit(engine.runner, "logits", lambda batch: batch.num_rows)
    else:
        limit(engine.runner.device, "sample", len)
    assert_same_outputs(run(engine, *sequences()), run(make_engine(model, **REFERENCE), *sequences()))
    assert engine.pacer.row_limit < engine.config.max_num_batched_tokens
    room = 0
    assert [error.code for error in run(engine, *sequences()).finished.values()] == ["out_of_memory"] * 3


def test_warming_up_leaves_no_trace_in_a_later_stream(model, cuda):
    cold, warm = (make_engine(model, **cuda) for _ in range(2))
    sizing.warm_up(warm.runner.logits, warm.runner.table)
    outputs = [run(each, make_sequence("a", [5, 6], 2, logprobs=1)).outputs for each in (cold, warm)]
    assert outputs[0] == outputs[1] and len(outputs[0]["a"]) == 2


def test_the_worst_step_scores_every_row_with_room_for_the_longest_context(model, cuda):
    runner, batches = make_engine(model, **cuda, kv_cache_tokens=None, max_model_len=4).runner, []

    def forward(batch):
        batches.append(batch)
        return runner.logits(batch)

    sizing.worst_step(forward, runner.table, 6)
    assert [(each.runs["num_outputs"].tolist(), each.longest) for each in batches] == [([4, 2], 4)]
    assert list(runner.num_blocks.values()) == [4 * 64]
