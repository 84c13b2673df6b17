"""Tiny random vision-language models behind the gateway."""

import base64
import json
import shutil

import openai
import pytest
import torch

import headrace
from headrace.api.admission import Admission
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import InvalidRequestError
from headrace.protocol.requests import StreamRequest
from headrace.settings import Settings
from tests.image_models import IMAGE, UNUSED, noise, png, transformers_inputs
from tests.serving import user
from tests.tiny_models import load_with_transformers

MODEL = ModelInfo("f", vocab_size=300, max_model_len=512, short_context=48)


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def attend_both_ways(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["use_bidirectional_attention"] = "vision"
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("edit", "backend", "reason"),
    [
        (attend_both_ways, "auto", "image tokens attend both ways"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "auto", "preprocessor_config.json"),
        (lambda folder: None, "transformers", "--backend transformers"),
    ],
)
async def test_text_is_served_and_an_image_is_refused_with_the_reason(
    image_model, tmp_path, edit, backend, reason
):
    edit(folder := shutil.copytree(image_model("gemma4"), tmp_path / "model"))
    admission = Admission(Settings(model=str(folder), backend=backend), folder)
    (spec,) = await admission.admit(StreamRequest(messages=user("Hi")), 0, MODEL)
    assert admission.text.tokenizer.decode(spec.prompt_ids) == "user: Hiassistant: "
    assert spec.short_context == MODEL.short_context
    with pytest.raises(InvalidRequestError, match=reason):
        await admission.admit(StreamRequest(messages=user("Hi"), images=[data_url(noise(9, 9))]), 0, MODEL)


@pytest.mark.slow
def test_a_chat_with_images_gets_the_reply_of_transformers(image_model):
    folder, parts = image_model("qwen3_vl"), [noise(130, 70), "Is this ", noise(24, 56, seed=1), "?"]
    inputs = transformers_inputs(folder, *parts)
    expected = load_with_transformers(folder).generate(
        **inputs,
        do_sample=False,
        max_new_tokens=8,
        suppress_tokens=[IMAGE, UNUSED],
        output_logits=True,
        return_dict_in_generate=True,
    )
    num_prompt_tokens = inputs["input_ids"].shape[1]
    logprobs = (
        torch.cat(expected.logits).log_softmax(1).gather(1, expected.sequences[0, num_prompt_tokens:, None])
    )

    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each)}}
        for each in parts
    ]
    fields = {
        "model": "tiny",
        "messages": [{"role": "system", "content": "Look."}, *user(content)],
        "temperature": 0,
        "max_tokens": 8,
        "logprobs": True,
        "logit_bias": {IMAGE: -100, UNUSED: -100},
    }
    with (
        headrace.local(str(folder), served_model_name="tiny") as client,
        openai.OpenAI(base_url=f"{client.address}/v1", api_key="none", max_retries=0) as sdk,
    ):
        first, again = (sdk.chat.completions.create(**fields) for _ in range(2))
    assert first.usage.prompt_tokens == num_prompt_tokens
    actual = [each.logprob for each in first.choices[0].logprobs.content]
    assert actual == pytest.approx(logprobs[:, 0].tolist(), abs=0.02)
    assert again.choices == first.choices and again.usage.prompt_tokens_details.cached_tokens > 64
