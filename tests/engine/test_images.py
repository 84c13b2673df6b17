"""From a chat with images to its tokens, through the gateway's prompts and the replica's preparation."""

import asyncio
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.ops.cpu import native
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.spec import SamplingParams
from headrace.protocol.tally import Tally
from headrace.replica.generation import Generation
from headrace.replica.preparation import Preparation, load_image_encoder, make_sequence
from headrace.streams.scripts import Claim
from headrace.text.loading import load_text
from tests.engine import driving
from tests.engine.driving import (
    REFERENCE,
    assert_same,
    engine_config,
    make_engine,
    random_ids,
    run,
    was_preempted,
    with_planted_drafts,
)
from tests.image_models import (
    IMAGE,
    SHAPES,
    UNUSED,
    headrace_prompt,
    noise,
    transformers_inputs,
)
from tests.models.parity import TOLERANCE
from tests.models.prediction_heads import QWEN_NAMES
from tests.serving import make_spec
from tests.tiny_models import load_with_transformers

needs_kernels = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")

WIDE, TALL, SMALL = noise(130, 70), noise(24, 56, seed=1), noise(16, 16, seed=2)
CHAT = ["Compare ", WIDE, " with these two, which differ: ", TALL, SMALL, " Which is red?"]
# transformers takes a generated image token for one more image.
SAMPLING = SamplingParams(seed=7, logprobs=3, logit_bias={IMAGE: -100, UNUSED: -100})


@cache
def text_and_encoder(folder):
    text = load_text(folder)
    return text, load_image_encoder(folder, text, engine_config())


def prepared(engine, folder, parts=CHAT, id="request", max_tokens=24, resumed=()):
    (text, encoder), prompt = text_and_encoder(folder), headrace_prompt(folder, *parts)
    spec = make_spec(prompt_ids=prompt.ids, images=prompt.images, max_tokens=max_tokens, sampling=SAMPLING)
    generation = Generation(Claim(spec, id, 0, list(resumed)), text.tokenizer, 0, Tally())
    sequence = make_sequence(generation)
    asyncio.run(Preparation(engine, text.tokenizer, [], encoder).prepare(generation, sequence))
    return sequence


@pytest.mark.parametrize("kind", SHAPES)
@torch.no_grad()
def test_logprobs_are_those_of_transformers(image_model, kind):
    folder = image_model(kind)
    engine, inputs = (
        make_engine(folder, **REFERENCE, max_num_batched_tokens=50),
        transformers_inputs(folder, *CHAT),
    )
    trace = run(engine, prepared(engine, folder, max_tokens=6))
    tokens = torch.tensor([trace.tokens("request")[:-1]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tokens], dim=1)
    inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * tokens], dim=1)
    del inputs["attention_mask"]
    expected = load_with_transformers(folder)(**inputs, use_cache=False).logits[0, -6:].log_softmax(1)
    torch.testing.assert_close(
        torch.stack(trace.logits["request"]).log_softmax(1), expected, atol=1e-3, rtol=0
    )


_QUICK = ("qwen3_vl", "qwen3_5", "gemma4")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=[needs_kernels] + [pytest.mark.slow] * (kind not in _QUICK))
        for kind in SHAPES
    ],
)
def folder(image_model, request):
    return image_model(request.param)


@pytest.fixture(scope="module")
def alone(folder):
    engine = make_engine(folder, backend="cpu")
    trace = run(engine, prepared(engine, folder))
    assert len(set(trace.tokens("request"))) > 10
    return trace


def test_the_kernels_agree_with_the_reference(folder, alone):
    engine = make_engine(folder, **REFERENCE)
    trace = run(engine, prepared(engine, folder, resumed=alone.tokens("request")[:-1]))
    (expected,), actual = trace.logits["request"], alone.logits["request"][-1]
    assert (actual - expected).norm() < TOLERANCE["int16"] * expected.norm()


@pytest.mark.parametrize("chunk_size", [7, 512])
def test_among_streams_with_other_images_and_with_none(folder, alone, chunk_size):
    engine = make_engine(folder, backend="cpu", max_num_batched_tokens=chunk_size)
    trace = run(
        engine,
        driving.make_sequence("text", random_ids(21), 200),
        prepared(engine, folder, [TALL, "?"], "before"),
        prepared(engine, folder),
        prepared(engine, folder, [*CHAT[:3], WIDE], "after"),
    )
    assert trace.widest_step >= 3
    assert_same(trace, alone)


def test_from_the_cache_of_a_prompt_that_goes_on_with_another_image(folder, alone):
    """The two have different rotary shifts. A prompt whose first image differs has the same tokens."""
    engine = make_engine(folder, backend="cpu")
    run(engine, prepared(engine, folder, [CHAT[0], noise(130, 70, seed=9), *CHAT[2:]], max_tokens=1))
    for id in ("earlier", "again"):  # a recurrent state is kept where two prompts are seen to part
        run(engine, earlier := prepared(engine, folder, [*CHAT[:3], noise(40, 9, seed=len(id))], id, 1))
        assert id == "again" or earlier.num_cached_tokens <= earlier.images[0].start
    trace = run(engine, sequence := prepared(engine, folder))
    assert sequence.images[0].end < sequence.num_cached_tokens <= sequence.images[1].start
    assert_same(trace, alone)


def test_after_preemption(folder, alone):
    length = len(headrace_prompt(folder, *CHAT).ids)
    engine = make_engine(folder, backend="cpu", kv_cache_tokens=length + 4 * BLOCK_SIZE)
    older = driving.make_sequence("older", random_ids(30, seed=1), max_tokens=120)
    trace = run(engine, older, prepared(engine, folder))
    assert engine.scheduler.num_preemptions > 0 and was_preempted(trace)
    assert_same(trace, alone)


def test_resumed_on_another_engine(folder, alone):
    engine = make_engine(folder, backend="cpu")
    assert_same(run(engine, prepared(engine, folder, resumed=alone.tokens("request")[:9])), alone, skip=9)


def test_with_drafts(folder, alone):
    engine = make_engine(folder, backend="cpu")
    sequence = prepared(engine, folder)
    with_planted_drafts(engine, sequence.token_ids[:], alone.tokens("request"))
    assert_same(run(engine, sequence), alone)
    assert engine.speculator.num_accepted > 3


@needs_kernels
def test_with_a_prediction_head(image_model, tmp_path):
    folder = shutil.copytree(image_model("qwen3_5"), tmp_path / "model")
    tensors, layer = load_file(folder / "model.safetensors"), "model.language_model.layers.1."
    head = {name.replace(layer, "mtp.layers.0."): each.clone() for name, each in tensors.items()}
    for name in QWEN_NAMES:
        head[f"mtp.{name}.weight"] = torch.eye(64, 128) if name == "fc" else torch.zeros(64)
    save_file(head | tensors, folder / "model.safetensors")
    plain, drafting = (make_engine(folder, backend="cpu", mtp=mtp) for mtp in (False, True))
    sequence = prepared(drafting, folder)
    sequence.speculative, drafting.speculator._draft_share = True, 0  # beside two layers a head never pays
    assert_same(run(drafting, sequence), run(plain, prepared(plain, folder)))
    assert drafting.speculator.num_drafted
