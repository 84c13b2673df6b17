import pytest

from headrace.text.tokenizer import Tokenizer
from tests.replica.bench import Bench


@pytest.fixture
async def bench(tiny_model, smollm, keyspace):
    bench = Bench(tiny_model, Tokenizer(smollm), keyspace)
    yield bench
    for worker in bench.workers:
        worker.stop()
