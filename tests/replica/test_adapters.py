"""Which adapters a replica keeps on its device."""

import asyncio

import pytest

from headrace.manager.sources import adapter_files
from headrace.protocol.errors import StartupError
from headrace.replica.adapters import ResidentAdapters
from tests.adapters import save_adapter
from tests.engine.driving import make_engine
from tests.serving import until

pytestmark = pytest.mark.anyio


class InlineWorker:
    """Runs the engine's calls in the test's own thread."""

    async def call(self, method, *arguments):
        return method(*arguments)

    async def read(self, reader, key, folder):
        reader.start_reading(key, folder)
        assert reader.finish_reading(key) is None

    def describe(self, adapters):
        self.resident = adapters


async def test_an_adapter_in_use_makes_room_only_for_a_stream_that_still_waits(tiny_model, tmp_path):
    def hold(files):
        return asyncio.create_task(residents.hold(files, over := asyncio.Future())), over

    for seed in range(2):
        save_adapter(tiny_model, tmp_path / str(seed), seed)
    red, blue = (adapter_files(str(tmp_path / str(seed))) for seed in range(2))
    engine, worker = make_engine(tiny_model, enable_lora=True, max_loras=1), InlineWorker()
    residents = ResidentAdapters(worker, engine.runner.adapters, None)
    running, running_over = hold(red)
    assert await running == 1

    cancelled, cancelled_over = hold(blue)
    await until(lambda: residents._residents[red.key].is_leaving)
    second, second_over = hold(red)
    assert not (await asyncio.wait([second], timeout=0.02))[0]
    cancelled_over.set_result(True)
    assert await asyncio.wait_for(second, 30) == 1
    with pytest.raises(StartupError):
        await cancelled

    waiting, _ = hold(blue)
    for over in (running_over, second_over):
        over.set_result(True)
    assert await waiting == 1 and worker.resident == [blue.key]
