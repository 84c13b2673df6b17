"""distilgpt2, which has no chat template and runs on the fallback, beside an embedder and a reranker."""

import math

import httpx
import openai
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import headrace
from headrace.models.files import fetch_model
from tests.api.batches.sdk import responses, submit
from tests.manual import examples
from tests.serving import GPT2, MARCO, MINILM, SMOLVLM, eventually

QUERY = "What feeds a water wheel?"
TEXTS = ["A headrace feeds a water wheel.", "Café!", "word " * 200]


@pytest.fixture
def client(served):
    return served.client


def test_distilgpt2_writes_what_transformers_does(client):
    prompt = client.tokenize(
        "The mill stood by the river, and every morning the miller went down to the water to", model=GPT2
    )
    model = AutoModelForCausalLM.from_pretrained(fetch_model(GPT2))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    cold, warm = (client.generate(prompt, model=GPT2, temperature=0, max_tokens=12) for _ in range(2))
    assert cold.token_ids == warm.token_ids == expected and warm.usage.cached_tokens == 16
    assert [each["backend"] for each in client.cluster()["replicas"] if each["model"] == GPT2] == [
        "transformers"
    ]


def test_chat_falls_back_on_chatml(client):
    assert (
        client.apply_template("Hi", model=GPT2) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert client.chat("Hi", model=GPT2, regex="yes|no").text in ("yes", "no")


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
        assert [model.id for model in other.models.list()] == [SMOLVLM, GPT2, MINILM, MARCO]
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
        (["a", "word " * 300], {}, r"`input\[1\]`: This model's maximum context length is 256 .* 302 tokens"),
        ("a", {"truncate_prompt_tokens": 257}, "at most 256"),
        ("a", {"truncate_prompt_tokens": 2}, "no room"),
        (["a"] * 2049, {}, "2048"),
    ],
)
def test_bad_inputs(client, input, fields, cause):
    with pytest.raises(headrace.InvalidRequestError, match=cause):
        client.embed(input, **fields)


def test_a_long_input_is_cut_on_request(client):
    for most, words in ((-1, 254), (10, 8)):
        cut = client.embed("word " * 300, truncate_prompt_tokens=most)
        assert cut == pytest.approx(client.embed("word " * words), abs=1e-6)


@pytest.fixture
def post(client):
    with httpx.Client(base_url=client.address, timeout=60, trust_env=False) as http:
        yield lambda path, **body: http.post(path, json=body)


@torch.no_grad()
def test_every_route_gives_the_cross_encoders_scores(post):
    folder = fetch_model(MARCO)
    pairs = AutoTokenizer.from_pretrained(folder)([QUERY] * 3, TEXTS, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0]
    for path in ("/v1/score", "/score"):
        reply = post(path, model=MARCO, text_1=QUERY, text_2=TEXTS).json()
        assert [each["score"] for each in reply["data"]] == pytest.approx(logits.tolist(), abs=1e-4)
        assert reply["usage"]["total_tokens"] == pairs["attention_mask"].sum()
    best = {
        "index": 1,
        "relevance_score": pytest.approx(float(logits[0]), abs=1e-4),
        "document": {"text": TEXTS[0]},
    }
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        assert post(path, query=QUERY, documents=[TEXTS[1], {"text": TEXTS[0]}], top_n=1).json()[
            "results"
        ] == [best]
    refusal = post("/v1/rerank", model=GPT2, query=QUERY, documents=TEXTS)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (404, "model")


@pytest.mark.slow
def test_coheres_clients(client):
    cohere = pytest.importorskip("cohere")
    first = cohere.Client("none", base_url=client.address).rerank(
        query=QUERY, documents=[{"text": text, "id": "7"} for text in TEXTS], return_documents=True
    )
    second = cohere.ClientV2("none", base_url=client.address).rerank(
        model=MARCO, query=QUERY, documents=[*TEXTS, "word " * 900], top_n=2, max_tokens_per_doc=4096
    )
    assert first.results[0].document.text == TEXTS[0] and first.meta.tokens.input_tokens > 200
    assert (len(second.results), second.results[0].index) == (2, 0)


def test_the_manuals_reranking(client, capsys):
    exec(examples("docs/images-and-embeddings.md", "python")[-1], {"client": client})
    assert "wheel" in capsys.readouterr().out


def test_a_batch_reaches_the_embedder_and_the_reranker(client):
    bodies = {
        "/v1/embeddings": ({"input": TEXTS[0]}, "data"),
        "/v1/rerank": ({"query": QUERY, "documents": TEXTS[:1]}, "results"),
        "/v1/score": ({"text_1": QUERY, "text_2": TEXTS[0]}, "data"),
    }
    with openai.OpenAI(base_url=f"{client.address}/v1", api_key="none") as api:
        for url, (body, field) in bodies.items():
            id = submit(api, url, {"a": body}).id
            eventually(lambda id=id: api.batches.retrieve(id).completed_at)
            batch, expected = api.batches.retrieve(id), api.post(url[3:], body=body, cast_to=object)
            assert responses(api, batch.output_file_id)["a"]["body"][field] == expected[field]
            assert batch.usage.input_tokens == expected["usage"]["prompt_tokens"]
