import math

import pytest
import torch

from headrace.engine import sampler
from headrace.ops.cpu import native
from headrace.ops.cpu.recorder import padded
from tests.engine.driving import make_engine, make_sequence

LOGITS = [2.0, -1.0, 4.0, 0.0, 3.0, -2.0]


@pytest.fixture(scope="module", params=["reference", *["cpu"] * bool(native.runnable_variants())])
def backend(request, tiny_model):
    return make_engine(tiny_model, backend=request.param).runner.backend


def sample(backend, logits=LOGITS, prompt=(0,), output=(), **sampling):
    """The result, and the logits that it was drawn from. Greedy unless told otherwise."""
    sequence = make_sequence("a", prompt, **{"temperature": 0} | sampling)
    sequence.token_ids += output
    rows = torch.zeros(1, padded(len(logits)))[:, : len(logits)]
    rows[0] = torch.tensor(logits)
    (result,) = sampler.sample(backend, rows, [sequence])
    return result, rows[0].tolist()


def test_defaults_leave_the_logits_alone(backend):
    assert sample(backend, output=[2, 2]) == ((2, None), LOGITS)


def test_logit_bias_is_added(backend):
    assert sample(backend, logit_bias={5: 100, 2: -0.5}) == ((5, None), [2, -1, 3.5, 0, 3, 98])


def test_repetition_penalty_counts_the_prompt_and_each_token_once(backend):
    result = sample(backend, prompt=[1, 2, 3], output=[2, 0], repetition_penalty=2.0)
    assert result == ((4, None), [1, -2, 2, 0, 3, -2])


def test_presence_and_frequency_penalties_count_only_the_output(backend):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25}
    assert sample(backend, prompt=[2, 4], **penalties) == ((2, None), LOGITS)
    result = sample(backend, prompt=[2, 4], output=[2, 1, 2, 2], **penalties)
    assert result == ((4, None), [2, -1.75, 2.75, 0, 3, -2])


@pytest.mark.parametrize(
    "sampling",
    [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}, {"temperature": 1e-300}],
    ids=lambda sampling: next(iter(sampling)),
)
def test_each_filter_reaches_the_draw(backend, sampling):
    def tokens(**sampling):
        return {
            sample(backend, seed=seed, **{"temperature": 1.0} | sampling)[0].token_id for seed in range(20)
        }

    assert tokens(**sampling) == {2} and len(tokens()) > 1


def test_the_draw_depends_on_the_seed_and_the_position_alone(backend):
    def token(seed, prompt, output=()):
        return sample(backend, [0.0] * 1000, prompt, output, seed=seed, temperature=1.0)[0].token_id

    assert token(1, [1, 2, 3]) == token(1, [4], [5, 6])
    assert len({token(1, [1, 2, 3]), token(2, [1, 2, 3]), token(1, [1, 2, 3, 4])}) == 3


def test_logprobs_are_those_of_the_model(backend):
    expected = torch.tensor(LOGITS).log_softmax(0).tolist()
    result, _ = sample(backend, logprobs=2, logit_bias={5: 100}, temperature=0.5, repetition_penalty=2.0)
    assert result == (5, (expected[5], [(2, expected[2]), (4, expected[4])]))
    assert sample(backend, logprobs=0)[0] == (2, (expected[2], []))


def test_logprobs_are_finite(backend):
    result, _ = sample(backend, [-math.inf, 3e38, -3e38], logprobs=20)
    assert result.logprobs.chosen == 0 and len(result.logprobs.top) == 3
    assert all(math.isfinite(logprob) for _, logprob in result.logprobs.top)


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        ({"top_k": 2**70}, {0, 1, 2, 3, 4, 5}),
        ({"seed": -(2**70)}, {0, 1, 2, 3, 4, 5}),
        ({"temperature": 1e300}, {0, 1, 2, 3, 4, 5}),
        ({"repetition_penalty": 1e300}, {0, 3, 4, 5}),
        ({"repetition_penalty": 1e-300}, {2}),
        ({"logit_bias": dict.fromkeys(range(5), -math.inf)}, {5}),
    ],
)
def test_extreme_settings_still_give_a_token(backend, sampling, possible):
    result, _ = sample(backend, [*LOGITS, -math.inf], prompt=[1, 2, 3], **{"temperature": 1.0} | sampling)
    assert result.token_id in possible
