import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from benchmarks.toy_model import save_byte_tokenizer
from tests.adapters import logprobs_of
from tests.serving import eventually
from tests.tiny_models import save_tiny_model

API_KEY, ADMIN_KEY = "s3cret", "s3cret-admin"
PROMPT = list(range(40, 90))
SAMPLED = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": 0}
PACED = SAMPLED | {"max_tokens": 40, "min_token_interval_ms": 100}
ENDLESS = {"max_tokens": 400, "ignore_eos": True, "min_token_interval_ms": 500, "stream_partial_tokens": True}


def save_model(folder, **config):
    save_byte_tokenizer(save_tiny_model(folder, vocab_size=257, eos_token_id=256, **config))
    return folder


def check(result, model, prompt=PROMPT):
    """Its logprobs are those of transformers' or PEFT's model, within the kernels' rounding."""
    assert result.finish_reason == "length", result
    own = [token["logprob"] for token in result.tokens]
    expected = logprobs_of(model, prompt, result.token_ids)
    assert own == pytest.approx(expected, abs=0.15), (own, expected)


def replicas_of(client, model="main"):
    return [each for each in client.cluster()["replicas"] if each["model"] == model]


def await_replicas(client, count, model="main"):
    def are_serving():
        return [each["state"] for each in replicas_of(client, model)] == ["serving"] * count

    eventually(are_serving, 120)


def kill_replica_of(client, stream):
    """Returns its id."""
    placed = next(event for event in client.attach(stream.id).events() if event["type"] == "placed")
    next(stream)
    (replica,) = (each for each in replicas_of(client) if each["id"] == placed["replica"])
    psutil.Process(replica["pid"]).kill()
    return replica["id"]


def process_of(cluster, part):
    children = psutil.Process(cluster.driver.pid).children(recursive=True)
    return next(each for each in children if "".join(each.cmdline()[:1]).endswith(f":{part}"))


@contextmanager
def traffic(client, **fields):
    """Gives the results of requests that follow each other until the block ends. A failed one raises."""
    results, ends = [], threading.Event()

    def send():
        while not ends.wait(0.02):
            results.append(client.generate(PROMPT, **SAMPLED | fields))

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        try:
            eventually(lambda: results or sending.done())
            yield results
        finally:
            ends.set()
        sending.result()
