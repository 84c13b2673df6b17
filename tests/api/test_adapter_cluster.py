"""distilgpt2, which has no chat template and runs on the adapter, beside an embedding model."""

import math

import openai
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import headrace
from headrace.models.files import fetch_model

GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A headrace feeds a water wheel.", "Café!", "word " * 200]


@pytest.fixture(scope="module")
def client():
    with headrace.local(GPT2, embedding_model=MINILM) as client:
        yield client


def test_distilgpt2_writes_what_transformers_does(client):
    prompt = client.tokenize(
        "The mill stood by the river, and every morning the miller went down to the water to"
    )
    model = AutoModelForCausalLM.from_pretrained(fetch_model(GPT2))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    cold, warm = (client.generate(prompt, temperature=0, max_tokens=12) for _ in range(2))
    assert cold.token_ids == warm.token_ids == expected and warm.usage.cached_tokens == 16
    assert client.cluster()["replicas"][0]["backend"] == "transformers"


def test_chat_falls_back_on_chatml(client):
    assert client.apply_template("Hi") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert client.chat("Hi", regex="yes|no").text in ("yes", "no")


@torch.no_grad()
def test_embeddings_are_the_models_mean(client):
    folder = fetch_model(MINILM)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text, vector in zip(TEXTS, client.embed(TEXTS, normalize=False), strict=True):
        expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert vector == pytest.approx(expected.tolist(), abs=1e-4)


def test_sizes_and_formats(client):
    with openai.OpenAI(base_url=f"{client.address}/v1", api_key="none") as other:
        packed, plain = (
            other.embeddings.create(model=MINILM, input=TEXTS[:2], dimensions=32, **form)
            for form in ({}, {"encoding_format": "float"})
        )
        assert [model.id for model in other.models.list()] == [GPT2, MINILM]
    assert packed.data == plain.data and packed.usage.prompt_tokens == 14
    assert len(plain.data[1].embedding) == 32 and math.hypot(*plain.data[1].embedding) == pytest.approx(1)


@pytest.mark.parametrize(
    ("input", "fields", "cause"),
    [
        ("a", {"dimensions": 0}, "dimensions"),
        ("a", {"dimensions": 385}, "has 384"),
        ([7, 99000], {}, "99000"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([[]], {}, "empty"),
        (["a", "word " * 300], {}, "302 tokens"),
        (["a"] * 2049, {}, "2048"),
    ],
)
def test_bad_inputs(client, input, fields, cause):
    with pytest.raises(headrace.InvalidRequestError, match=cause):
        client.embed(input, **fields)
