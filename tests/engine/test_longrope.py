"""Each token is what transformers' uncached forward pass gives at that length."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.readout import PromptScores
from headrace.ops.cpu import native
from headrace.protocol.blocks import BLOCK_SIZE, root_hash
from headrace.protocol.cluster import make_tickets
from tests.engine.driving import (
    REFERENCE,
    assert_same,
    make_engine,
    make_sequence,
    random_ids,
    run,
)
from tests.serving import make_spec
from tests.tiny_models import load_with_transformers, save_tiny_model

SHORT = 48
PROMPT = random_ids(100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    factors = {"short_factor": [1 + i / 20 for i in range(8)], "long_factor": [1.5 + i for i in range(8)]}
    return save_tiny_model(
        tmp_path_factory.mktemp("phi3"),
        "phi3",
        original_max_position_embeddings=SHORT,
        rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors},
    )


def make_request(length=30, max_tokens=40, id="request"):
    sequence = make_sequence(id, PROMPT[:length], max_tokens, seed=7, logprobs=2, frequency_penalty=0.2)
    sequence.root_hash = root_hash("f")
    return sequence


def num_restarts(trace, id="request"):
    return sum(chunk.start == 0 for chunk in trace.chunks[id]) - 1


@torch.no_grad()
def test_logits_on_both_sides_of_the_edge_and_across_it(model):
    # The prompt's length, the output's, and whether it must start again.
    cases = [(9, 3, 0), (SHORT - 3, 4, 0), (SHORT - 3, 5, 1), (SHORT, 1, 0), (SHORT, 3, 1), (SHORT + 1, 2, 0)]
    sequences = [
        make_sequence(str(i), random_ids(case[0], i), case[1], seed=i) for i, case in enumerate(cases)
    ]
    trace, reference = run(make_engine(model, **REFERENCE), *sequences), load_with_transformers(model)
    for sequence, (length, max_tokens, restarts) in zip(sequences, cases, strict=True):
        ids = torch.tensor([sequence.token_ids])
        expected = [
            reference(ids[:, :end], use_cache=False).logits[0, -1]
            for end in range(length, length + max_tokens)
        ]
        torch.testing.assert_close(trace.logits[sequence.id], expected, atol=2e-4, rtol=0)
        assert num_restarts(trace, sequence.id) == restarts


@torch.no_grad()
@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_prompts_scores_follow_its_length(model, length):
    sequence = make_request(length, max_tokens=3)
    sequence.readout = PromptScores(length, 0)
    scores = run(make_engine(model, **REFERENCE), sequence).scores["request"]
    logprobs = load_with_transformers(model)(torch.tensor([PROMPT[:length]])).logits[0].log_softmax(1)
    expected = logprobs[range(length - 1), PROMPT[1:length]]
    assert [each.chosen for each in scores] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.fixture(scope="module")
def alone(model):
    if not native.runnable_variants():
        pytest.skip("the cpu back end was not built")
    return run(make_engine(model, backend="cpu"), make_request())


def test_neither_max_tokens_nor_the_context_changes_a_token(model, alone):
    short = run(make_engine(model, backend="cpu", max_model_len=SHORT), make_request(max_tokens=18))
    assert short.outputs["request"] == alone.outputs["request"][:18]


def test_an_end_token_at_the_edge_ends_it(model, alone):
    sequence, tokens = make_request(), alone.tokens("request")[: SHORT - 29]
    sequence.token_ids += tokens[:-1]
    sequence.end_token_ids = frozenset(tokens[-1:])
    trace = run(make_engine(model, backend="cpu"), sequence)
    assert trace.tokens("request") == tokens[-1:] and trace.finished == {"request": None}


def test_in_small_chunks_among_short_and_long_streams_with_its_prefix(model, alone):
    engine = make_engine(model, backend="cpu", max_num_batched_tokens=11)
    others = [make_request(length, 20, str(length)) for length in (17, 40, 90)]
    assert_same(run(engine, *others, make_request()), alone)


@pytest.mark.parametrize("num_blocks", [7, 9], ids=["while short", "while long"])
def test_after_preemption(model, alone, num_blocks):
    engine = make_engine(model, backend="cpu", kv_cache_tokens=num_blocks * BLOCK_SIZE)
    trace = run(engine, make_sequence("older", random_ids(60, seed=1), max_tokens=50), make_request())
    assert engine.scheduler.num_preemptions > 0
    assert_same(trace, alone)


@pytest.mark.parametrize("length", [SHORT - 1, SHORT, SHORT + 1, SHORT + 9])
def test_resumed_on_another_engine(model, alone, length):
    sequence = make_request()
    sequence.token_ids += alone.tokens("request")[: length - 30]
    assert_same(run(make_engine(model, backend="cpu"), sequence), alone, skip=length - 30)


def test_no_draft_crosses_the_edge(model, alone, monkeypatch):
    engine, sequence = make_engine(model, backend="cpu"), make_request()
    sequence.speculative = True
    guesses = [each ^ (at % 7 == 0) for at, each in enumerate(sequence.token_ids + alone.tokens("request"))]

    def look_up(stream, token_ids):
        stream.lookup.record(9, 9)
        return guesses[len(token_ids) :]

    monkeypatch.setattr("headrace.engine.speculation._Stream.look_up", look_up)
    trace = run(engine, sequence)
    assert engine.speculator.num_accepted > 15
    assert_same(trace, alone)


def test_a_draft_model_without_long_rows_changes_no_token(model, alone, tmp_path):
    draft = save_tiny_model(
        tmp_path, num_hidden_layers=1, hidden_size=16, intermediate_size=16, max_position_embeddings=72
    )
    engine, sequence = make_engine(model, backend="cpu", draft_model=str(draft)), make_request()
    sequence.speculative = True
    assert_same(run(engine, sequence), alone)
    assert engine.speculator.num_drafted


@pytest.mark.parametrize(
    ("max_tokens", "next_length", "num_cached"), [(5, SHORT, 32), (5, SHORT + 1, 0), (40, 75, 64)]
)
def test_the_next_turn_finds_what_the_router_expects(model, max_tokens, next_length, num_cached):
    engine, first = make_engine(model), make_request(max_tokens=max_tokens)
    run(engine, first)
    prompt = (first.token_ids + PROMPT)[:next_length]
    spec = make_spec(prompt_ids=prompt, short_context=engine.runner.info.short_context)
    (ticket,), cached = make_tickets([spec]), first.block_hashes()
    assert len(set(ticket.block_hashes) & set(cached)) * BLOCK_SIZE == num_cached

    second = replace(make_sequence("second", prompt, 1), root_hash=root_hash("f"))
    run(engine, second)
    assert second.num_cached_tokens == num_cached and second.block_hashes() == ticket.block_hashes
