"""Each fault returns when the cluster is whole again, with the longest pause that it may cause, if any."""

import asyncio
import os
import random
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import psutil

from benchmarks.chaos.site import Json, Site
from benchmarks.chaos.transfers import damage_disk, fill_disk, hang_peer, kill_peer
from benchmarks.timing import BenchmarkError

Fault = Callable[[Site, random.Random], Awaitable[float | None]]
MAY_FAIL_STREAMS = ("empty_redis", "fill_redis")
CUT_CONNECTIONS = ("kill_gateway", "cut_callers", "upgrade")
_MOVE_S = 2.0
_TAKEOVER_S = 5.0


def _ids(state: Json) -> set[str]:
    return {each["id"] for each in state["replicas"]}


def _is_alive(actor: Json) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(actor["pid"]).status() != psutil.STATUS_ZOMBIE
    return False


async def _replaced(site: Site, gone: set[str]) -> None:
    await site.state(lambda state: len(_ids(state) - gone) == 2)


async def kill_replica(site: Site, rng: random.Random) -> float:
    replica = rng.choice((await site.state())["replicas"])
    os.kill(replica["pid"], signal.SIGKILL)
    await _replaced(site, {replica["id"]})
    return _MOVE_S


async def _lead_from(site: Site, head: bool) -> Json:
    """Kills the router that leads, until one on the head does, or one on the other node."""
    head_id = await site.order(["head"])
    while ((state := await site.state())["router"]["node"] == head_id) != head:
        await site.order(["await_running"])
        os.kill(state["router"]["pid"], signal.SIGKILL)
        await site.state(lambda now, old=state: now["router"]["pid"] != old["router"]["pid"])
    await site.order(["await_running"])
    return state


async def kill_node(site: Site, rng: random.Random, with_router: bool = False) -> float:
    state = await _lead_from(site, head=not with_router)
    await site.order(["kill_node"])
    await site.order(["add_node"])
    await _replaced(site, {each["id"] for each in state["replicas"] if not _is_alive(each)})
    return _TAKEOVER_S if with_router else _MOVE_S


async def drain_node(site: Site, rng: random.Random) -> None:
    state = await _lead_from(site, head=True)
    await site.order(["drain_node"])
    await site.order(["add_node"])
    await _replaced(site, {each["id"] for each in state["replicas"] if not _is_alive(each)})


async def kill_routers_node(site: Site, rng: random.Random) -> float:
    return await kill_node(site, rng, with_router=True)


async def hang_replica(site: Site, rng: random.Random) -> float:
    pid = rng.choice((await site.state())["replicas"])["pid"]
    os.kill(pid, signal.SIGSTOP)
    await asyncio.sleep(site.settings["replica_timeout_s"] + 3)
    os.kill(pid, signal.SIGCONT)
    return site.settings["replica_timeout_s"]


async def kill_router(site: Site, rng: random.Random) -> float:
    """With streams in its queue."""

    async def outputs(ids: list[str]) -> list[list[int]]:
        return [(await site.client.attach(each).result()).token_ids for each in ids]

    burst = {"prompt": "Hi", "n": 60, "seed": 1, "max_tokens": 60, "ignore_eos": True, "priority": 1}
    pid = (await site.state())["router"]["pid"]
    ids = await site.client.submit(**burst)
    await site.state(lambda state: state["router"]["queued"])
    os.kill(pid, signal.SIGKILL)
    if await outputs(ids) != await outputs(await site.client.submit(**burst)):
        raise BenchmarkError("streams that were queued when the router died have changed")
    return 1.0


async def kill_gateway(site: Site, rng: random.Random) -> None:
    pid = (await site.state())["gateway"]["pid"]
    os.kill(pid, signal.SIGKILL)
    await site.state(lambda state: state["gateway"]["pid"] != pid)


async def cut_callers(site: Site, rng: random.Random) -> None:
    for _ in range(5):
        site.relay.cut()
        await asyncio.sleep(rng.uniform(0, 0.5))


async def cut_redis(site: Site, rng: random.Random) -> None:
    for kind in rng.choices(["normal", "pubsub"], k=8):
        await site.storage.cut(kind)
        await asyncio.sleep(rng.uniform(0, 0.3))


async def restart_redis(site: Site, rng: random.Random) -> None:
    await site.storage.restart()


async def empty_redis(site: Site, rng: random.Random) -> None:
    await site.storage.restart(empty=True)


async def fail_over_redis(site: Site, rng: random.Random) -> None:
    await site.storage.fail_over(hang=rng.random() < 0.5)


async def fill_redis(site: Site, rng: random.Random) -> None:
    async with site.storage.primary() as redis:
        await redis.config_set("maxmemory", 1)
        await asyncio.sleep(3)
        await redis.config_set("maxmemory", 0)


async def scale_down(site: Site, rng: random.Random) -> None:
    before = (await site.state())["replicas"]
    await site.order(["scale", 1])
    await site.state(lambda state: len(state["replicas"]) == 1 and not all(map(_is_alive, before)))
    await site.order(["scale", 2])


async def redeploy(site: Site, rng: random.Random) -> None:
    before = await site.state()
    await site.order(["redeploy"])
    await _replaced(site, _ids(before))


async def poison(site: Site, rng: random.Random) -> None:
    """Kills whichever replica a stream is placed on, as a request that crashes the engine would."""
    killed: set[str] = set()
    async with site.client.stream("Hi", ignore_eos=True, max_tokens=9, min_token_interval_ms=9000) as stream:
        async for event in stream.events():
            if event["type"] == "placed":
                killed.add(name := event["replica"])
                state = await site.state(lambda state, name=name: name in _ids(state))
                os.kill(next(each["pid"] for each in state["replicas"] if each["id"] == name), signal.SIGKILL)
    if event.get("code") != "replica_failed":
        raise BenchmarkError(f"the request that kills replicas ended with {event}")
    await _replaced(site, killed)


FAULTS: dict[str, Fault] = {
    each.__name__: each
    for each in (
        *(kill_replica, kill_node, kill_routers_node, hang_replica, kill_router, kill_gateway, cut_callers),
        *(cut_redis, restart_redis, empty_redis, fail_over_redis, fill_redis, scale_down, redeploy, poison),
        *(kill_peer, hang_peer, damage_disk, fill_disk, drain_node),
    )
}
