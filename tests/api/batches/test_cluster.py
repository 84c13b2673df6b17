"""Batches on a model."""

import os
import signal

import openai
import pytest
from openai.types import Batch

from benchmarks.toy_model import save_byte_model
from headrace import Client
from tests.api.batches.sdk import responses, submit
from tests.cli.running import serving, url_in
from tests.serving import MODEL, eventually, user


def test_each_endpoint_answers_a_line_as_it_does_a_caller(client, http):
    greedy = {"model": MODEL, "temperature": 0}
    cases = {
        "/v1/chat/completions": (greedy | {"messages": user("Hi"), "max_tokens": 3}, "choices"),
        "/v1/completions": (
            greedy | {"prompt": "The sea", "max_tokens": 3, "n": 2, "logprobs": 1},
            "choices",
        ),
        "/v1/responses": (greedy | {"input": "Hi", "max_output_tokens": 3}, "output"),
        "/v1/embeddings": ({"model": MODEL, "input": ["Hi", "Ho"], "dimensions": 4}, "data"),
    }
    ids = {
        url: submit(client, url, {"good": body | {"stream": True}, "other": body | {"model": "owl"}}).id
        for url, (body, _) in cases.items()
    }
    for url, (body, field) in cases.items():
        eventually(lambda url=url: client.batches.retrieve(ids[url]).completed_at)
        batch = Batch.model_validate(http.get(f"/v1/batches/{ids[url]}").json())
        reply, expected = (
            responses(client, batch.output_file_id)["good"]["body"],
            http.post(url, json=body).json(),
        )
        for each in (*reply[field], *expected[field]):
            each.pop("id", None)
        assert reply[field] == expected[field]
        assert (batch.model, batch.usage.total_tokens) == (MODEL, expected["usage"]["total_tokens"])
        assert responses(client, batch.error_file_id)["other"]["status_code"] == 404


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_batch_outlives_its_gateway_and_then_its_cluster(redis_url, tmp_path):
    flags = ["--model", save_byte_model(tmp_path / "model"), "--redis-url", redis_url, "--max-num-seqs", 4]
    short = {"max_tokens": 4, "ignore_eos": True}
    # Many times what is answered before each of the two ends.
    bodies = {f"row {i}": short | {"prompt": f"Row {i}", "seed": i} for i in range(4000)}

    def connect(output):
        return openai.OpenAI(base_url=f"{url_in(output)}/v1", api_key="none", max_retries=30)

    def num_answered():
        return client.batches.retrieve(batch.id).request_counts.completed

    with serving(*flags) as (server, output), connect(output) as client, Client(url_in(output)) as native:
        batch = submit(client, "/v1/completions", bodies)
        before = eventually(num_answered)
        os.kill(native.cluster()["gateway"]["pid"], signal.SIGKILL)
        eventually(lambda: num_answered() > before + 20, timeout=240)
        assert num_answered() < 3000
        server.terminate()
        assert server.wait(120) == 0

    with serving(*flags) as (_, output), connect(output) as client:
        eventually(lambda: client.batches.retrieve(batch.id).completed_at, timeout=240)
        batch = client.batches.retrieve(batch.id)
        answers = responses(client, batch.output_file_id)
        assert (answers.keys(), batch.error_file_id) == (bodies.keys(), None)
        assert batch.usage.output_tokens == 4 * len(bodies)
        for id in list(bodies)[::800]:
            expected = client.post("/completions", body=bodies[id], cast_to=object)
            assert answers[id]["body"]["choices"] == expected["choices"]
