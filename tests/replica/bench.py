import asyncio

from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.output import StepOutput
from headrace.protocol.cluster import LOCAL
from headrace.protocol.spec import SamplingParams, StreamOptions
from headrace.replica.preparation import Preparation
from headrace.replica.worker import Worker
from headrace.streams.store import Store
from tests.serving import make_spec


class Bench:
    """Workers on a tiny model and one Redis. An engine gives only its `allowance` of tokens."""

    def __init__(self, folder, tokenizer, keyspace):
        self.folder, self.tokenizer, self.store, self.workers = folder, tokenizer, Store(keyspace), []

    def worker(self, allowance=10**9, **settings):
        engine = Engine(self.folder, EngineConfig(threads=1, kv_cache_tokens=1024, **settings))
        engine.allowance, step = allowance, engine.step

        def rationed():
            if engine.allowance <= 0 and engine.has_work:
                worker._commands.put(worker._commands.get())  # sleeps until the next command
                return StepOutput()
            output = step()
            engine.allowance -= len(output.sequence_ids)
            return output

        engine.step = rationed
        preparation = Preparation(engine, self.tokenizer, [2])
        worker = Worker(
            engine, self.tokenizer, preparation, self.store, "cluster", f"replica{len(self.workers)}", "node"
        )
        self.workers.append(worker)
        self.fingerprint = engine.runner.info.fingerprint
        return worker, engine

    async def submit(self, **fields):
        defaults = {"sampling": SamplingParams(seed=5), "options": StreamOptions(batch_size=1)}
        spec = make_spec(**{"fingerprint": self.fingerprint} | defaults | fields)
        await self.store.create([spec])
        return spec.id

    async def has_tokens(self, stream_id, count):
        while len((await self.store.result(stream_id)).tokens) < count:
            await asyncio.sleep(0.01)


async def run(worker, stream_id, turn=0, route=LOCAL):
    """Whether this worker wrote the stream's end."""
    if over := await worker.take(stream_id, turn, route):
        await asyncio.wait([over, worker.crashed], return_when=asyncio.FIRST_COMPLETED)
        worker.check_health()
    return bool(over and over.result())


def resume(worker, engine):
    engine.allowance = 10**9
    worker._commands.put(lambda: None)
