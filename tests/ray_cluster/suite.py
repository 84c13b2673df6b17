"""What a client can do, at any address. `test_ray_cluster.py` runs it in a process of its own for each."""

import asyncio
import json
import os
import pickle

import pytest

import headrace
from headrace import AsyncClient, Client, Job

OPTIONS = json.loads(os.environ["SUITE_CLIENT"])
GREEDY = {"temperature": 0, "max_tokens": 6}
ENDLESS = {"ignore_eos": True, "max_tokens": 500, "min_token_interval_ms": 200, "max_length": 40}


@pytest.fixture(scope="module")
def client():
    with Client(**OPTIONS) as client:
        yield client


def test_streamed_equals_final_and_can_be_read_again(client):
    whole, stream = client.generate("The river", **GREEDY), client.stream("The river", batch_size=1, **GREEDY)
    assert "".join(stream) == whole.text and stream.result().token_ids == whole.token_ids
    assert [event["seq"] for event in client.attach(stream.id, after=6).events()] == [7, 8]
    assert list(client.attach(stream.id, after=8).events()) == []


def test_submit_attach_and_cancel(client):
    first, second = client.submit("Hi", n=2, **ENDLESS)
    readers = [client.attach(first), client.attach(first)]
    next(readers[0])
    client.cancel(first)
    client.cancel(second)
    assert {each.result().finish_reason for each in (*readers, client.attach(second))} == {"cancelled"}


def test_the_other_routes(client):
    assert client.chat("Hi", context_key="a/..", **GREEDY).usage.prompt_tokens > 20
    client.release("a/..")
    assert client.detokenize(client.tokenize("밤 🦉")) == "밤 🦉"
    assert "Hi" in client.apply_template("Hi") and client.tokenizer_info()["eos_token"] == "<|im_end|>"
    assert len(client.embed("Hi", dimensions=8)) == 8 and len(client.cluster()["replicas"]) == 1


def test_errors_are_typed(client):
    with pytest.raises(headrace.InvalidRequestError, match="temperature"):
        client.generate("Hi", temperature=-1)
    with pytest.raises(headrace.NotFoundError):
        client.attach("0" * 32).result()
    with pytest.raises(headrace.AuthenticationError), Client(**OPTIONS | {"api_key": "wrong"}) as other:
        other.generate("Hi")


def test_a_fan_out(client):
    texts = [""] * 4
    with client.fan_out(["The sea", "The sky"], n=2, seed=7, max_tokens=4) as streams:
        for index, piece in streams.merged():
            texts[index] += piece
    assert texts[3] == client.generate("The sky", seed=10, max_tokens=4).text


def test_a_job(client, tmp_path):
    (tmp_path / "in.txt").write_text("The sea\nThe sky\n")
    with Job(tmp_path / "in.txt", tmp_path / "out.jsonl") as job:
        assert job.run(client, GREEDY).completion_tokens == 12


def test_the_async_client():
    async def main():
        async with AsyncClient(**OPTIONS) as client:
            results = await asyncio.gather(*(client.generate("The river", **GREEDY) for _ in range(5)))
            async with client.fan_out("The river", n=2, **GREEDY) as streams:
                return {result.text for result in results + await streams.results()}

    assert len(asyncio.run(main())) == 1


def test_it_can_be_passed_into_tasks_and_actors(client):
    expected = client.generate("Hi", **GREEDY).text
    assert pickle.loads(pickle.dumps(client)).generate("Hi", **GREEDY).text == expected
    import ray

    if not ray.is_initialized():
        ray.init("auto")

    @ray.remote(num_cpus=0)
    class Holder:
        def __init__(self, client):
            self.client = client

        def ask(self, fields):
            return self.client.generate("Hi", **fields).text

    task = ray.remote(num_cpus=0)(lambda client, fields: client.generate("Hi", **fields).text)
    holder = Holder.remote(client)
    assert ray.get([task.remote(client, GREEDY), holder.ask.remote(GREEDY)]) == [expected] * 2
