"""A step is launched before the last is read, whatever it holds, and nothing that happens between shows."""

import random

import numpy as np
import pytest

from headrace.engine.constraint import Constraint
from headrace.engine.readout import PromptEmbedding, PromptScores
from headrace.ops.cpu import native
from tests.engine.driving import REFERENCE, Trace, make_engine, make_sequence, random_ids, run
from tests.models.shapes import SHAPES
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")


class Alternating(Constraint):
    """Allows odd tokens after even ones, and the other way round."""

    def __init__(self):
        self.last = 0

    def masks(self, drafts):
        return [np.full(40, 0x55 if each % 2 else 0xAA, np.uint8) for each in (self.last, *drafts)]

    def advance(self, token_id):
        self.last = token_id


def make_request(number):
    """Each feature at random. The bias makes the output repeat itself, so that lookups find something."""
    rng = random.Random(number)
    prompt = random_ids(rng.choice([0, 16, 40])) + random_ids(rng.randint(1, 30), number)
    choices = {"temperature": [0, 1], "top_p": [1, 0.8], "frequency_penalty": [0, 0.1], "logprobs": [None, 2]}
    choices |= {"repetition_penalty": [1, 1.1], "logit_bias": [{}, {6: 9, 7: 9}, {6: 30, 7: 30}]}
    settings = {name: rng.choice(values) for name, values in choices.items()}
    sequence = make_sequence(str(number), prompt, rng.choice([1, 5, 40]), seed=number, **settings)
    sequence.priority, sequence.speculative = rng.randint(0, 1), rng.random() < 0.6
    sequence.end_token_ids = frozenset(rng.sample(range(300), rng.choice([0, 15])))
    match rng.randrange(7):
        case 0 | 1:
            sequence.constraint = Alternating()
        case 2:
            sequence.readout, sequence.max_tokens = PromptScores(len(prompt), 1), rng.choice([0, 9])
        case 3:
            sequence.readout, sequence.max_tokens = PromptEmbedding(len(prompt), "mean"), 0
    return sequence


@pytest.fixture(
    scope="module",
    params=[
        "llama",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "gemma2", "qwen3.5")),
    ],
)
def model(request, tiny_model, tmp_path_factory):
    """One with each kind of cache."""
    if request.param == "llama":
        return tiny_model
    return save_tiny_model(tmp_path_factory.mktemp("model"), **SHAPES[request.param])


@pytest.fixture(scope="module")
def alone(model):
    trace = Trace(make_engine(model))
    for sequence in map(make_request, range(60)):
        sequence.speculative = False
        trace.engine.add(sequence)
        trace.finish()
    return trace


@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_gives_each_request_what_it_gets_alone(model, tiny_model, alone, seed):
    rng = random.Random(seed)
    choices = {"kv_cache_tokens": [128, 256, 4096], "max_num_seqs": [2, 5, 64], "threads": [1, 2]}
    choices |= {"max_num_batched_tokens": [9, 24, 512], "draft_model": [None, str(tiny_model)]}
    engine = make_engine(model, **{name: rng.choice(values) for name, values in choices.items()})
    engine.speculator._draft_share = 0.05
    trace, numbers, aborted = Trace(engine), rng.sample(range(60), 30), set()
    for number in numbers:
        engine.add(make_request(number))
        for _ in range(rng.choice([0, 1, 3, 25])):
            if engine.has_work:
                trace.step()
        if engine.sequences and rng.random() < 0.2:
            aborted.add(victim := rng.choice(list(engine.sequences)))
            engine.abort(victim)
    trace.finish()
    for id in map(str, numbers):
        if id in aborted:
            assert (
                trace.outputs[id] == alone.outputs[id][: len(trace.outputs[id])] and id not in trace.finished
            )
        else:
            assert (trace.outputs[id], trace.scores.get(id)) == (alone.outputs[id], alone.scores.get(id))
            assert (
                np.array_equal(trace.embeddings.get(id), alone.embeddings.get(id)) and not trace.finished[id]
            )


def test_every_kind_of_step_is_launched_before_the_last_is_read_back_once(tiny_model):
    engine, calls = make_engine(tiny_model, max_num_batched_tokens=16, draft_model=str(tiny_model)), []
    engine.speculator._draft_share, launch, sample = 0.05, engine.runner.launch, engine.runner.sample

    def sampling(*arguments):
        wait = sample(*arguments)
        return lambda: calls.append("read") or wait()

    engine.runner.launch, engine.runner.sample = lambda step: calls.append("launch") or launch(step), sampling
    plain, grammar, scored, drafted = (make_sequence(str(i), random_ids(20, i), 30) for i in range(4))
    grammar.constraint, scored.readout, drafted.speculative = Alternating(), PromptScores(20, 1), True
    trace = run(engine, plain, grammar, scored, drafted)
    assert calls == ["launch", *["launch", "read"] * trace.num_steps] and engine.speculator.num_accepted > 10


def test_a_decode_step_sends_only_the_blocks_that_are_new(tiny_model):
    engine, steps = make_engine(tiny_model), []
    launch = engine.runner.launch
    engine.runner.launch = lambda step: steps.append(step) or launch(step)
    run(engine, make_sequence("a", random_ids(300), 40, repetition_penalty=1.2))
    assert list(steps[0].admitted) == [0] and not any(step.admitted for step in steps[1:])
    assert [len(step.new_blocks[0]) for step in steps if step.new_blocks[0]] == [19, 1, 1, 1]


def test_a_device_without_a_queue_hands_over_each_step_before_the_next_begins(tiny_model):
    engine, calls = make_engine(tiny_model, **REFERENCE), []
    launch = engine.runner.launch
    engine.runner.launch = lambda step: calls.append("launch") or launch(step)
    engine.add(make_sequence("a", random_ids(20), 3))
    while engine.has_work:
        calls += engine.step().sequence_ids
    assert calls == ["launch", "a"] * 3
