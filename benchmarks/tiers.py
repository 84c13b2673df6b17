"""Measures first tokens from each tier against computing them again, and what the tiers cost with no hit."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import options, report
from benchmarks.timing import BenchmarkError
from benchmarks.workloads import Tokens
from headrace import Client
from headrace.deploy.cluster import run_cluster
from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.sequence import Sequence
from headrace.models.files import fetch_model, read_json
from headrace.settings import Settings

CONTEXT_TOKENS, QUESTION_TOKENS = 4000, 8
LEAST_GAINS = {"host": 10, "disk": 5, "peer": 5}
MOST_LOSS = 0.03

Seconds = tuple[list[float], list[float]]  # to the first token: computed, and from the tier


def first_token_s(client: Client, context: list[int], tokens: Tokens, is_cached: bool) -> float:
    began = time.perf_counter()
    usage = client.generate(context + tokens.draw(QUESTION_TOKENS), max_tokens=1).usage
    seconds = time.perf_counter() - began
    if (usage.cached_tokens > 0.9 * len(context)) != is_cached:
        raise BenchmarkError(f"{usage.cached_tokens} of a context's {len(context)} tokens were cached")
    return seconds


def from_host(settings: dict[str, Any], contexts: list[list[int]], tokens: Tokens, folder: Path) -> Seconds:
    """The device holds one context, so each has been evicted by the time that it returns."""
    with run_cluster(Settings(**settings, kv_offloading_size=2)) as cluster:
        computed = [first_token_s(cluster.client, each, tokens, False) for each in contexts]
        return computed, [first_token_s(cluster.client, each, tokens, True) for each in contexts]


def from_disk(settings: dict[str, Any], contexts: list[list[int]], tokens: Tokens, folder: Path) -> Seconds:
    """After a restart, and with the files out of the page cache."""
    with run_cluster(on_disk := Settings(**settings, kv_offloading_dir=str(folder))) as cluster:
        computed = [first_token_s(cluster.client, each, tokens, False) for each in contexts]
        time.sleep(1)
    os.sync()
    for path in folder.glob("*/*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with run_cluster(on_disk) as cluster:
        first_token_s(cluster.client, tokens.draw(64), tokens, False)
        return computed, [first_token_s(cluster.client, each, tokens, True) for each in contexts]


def from_peer(settings: dict[str, Any], contexts: list[list[int]], tokens: Tokens, folder: Path) -> Seconds:
    """Of two replicas with one slot each, the one that holds the context is busy decoding."""
    computed, pulled = [], []
    with run_cluster(Settings(**settings, replicas=2, max_num_seqs=1)) as cluster:
        client = cluster.client
        for context in contexts:
            computed.append(first_token_s(client, context, tokens, False))
            with client.stream(context, max_tokens=tokens.count(400), ignore_eos=True) as busy:
                next(busy)
                pulled.append(first_token_s(client, context, tokens, True))
            time.sleep(1)
    return computed, pulled


def throughput_shares(model: Path, tokens: Tokens, folder: Path, rounds: int) -> list[float]:
    """With both tiers on, over both off. Bare engines take turns, each until its last block is saved."""
    tiers = {"kv_offloading_size": 0.25, "kv_offloading_dir": str(folder), "kv_offloading_dir_size": 0.25}
    engines = [
        Engine(model, EngineConfig(kv_cache_tokens=4096, max_num_seqs=8, **own)) for own in ({}, tiers)
    ]

    def seconds(engine: Engine) -> float:
        began = time.perf_counter()
        for number in range(32):
            prompt = tokens.draw(192)
            engine.add(Sequence(str(number), prompt, len(prompt), tokens.count(32)))
        while engine.has_work:
            engine.step()
        while engine.tiers.disk and engine.tiers.disk.is_saving:
            time.sleep(0.001)
        return time.perf_counter() - began

    shares = []
    for _ in range(rounds + 2):
        times = {engine: seconds(engine) for engine in random.sample(engines, 2)}
        shares.append(times[engines[0]] / times[engines[1]])
    return shares[2:]  # by which both tiers are full, and evict


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


MEASURES: dict[str, Callable[..., Seconds]] = {"host": from_host, "disk": from_disk, "peer": from_peer}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiers", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder (%(default)s)")
    add("--parts", nargs="+", choices=[*MEASURES, "no-hit"], default=[*MEASURES, "no-hit"])
    add("--contexts", type=int, choices=range(2, 17), default=5, metavar="N", help="for each tier")
    add("--rounds", type=options.positive(int), default=12, help="with no hit")
    add("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    args = parser.parse_args()
    model = fetch_model(args.model)
    tokens = Tokens(read_json(model / "config.json")["vocab_size"])
    settings = {"model": str(model), "port": 0, "kv_cache_tokens": CONTEXT_TOKENS + 608}

    rows = []
    for part in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            if part == "no-hit":
                shares = throughput_shares(model, tokens, Path(folder), args.rounds)
                rows.append(["Throughput with no hit", "", "", spread(shares, ".3f"), f"{1 - MOST_LOSS}"])
                continue
            contexts = [tokens.draw(CONTEXT_TOKENS) for _ in range(args.contexts)]
            computed, loaded = MEASURES[part](settings, contexts, tokens, Path(folder))
        gain = f"{median(computed) / median(loaded):.0f}×"
        rows.append([part, spread(computed, ".2f"), spread(loaded, ".3f"), gain, f"{LEAST_GAINS[part]}×"])
    print(report.table(["Tier", "Computed, s", "From the tier, s", "Ratio", "Target"], rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
