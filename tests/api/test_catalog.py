"""The routes that take any of the cluster's models by name. The router is a stand-in; the models are not."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from transformers import AutoModel, AutoModelForSequenceClassification

from headrace.api.app import create_app
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.reranking import Reranking
from headrace.protocol.cluster import ClusterState, ModelInfo, ModelLoad
from headrace.settings import Settings
from tests.encoders import save, word_pieces
from tests.serving import user

pytestmark = pytest.mark.anyio
TOKENIZERS = {
    "embedder": word_pieces(model_max_length=64),
    "reranker": word_pieces(model_max_length=96, do_lower_case=False),
}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def served(anyio_backend, smollm, redis_url, tmp_path_factory):
    embedder, reranker = (tmp_path_factory.mktemp(name) for name in TOKENIZERS)
    save(embedder, AutoModel, "bert", TOKENIZERS["embedder"])
    save(reranker, AutoModelForSequenceClassification, "bert", TOKENIZERS["reranker"], num_labels=1)
    settings = Settings(
        model=str(smollm),
        served_model_name="chat",
        embedding_model=str(embedder),
        served_embedding_model_name="embedder",
        rerank_model=str(reranker),
        served_rerank_model_name="reranker",
        redis_url=redis_url,
    )
    router = SimpleNamespace(model=None, delay=0)

    async def call_router(method):
        return await asyncio.sleep(router.delay, ClusterState({}, [], {"": ModelLoad(router.model)}))

    gateway = Gateway(settings, call_router)
    app = create_app(gateway, Embeddings(gateway, call_router), Reranking(settings, call_router))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway") as http:
        yield SimpleNamespace(http=http, router=router, gateway=gateway)


@pytest.fixture
def loaded(served):
    served.router.model, served.router.delay = ModelInfo("f", 49152, 1024), 0
    return served.http


async def contexts(http):
    return {card["id"]: card["max_model_len"] for card in (await http.get("/v1/models")).json()["data"]}


@pytest.mark.parametrize("delay", [0, 60], ids=["loading", "no router"])
async def test_the_models_are_listed_before_the_context_is_known(served, delay):
    served.gateway.models.main.info, served.router.model, served.router.delay = None, None, delay
    assert await contexts(served.http) == {"chat": None, "embedder": 64, "reranker": 96}


async def test_each_model_has_its_context(loaded):
    assert await contexts(loaded) == {"chat": 1024, "embedder": 64, "reranker": 96}
    assert (await loaded.get("/v1/models/reranker")).json()["max_model_len"] == 96


@pytest.mark.parametrize("model", TOKENIZERS)
async def test_an_encoder_has_its_own_tokenizer(loaded, model):
    expected = TOKENIZERS[model]
    ids = expected.encode("High tide")
    reply = await loaded.post("/tokenize", json={"model": model, "prompt": "High tide"})
    assert reply.json() == {"count": len(ids), "tokens": ids, "max_model_len": expected.model_max_length}
    reply = await loaded.post(
        "/detokenize", json={"model": model, "tokens": ids, "skip_special_tokens": True}
    )
    assert reply.json()["prompt"] == expected.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/tokenize", {"model": "other", "prompt": "a"}, 404),
        ("/tokenize", {"model": "other", "token_strs": ["a"]}, 404),
        ("/detokenize", {"model": "other", "tokens": [1]}, 404),
        ("/apply-template", {"model": "other", "messages": user("a")}, 404),
        ("/apply-template", {"model": "embedder", "messages": user("a")}, 400),
        ("/tokenize", {"model": "reranker", "messages": user("a")}, 400),
    ],
)
async def test_a_model_that_cannot_answer_is_named(loaded, route, body, status):
    reply = await loaded.post(route, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, "model")


async def test_a_final_message_is_continued(loaded):
    messages = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    body = {"model": "chat", "messages": messages, "continue_final_message": True}
    prompt = (await loaded.post("/apply-template", json=body)).json()["prompt"]
    ids = (await loaded.post("/tokenize", json=body)).json()["tokens"]
    assert prompt.endswith("assistant\nWell")
    assert (await loaded.post("/detokenize", json={"tokens": ids})).json()["prompt"] == prompt
