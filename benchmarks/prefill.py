"""Measures the gaps between streams' tokens while long prompts arrive, with and without a prefill replica.

Both shapes have two replicas, on two Ray nodes. By default each has the stand-in device, at an H100's pace.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import options, report
from benchmarks.chaos.site import run_site
from benchmarks.chaos.storage import run_storage
from benchmarks.timing import percentile
from benchmarks.workloads import Tokens
from headrace import AsyncClient
from headrace.models.files import fetch_model, read_json

MOST_RATIO = 1.5
SHAPES = {
    "Two replicas": {"replicas": 2},
    "One, and one for prefill": {"replicas": 1, "prefill_replicas": 1},
}
STAND_IN = {"max_model_len": 8192, "kv_cache_tokens": 131_072, "max_num_batched_tokens": 8192}


async def gaps_ms(client: AsyncClient, tokens: Tokens, args: argparse.Namespace) -> list[float]:
    """In the engine, while all the streams run."""
    asking = (
        client.generate(tokens.draw(8), max_tokens=args.tokens, ignore_eos=True) for _ in range(args.streams)
    )
    edge = args.tokens // 10
    return [token["time_ms"] for each in await asyncio.gather(*asking) for token in each.tokens[edge:-edge]]


async def first_token_s(client: AsyncClient, prompt: list[int]) -> float:
    began = time.perf_counter()
    await client.generate(prompt, max_tokens=1)
    return time.perf_counter() - began


async def measure(shape: dict[str, Any], args: argparse.Namespace, folder: Path) -> list[str]:
    model, rng = fetch_model(args.model), random.Random(0)
    tokens = Tokens(read_json(model / "config.json")["vocab_size"])
    settings = shape | {"model": str(model)} | ({} if args.real else STAND_IN | {"stand_in": args.token_kib})
    quiet, busy, first_tokens = [], [], []
    with run_storage(folder, False) as storage:
        async with run_site(folder, storage, **settings) as site:
            for _ in range(2):
                await first_token_s(site.client, tokens.draw(args.prompt_tokens))
            for _ in range(args.rounds):
                quiet += await gaps_ms(site.client, tokens, args)
                decoding, arrivals = asyncio.create_task(gaps_ms(site.client, tokens, args)), []
                while not decoding.done():
                    arrivals.append(
                        asyncio.create_task(first_token_s(site.client, tokens.draw(args.prompt_tokens)))
                    )
                    await asyncio.wait([decoding], timeout=args.interval_s * rng.uniform(0.5, 1.5))
                busy += decoding.result()
                first_tokens += await asyncio.gather(*arrivals)
    before, after = percentile(quiet, 99), percentile(busy, 99)
    return [
        f"{before:.1f}",
        f"{after:.1f}",
        f"{after / before:.2f}×",
        f"{max(busy):.0f}",
        f"{median(first_tokens):.2f}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prefill", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder (%(default)s)")
    add("--real", action="store_true", help="runs the model, on a core for each replica")
    add(
        "--token-kib",
        type=options.positive(int),
        default=24,
        help="of the stand-in's cache; Llama 8B has 128",
    )
    add("--streams", type=options.positive(int), default=16)
    add("--tokens", type=int, choices=range(10, 8000), metavar="N", default=600, help="of each stream")
    add("--prompt-tokens", type=options.positive(int), default=4000)
    add("--interval-s", type=options.positive(float), default=0.4, help="between long prompts, on average")
    add("--rounds", type=options.positive(int), default=3)
    args = parser.parse_args()
    rows = []
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory(
            prefix="headrace-", dir="/tmp"
        ) as folder:  # short, for Ray's sockets
            rows.append([name, *asyncio.run(measure(shape, args, Path(folder)))])
    header = [
        "Shape",
        "Quiet p99 gap, ms",
        "With long prompts",
        f"Ratio (target {MOST_RATIO})",
        "Longest gap",
        "Their first token, s",
    ]
    print(report.table(header, rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
