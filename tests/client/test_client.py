import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace import AsyncClient, Client

GREEDY = {"temperature": 0, "max_tokens": 12}


def test_streamed_equals_final(cluster):
    client = cluster.client
    whole = client.generate("The river", **GREEDY)
    stream = client.stream("The river", batch_size=1, **GREEDY)
    pieces = list(stream)
    assert len(pieces) > 3
    assert "".join(pieces) == stream.text == whole.text
    assert (stream.result().token_ids, whole.usage.completion_tokens) == (whole.token_ids, 12)
    assert [event["seq"] for event in client.attach(stream.id, after=12).events()] == [13, 14]


def test_threads_share_a_client(cluster):
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: cluster.client.chat("Name a river.", **GREEDY).text, range(4)))
    assert len(texts) == 1


def test_closing_cancels_only_a_stream_of_ones_own(cluster):
    client = cluster.client
    with client.stream("Hi", ignore_eos=True) as stream:
        with client.attach(stream.id) as watcher:
            next(watcher)
        for _ in range(5):
            next(stream)
    assert client.attach(stream.id).result().finish_reason == "cancelled"


def test_errors_are_typed(cluster):
    with pytest.raises(headrace.InvalidRequestError) as refusal:
        cluster.client.stream("Hi", temperature=-1)
    assert refusal.value.param == "temperature"
    with pytest.raises(headrace.InvalidRequestError, match="submit"):
        cluster.client.generate("Hi", n=2)
    with pytest.raises(headrace.NotFoundError):
        cluster.client.attach("0" * 32).result()
    with pytest.raises(headrace.InvalidRequestError, match="http://"):
        Client("localhost:8000")


@pytest.mark.anyio
async def test_the_async_client(cluster):
    async with AsyncClient(f"{cluster.url}/v1/") as client:
        whole, reply = await asyncio.gather(
            client.generate("The river", **GREEDY), client.chat("Hi", **GREEDY)
        )
        assert "".join([piece async for piece in client.stream("The river", **GREEDY)]) == whole.text
        assert reply.usage.prompt_tokens > 20
        stream = await client.stream("Hi", ignore_eos=True)
        await client.cancel(stream.id)
        assert (await stream.result()).finish_reason == "cancelled"


@pytest.mark.anyio
async def test_it_reattaches_when_the_connection_drops(cluster):
    """Through a relay that hangs up after a few events, in the middle of one."""
    connections = 0

    async def relay(reader, writer):
        nonlocal connections
        connections += 1
        upstream, to_upstream = await asyncio.open_connection(
            "127.0.0.1", int(cluster.url.rpartition(":")[2])
        )
        to_upstream.write(await reader.readuntil(b"\r\n\r\n"))
        left = 1000
        while left and (data := await upstream.read(left)):
            left -= len(data)
            writer.write(data)
        writer.close()
        to_upstream.close()

    (stream_id,) = cluster.client.submit("The river", batch_size=1, **GREEDY)
    async with await asyncio.start_server(relay, "127.0.0.1") as server:
        client = AsyncClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        events = [event async for event in client.attach(stream_id).events()]
        await client.aclose()
    assert [event["seq"] for event in events] == list(range(15))
    assert connections > 2


def test_importing_and_asking_for_help_load_neither_torch_nor_ray():
    program = (
        "import sys, headrace, headrace.cli; headrace.Client, headrace.local\n"
        "try: headrace.cli.app(['serve', '--help'])\n"
        "except SystemExit: print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "--max-prompt-ratio" in output and output.endswith("set()\n")


@pytest.mark.anyio
async def test_giving_up_cancels_during_the_submission_and_while_another_task_reads(cluster):
    async with AsyncClient(cluster.url) as client:
        early = client.stream("Hi", ignore_eos=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(early.result(), 0.001)
        assert (await client.attach(early.id).result()).finish_reason == "cancelled"

        read = await client.stream("Hi", ignore_eos=True)
        reading = asyncio.create_task(read.result())
        await asyncio.sleep(0.05)
        await read.aclose()
        assert (await reading).finish_reason == "cancelled"
