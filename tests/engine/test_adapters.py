"""Sequences with different adapters share steps, and each gets what it would get alone."""

import pytest

from tests.adapters import install, logprobs_of, save_adapter
from tests.engine.driving import assert_same, make_engine, make_sequence, random_ids, run
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model


def request(id, adapter, length=37, **sampling):
    sequence = make_sequence(id, random_ids(length), 12, seed=3, logprobs=0, **sampling)
    sequence.adapter, sequence.root_hash = adapter, bytes([adapter])
    return sequence


@pytest.mark.parametrize("name", ["odd-sizes-biases", "qwen3-next", "deepseek-v3"])
def test_a_batch_changes_no_bit_and_the_logprobs_are_pefts(tmp_path, monkeypatch, name):
    monkeypatch.setattr("headrace.engine.adapters._WORDS_AT_A_TIME", 5000)
    model = save_tiny_model(tmp_path / "model", **SHAPES[name])
    trained = [save_adapter(model, tmp_path / str(seed), seed, r=4 + 5 * seed) for seed in range(2)]

    def start(numbers, **settings):
        engine = make_engine(model, backend="cpu", dtype="int16", enable_lora=True, max_loras=2, **settings)
        for seed, number in enumerate(numbers):
            install(engine.runner, tmp_path / str(seed), number)
        return engine

    alone = run(start([1, 2]), request("request", 1))
    others = [request(str(i), i % 3, length=5 + 7 * i) for i in range(9)]
    mixed = run(start([2, 1], threads=3, max_num_batched_tokens=23), *others, request("request", 2))
    assert mixed.widest_step > 3
    assert_same(mixed, alone)
    expected = logprobs_of(trained[0], random_ids(37), alone.tokens("request"))
    assert [each.chosen for _, each in alone.outputs["request"]] == pytest.approx(expected, abs=0.02)
