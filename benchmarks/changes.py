"""Measures what adapters and weight updates cost a serving cluster, and checks the targets for them."""

import argparse
import random
import secrets
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from safetensors.torch import load_file

import headrace
from benchmarks import options, report, targets
from benchmarks.random_adapter import write_random_adapter
from benchmarks.timing import BenchmarkError, wall_time
from benchmarks.workloads import Request, Tokens, unrelated
from headrace.engine.config import EngineConfig
from headrace.engine.runner import Runner
from headrace.models.files import fetch_model, read_json, weight_files

NUM_ADAPTERS = 16
NUM_BYSTANDERS = 4  # the streams that run during a change
MIN_SHARE, MAX_PAUSE_MS, MAX_UPDATE_RATIO = 0.85, 100, 1.5
LABELS = {
    **{
        f"share_{count}": f"Throughput with 16 adapters among {count} streams, over none"
        for count in (16, 32, 64)
    },
    "gap_ms": "The longest gap between tokens while nothing changes, ms",
    "load_gap_ms": "The same while an adapter is loaded, ms",
    "update_gap_ms": "The same while the weights are updated, ms",
    "load_s": "From loading an adapter to its first token, beside streams, s",
    "bytes_s": "Reading the checkpoint's bytes, s",
    "read_s": "Reading its weights into an idle engine, s",
    "update_s": "An update from disk, s",
    "update_ratio": "That update over reading the weights",
    "busy_update_s": "An update from disk beside streams, s",
    "push_s": "An update from tensors, s",
}


def mixed_share(cluster: targets.Target, tokens: Tokens, num_streams: int) -> float:
    """The throughput with the adapters taking turns among the streams, over that with none."""

    def seconds(is_adapted: bool) -> float:
        callers = unrelated(tokens, num_streams, 128, 128)
        if is_adapted:
            callers = [
                [replace(request, fields={"model": f"adapter-{index % NUM_ADAPTERS}"})]
                for index, (request,) in enumerate(callers)
            ]
        return wall_time(cluster.run(callers))

    times = {is_adapted: seconds(is_adapted) for is_adapted in random.sample([False, True], 2)}
    return times[False] / times[True]


def beside_streams(
    cluster: targets.Target, tokens: Tokens, change: Callable[[], object]
) -> tuple[float, float]:
    """The seconds that `change` takes, and a stream's longest gap meanwhile. A failed stream raises."""
    timings, has_ended = [], False

    def stream() -> None:
        while not has_ended:
            # Each token is sent at once, and its logprob makes a chunk of one that has no text.
            request = Request(tokens.draw(4), tokens.count(256), fields={"batch_size": 1, "logprobs": 0})
            timings.extend(cluster.run([[request]] * NUM_BYSTANDERS))

    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(stream)
        time.sleep(0.3)
        try:
            start = time.perf_counter()
            change()
            end = time.perf_counter()
        finally:
            has_ended = True
        streaming.result()
    gaps = [b - a for each in timings for a, b in pairwise(each.chunks) if b > start and a < end]
    if not gaps:
        raise BenchmarkError("no stream ran during the change")
    return end - start, max(gaps)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def read_files(model: Path) -> None:
    for file in weight_files(model):
        file.read_bytes()


def load_weights(runner: Runner, model: Path) -> float:
    """The seconds that an engine with nothing else to do takes to read them into its own format."""
    seconds = timed(runner.weights.start_reading("new", model).result)
    runner.weights.finish_reading("new")
    runner.weights.drop("new")
    return seconds


def measure(args: argparse.Namespace, model: Path, folder: Path) -> dict[str, list[float]]:
    tokens, key = Tokens(read_json(model / "config.json")["vocab_size"], args.scale), secrets.token_hex(16)
    adapters = [
        write_random_adapter(model, folder / f"adapter-{seed}", args.rank, seed)
        for seed in range(NUM_ADAPTERS + args.rounds)
    ]
    checkpoint = shutil.copytree(model, folder / "checkpoint")
    tensors = {name: each for file in weight_files(model) for name, each in load_file(file).items()}
    runner = Runner(model, EngineConfig(kv_cache_tokens=64))
    flags = ["--admin-key", key, "--enable-lora", "--max-loras", str(NUM_ADAPTERS), *args.serve_args]
    with (
        targets.headrace(str(model), flags) as cluster,
        headrace.Client(cluster.url, admin_key=key) as client,
    ):

        def load(adapter: Path) -> None:
            """Onto the device, which its first request brings about."""
            client.admin.load_adapter(adapter.name, adapter)
            client.generate(tokens.draw(1), model=adapter.name, max_tokens=1)

        for adapter in adapters[:NUM_ADAPTERS]:
            load(adapter)
        beside, rounds = partial(beside_streams, cluster, tokens), range(args.rounds)
        figures = {
            f"share_{count}": [mixed_share(cluster, tokens, count) for _ in rounds] for count in (16, 32, 64)
        }
        figures["gap_ms"] = [1e3 * beside(partial(time.sleep, 0.5))[1] for _ in rounds]
        loads = [beside(partial(load, adapter)) for adapter in adapters[NUM_ADAPTERS:]]
        figures |= {"load_s": [each[0] for each in loads], "load_gap_ms": [1e3 * each[1] for each in loads]}
        for _ in rounds:
            update = partial(client.admin.update_weights, checkpoint)
            busy_s, gap_s = beside(update)
            figures_of_round = {
                "busy_update_s": busy_s,
                "update_gap_ms": 1e3 * gap_s,
                "bytes_s": timed(partial(read_files, checkpoint)),
                "read_s": load_weights(runner, checkpoint),
                "update_s": timed(update),
                "push_s": timed(partial(client.admin.update_weights, tensors)),
            }
            for name, figure in figures_of_round.items():
                figures.setdefault(name, []).append(figure)
    figures["update_ratio"] = [a / b for a, b in zip(figures["update_s"], figures["read_s"], strict=True)]
    return figures


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.changes", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a dense one")
    parser.add_argument("--serve-args", type=shlex.split, default=[], metavar="ARGS")
    parser.add_argument("--rank", type=options.positive(int), default=16, help="of every linear layer")
    parser.add_argument("--rounds", type=options.positive(int), default=5)
    parser.add_argument("--scale", type=options.positive(float), default=1.0, help="multiplies every length")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(args, fetch_model(args.model), Path(folder))
    meets = {
        **{name: median(each) >= MIN_SHARE for name, each in figures.items() if name.startswith("share_")},
        "load_gap_ms": max(figures["load_gap_ms"]) < MAX_PAUSE_MS,
        "update_ratio": median(figures["update_ratio"]) <= MAX_UPDATE_RATIO,
    }
    verdicts = {name: "met" if is_met else "missed" for name, is_met in meets.items()}
    rows = [
        [label, *(f"{pick(figures[name]):.3g}" for pick in (median, min, max)), verdicts.get(name, "")]
        for name, label in LABELS.items()
    ]
    print(report.table(["", "Median", "Least", "Most", "Target"], rows))
    return int(not all(meets.values()))


if __name__ == "__main__":
    options.run_main(main)
