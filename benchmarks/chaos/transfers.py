"""Faults in the tiers below the device, and in the transfers between replicas."""

import asyncio
import os
import random
import re
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.chaos.requests import make_document
from benchmarks.chaos.site import Json, Site
from benchmarks.timing import BenchmarkError

_MOVE_S = 2.0
_SILENCE_S = 5.0  # after which a replica stops waiting for a peer
_BURST = 24


async def tier_counts(site: Site) -> Counter[tuple[str, str]]:
    """By metric and tier, over all replicas, the dead ones too."""
    async with httpx.AsyncClient(trust_env=False) as http:
        metrics = (await http.get(f"{site.client.address}/metrics")).text
    counts = Counter[tuple[str, str]]()
    for name, tier, value in re.findall(r'kv_tier_(\w+)_total\{.*tier="(\w+)"\} (\S+)', metrics):
        counts[name, tier] += int(float(value))
    return counts


async def _ask(site: Site, prompts: list[str], **fields: object) -> list[list[int]]:
    asking = (site.client.generate(each, seed=1, max_tokens=4, ignore_eos=True, **fields) for each in prompts)
    return [each.token_ids for each in await asyncio.gather(*asking)]


async def _check(site: Site, rng: random.Random, prompts: list[str], outputs: list[list[int]]) -> None:
    """Against the same prompts under a new salt, for which nothing is cached."""
    if outputs != await _ask(site, prompts, cache_salt=str(rng.random())):
        raise BenchmarkError("streams whose blocks were on the move have changed")


async def _strike_prefiller(site: Site, rng: random.Random, signal_number: int) -> Json:
    """Amid a burst of long prompts, of which some wait, some are computed and some are being pulled."""
    (prefiller,) = (await site.state())["prefillers"]
    prompts = [make_document(rng.random()) for _ in range(_BURST)]
    asking = [asyncio.create_task(_ask(site, [each])) for each in prompts]
    await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
    os.kill(prefiller["pid"], signal_number)
    await _check(site, rng, prompts, [output for (output,) in await asyncio.gather(*asking)])
    return prefiller


async def kill_peer(site: Site, rng: random.Random) -> float:
    killed = await _strike_prefiller(site, rng, signal.SIGKILL)
    await site.state(lambda state: any(each["id"] != killed["id"] for each in state["prefillers"]))
    return _MOVE_S


async def hang_peer(site: Site, rng: random.Random) -> float:
    os.kill((await _strike_prefiller(site, rng, signal.SIGSTOP))["pid"], signal.SIGCONT)
    return _SILENCE_S


async def damage_disk(site: Site, rng: random.Random) -> float:
    """Of contexts that only the disk still has."""
    prompts = [make_document(rng.random()) for _ in range(_BURST)]
    outputs = await _ask(site, prompts)
    await _ask(site, [make_document(rng.random()) for _ in range(2 * _BURST)])
    files = list(Path(site.settings["kv_offloading_dir"]).glob("*/*.kv"))
    for path in rng.sample(files, len(files) // 8):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(rng.randrange(os.fstat(file.fileno()).st_size or 1))
            rng.choice([path.unlink, file.truncate, lambda file=file: file.write(b"damage")])()
    if outputs != await _ask(site, prompts):
        raise BenchmarkError("streams whose blocks were damaged have changed")
    return _MOVE_S


async def fill_disk(site: Site, rng: random.Random) -> float:
    """No file of a replica's can grow beyond 100 bytes, its logs included."""
    state = await site.state()
    processes = [psutil.Process(each["pid"]) for each in state["replicas"] + state["prefillers"]]
    limits = processes[0].rlimit(psutil.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
    prompts = [make_document(rng.random()) for _ in range(4)]
    await _check(site, rng, prompts, await _ask(site, prompts))
    for process in processes:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    return _MOVE_S
