"""The reference back end against transformers, and the cpu back end against both."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.engine.runner import Runner
from headrace.models.files import fetch_model
from headrace.ops import probe
from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.driving import (
    CPU_KERNELS,
    REFERENCE,
    engine_config,
    generated,
    make_engine,
    make_sequence,
    random_ids,
    run,
)
from tests.models.near_ties import mixture_results
from tests.models.parity import (
    TOLERANCE,
    assert_close,
    forward_in_pieces,
    reference_results,
    runner_results,
    transformers_results,
)
from tests.models.shapes import ON_THE_FALLBACK, SHAPES
from tests.tiny_models import save_tiny_model

CHAT = [
    {"role": "user", "content": "What is a headrace?"},
    {"role": "assistant", "content": "It is the channel that carries water from a river to a mill wheel."},
]


@pytest.fixture(scope="module", params=SHAPES)
def shaped_model(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("shaped"), **SHAPES[request.param])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == request.param.startswith("sharded")
    return folder


def test_reference_matches_transformers(shaped_model):
    assert_close(reference_results(shaped_model), transformers_results(shaped_model), TOLERANCE["float32"])


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_cpu_matches_reference(shaped_model, kernels):
    if re.search(r'_experts": [1-9]', (shaped_model / "config.json").read_text()):
        actual, expected = mixture_results(shaped_model, **kernels, threads=2)
    else:
        actual, expected = runner_results(shaped_model, **kernels, threads=2), reference_results(shaped_model)
    assert_close(actual, expected, TOLERANCE[kernels.get("dtype", "int8")])


@pytest.mark.parametrize("name", ON_THE_FALLBACK)
def test_the_fallback_matches_transformers(tmp_path, name):
    runner = Runner(save_tiny_model(tmp_path, **ON_THE_FALLBACK[name]), engine_config())
    actual = {
        "logits": forward_in_pieces(runner),
        "hidden states": forward_in_pieces(runner, "hidden_states"),
    }
    expected = transformers_results(tmp_path)
    assert runner.backend.name == "transformers"
    assert_close(actual, {name: expected[name] for name in actual}, TOLERANCE["float32"])


def test_the_fallback_batches_and_uses_the_prefix_cache(tmp_path):
    engine = make_engine(save_tiny_model(tmp_path, **ON_THE_FALLBACK["phimoe"]), max_num_batched_tokens=50)
    sequences = [make_sequence(str(i), random_ids(70) + random_ids(5, i), 6, temperature=0) for i in range(3)]
    assert run(engine, *sequences).widest_step == 3
    assert [each.num_cached_tokens for each in sequences] == [0, 64, 64]
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in sequences:
        assert generated(each) == model(torch.tensor([each.token_ids[:-1]])).logits[0, 74:].argmax(1).tolist()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_reference_runs_in_half_precision(tiny_model, dtype, tolerance):
    assert_close(
        runner_results(tiny_model, **REFERENCE, dtype=dtype), reference_results(tiny_model), tolerance
    )


@pytest.mark.parametrize("kernels", [pytest.param(REFERENCE, id="reference"), *CPU_KERNELS])
def test_only_the_wanted_rows_come_back(tiny_model, kernels):
    runner = Runner(tiny_model, engine_config(**kernels))

    def logits(*wanted):
        chunks = [
            probe.Chunk(random_ids(BLOCK_SIZE, seed=i), 0, [i], count) for i, count in enumerate(wanted)
        ]
        return probe.run(runner.logits, runner.table, chunks)

    every_row = logits(BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)
    torch.testing.assert_close(logits(3, 0, 1), every_row[[13, 14, 15, 47]], atol=1e-4, rtol=0)
    assert logits(0, 0, 0).shape == (0, runner.info.vocab_size)


def test_greedy_output_is_that_of_transformers(tiny_model):
    sequence = make_sequence("a", random_ids(120), max_tokens=40, temperature=0)
    run(make_engine(tiny_model, **REFERENCE, max_num_batched_tokens=50), sequence)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = model(torch.tensor([sequence.token_ids[:-1]])).logits[0, 119:].argmax(1).tolist()
    assert generated(sequence) == expected
    assert len(set(expected)) > 15, "the tiny model's output should be varied"


@pytest.fixture(scope="module")
def smollm_logprobs(smollm):
    """A chat, and transformers' float32 logprobs at each of its positions."""
    ids = AutoTokenizer.from_pretrained(smollm).apply_chat_template(CHAT, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    with torch.no_grad():
        return ids, model(torch.tensor([ids])).logits[0].log_softmax(1)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_cpu_agrees_with_transformers_on_smollm(smollm, smollm_logprobs, kernels):
    ids, expected = smollm_logprobs
    runner = Runner(smollm, engine_config(**kernels, threads=2, max_model_len=128, kv_cache_tokens=128))
    rows, num_prefilled = [], len(ids) - 3
    for start, end in [(0, num_prefilled), *((i, i + 1) for i in range(num_prefilled, len(ids)))]:
        chunk = probe.Chunk(ids[start:end], start, range(8), num_outputs=end - start)
        rows.append(probe.run(runner.logits, runner.table, [chunk]).log_softmax(1))
    actual = torch.cat(rows)

    ours, theirs = actual.topk(5).indices, expected.topk(5).indices
    assert (ours[:, :1] == theirs).any(1).all() and (theirs[:, :1] == ours).any(1).all()
    errors = (actual - expected).gather(1, torch.cat([ours, theirs], dim=1)).abs()
    largest, mean = {"bfloat16": (0.4, 0.04), "int16": (0.05, 0.008), "int8": (1.5, 0.2)}[
        kernels.get("dtype", "int8")
    ]
    assert errors.max() < largest and errors.mean() < mean


@pytest.mark.slow
@torch.no_grad()
def test_a_published_mixture_of_experts_agrees_with_transformers():
    """Rounding changes this model's choice of experts often, so transformers' own bfloat16 sets the bound."""
    folder = fetch_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(1)

    def errors(logits):
        return (logits.float().log_softmax(1) - expected).gather(1, expected.topk(5).indices).abs()

    def logits(backend):
        runner = Runner(folder, engine_config(backend=backend, max_model_len=128, kv_cache_tokens=128))
        return probe.run(runner.logits, runner.table, [probe.Chunk(ids, 0, range(8), len(ids))])

    bound = errors(model.bfloat16()(torch.tensor([ids])).logits[0]).mean()
    assert errors(logits("reference")).max() < 1e-3
    assert errors(logits("cpu")).mean() < bound
