"""Measures what a rate does not show: idle CPU, added latency, pauses, and ten times the load."""

import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks import options, processes, report, targets
from benchmarks.targets import Target
from benchmarks.timing import BenchmarkError, wall_time
from benchmarks.workloads import Callers, Request, Tokens, unrelated
from headrace.models.files import fetch_model, read_json

CHECKS = ("idle", "cached", "pause", "shared", "callers", "context")
IDLE_S = 15
LONG_PROMPT_SHARE = 0.88  # of the context; by default the server refuses a prompt over 0.9

Figures = Iterator[tuple[str, float]]


def idle(cluster: Target) -> Figures:
    if cluster.pid is None:
        raise BenchmarkError("the cluster's processes cannot be seen from here")
    time.sleep(IDLE_S / 3)  # for the work of starting to end
    start, before = time.perf_counter(), processes.cpu_seconds(cluster.pid)
    time.sleep(IDLE_S)
    used = processes.cpu_seconds(cluster.pid) - before
    yield "Idle cluster, % of a core", 100 * used / (time.perf_counter() - start)


def cached(cluster: Target, engine: Target, tokens: Tokens) -> Figures:
    # More than one token out, so that the first is not sent together with the stream's end.
    request = Request(tokens.draw(1024), 4)
    samples = [[target.run([[request]])[0].first_token for target in (cluster, engine)] for _ in range(32)]
    through_cluster, alone = (1e3 * median(times[1:]) for times in zip(*samples, strict=True))
    yield f"First token of a cached {len(request.prompt):,}-token prompt, cluster, ms", through_cluster
    yield "The same, engine alone, ms", alone
    yield "Added by the cluster, ms", through_cluster - alone


def pause(cluster: Target, tokens: Tokens) -> Figures:
    prompt = tokens.draw(4096)
    running = [[Request(tokens.draw(64), 512)] for _ in range(4)]
    # This caller's short first request holds its long one back until the others are streaming.
    *streams, _, reading = cluster.run([*running, [Request(tokens.draw(64), 32), Request(prompt, 1)]])
    if any(stream.chunks[0] > reading.sent or stream.ended < reading.ended for stream in streams):
        raise BenchmarkError("the streams did not run for the whole time that the prompt was read")
    longest = max(
        later - earlier
        for stream in streams
        for earlier, later in pairwise([*stream.chunks, stream.ended])
        if later > reading.sent and earlier < reading.ended
    )
    yield f"Longest pause of {len(streams)} streams while {len(prompt):,} tokens are read, ms", 1e3 * longest
    yield "That prompt's first token, ms", 1e3 * reading.first_token


def shared(cluster: Target, tokens: Tokens) -> Figures:
    """The prefixes are cached first, so that the steps only decode."""
    one = tokens.draw(1024)
    for name, prompts in (
        ("one prefix", [one] * 16),
        ("16 prefixes", [tokens.draw(1024) for _ in range(16)]),
    ):
        cluster.run([[Request(prompt, 1)] for prompt in prompts])
        timings = cluster.run([[Request(prompt + tokens.draw(4), 64)] for prompt in prompts])
        seconds = median(timing.ended - timing.chunks[0] for timing in timings)
        yield f"A step of 16 streams under {name} of {len(one):,} tokens, ms", 1e3 * seconds / 63


def growth(cluster: Target, loads: dict[str, Callers], config: dict[str, Any]) -> Figures:
    """Memory is the peak above what was held just before: the cache keeps earlier runs' blocks."""
    seconds = []
    for name, callers in loads.items():
        processes.reset_peak_memory(cluster.pid)
        before = processes.peak_memory(cluster.pid)
        seconds.append(wall_time(cluster.run(callers)))
        yield f"{name}: time, s", seconds[-1]
        if before and (peak := processes.peak_memory(cluster.pid)):
            yield f"{name}: peak memory, MB", peak / 1e6
            yield f"{name}: memory added, MB", (peak - before) / 1e6
    (small, light), (large, heavy) = loads.items()
    yield f"{large} over {small}: time", seconds[1] / seconds[0]
    yield (
        f"{large} over {small}: arithmetic",
        _multiplications(heavy, config) / _multiplications(light, config),
    )


def _multiplications(callers: Callers, config: dict[str, Any]) -> int:
    """In one layer. Attention makes ten times the prompt more than ten times the work."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    projected = 2 * head_size * (heads + config.get("num_key_value_heads", heads))
    weights = hidden * (projected + 3 * config["intermediate_size"])
    lengths = [len(request.prompt) + request.max_tokens for caller in callers for request in caller]
    return int(sum(length * (weights + heads * head_size * length) for length in lengths))


def main() -> int:
    parser = options.make_parser("benchmarks.limits", __doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--context", type=options.positive(int), help="the server's, if below the model's")
    args = parser.parse_args()
    folder = fetch_model(args.model)
    config = read_json(folder / "config.json")
    tokens = Tokens(config["vocab_size"], args.scale)
    longest = int(LONG_PROMPT_SHARE * (args.context or config["max_position_embeddings"]))

    def measure(check: str, cluster: Target) -> Figures:
        if check == "idle":
            yield from idle(cluster)
        elif check == "cached":
            with targets.worker("engine", folder, args.engine_config) as engine:
                yield from cached(cluster, engine, tokens)
        elif check == "pause":
            yield from pause(cluster, tokens)
        elif check == "shared":
            yield from shared(cluster, tokens)
        elif check == "callers":
            loads = {f"{count} callers": unrelated(tokens, count, 128, 128) for count in (32, 320)}
            yield from growth(cluster, loads, config)
        else:
            lengths = (longest // 10, longest)
            loads = {
                f"{tokens.count(length):,} tokens in": unrelated(tokens, 1, length, 1) for length in lengths
            }
            yield from growth(cluster, loads, config)

    figures: dict[str, float] = {}
    failures = {}
    with options.start_headrace(args) as cluster:
        cluster.run(unrelated(tokens, 8, 64, 8))  # warm-up
        for check in args.checks:
            try:
                figures.update(measure(check, cluster))
            except BenchmarkError as error:
                failures[check] = str(error)

    print(report.table([args.model, ""], ([name, f"{value:,.1f}"] for name, value in figures.items())))
    for check, reason in failures.items():
        print(f"\nThe {check} check failed: {reason}")
    options.save(
        {"model": args.model, "scale": args.scale, "figures": figures, "failures": failures}, args.output
    )
    return int(bool(failures))


if __name__ == "__main__":
    options.run_main(main)
