from itertools import pairwise

import pytest

from benchmarks.workloads import WORKLOADS, Tokens, counted_tokens

TOKENS = Tokens(vocab_size=49152)


@pytest.mark.parametrize(
    ("name", "num_callers", "lengths", "counted"),
    [
        ("solo", 1, [(64, 128)], 128),
        ("batch", 32, [(128, 128)], 4096),
        ("prefill", 1, [(2048, 1)], 2048),
        ("fanout", 16, [(1024, 64)], 1024),
        ("chat", 16, [(608, 32), (736, 32), (864, 32), (992, 32)], 2048),
    ],
)
def test_shape(name, num_callers, lengths, counted):
    callers = WORKLOADS[name](TOKENS)
    assert [[(len(r.prompt), r.max_tokens) for r in caller] for caller in callers] == [lengths] * num_callers
    assert counted_tokens(name, callers) == counted
    assert callers[0][0].prompt[:16] != WORKLOADS[name](TOKENS)[0][0].prompt[:16]


@pytest.mark.parametrize(("name", "shared"), [("batch", 0), ("fanout", 1024), ("chat", 512)])
def test_callers_share_only_the_intended_prefix(name, shared):
    prompts = [caller[0].prompt for caller in WORKLOADS[name](TOKENS)]
    assert len({tuple(prompt[:shared]) for prompt in prompts}) == 1
    rests = [tuple(prompt[shared : shared + 4]) for prompt in prompts if prompt[shared:]]
    assert len(set(rests)) == len(rests)


def test_a_chat_turn_extends_the_last():
    for earlier, later in pairwise(WORKLOADS["chat"](TOKENS)[0]):
        assert later.prompt[: len(earlier.prompt)] == earlier.prompt
