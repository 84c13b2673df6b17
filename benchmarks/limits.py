"""Measures what a rate does not show: idle CPU, added latency, pauses, bandwidth, and ten times the load."""

import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from benchmarks import machine, options, processes, report, targets
from benchmarks.targets import Target
from benchmarks.timing import BenchmarkError, wall_time
from benchmarks.workloads import Callers, Request, Tokens, unrelated
from headrace.models.blank import build_blank
from headrace.models.config import is_fused, read_config
from headrace.models.decoder import Decoder
from headrace.models.files import fetch_model

CHECKS = ("idle", "cached", "pause", "shared", "bandwidth", "callers", "context")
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


def bandwidth(cluster: Target, tokens: Tokens, decoder: Decoder | None, weight_bits: int) -> Figures:
    """A step of one stream reads each active weight once: of a mixture's experts, only the chosen ones."""
    ceiling = machine.describe().get("read_gb_s")
    if decoder is None or ceiling is None:
        raise BenchmarkError("it needs a family with fast kernels, and a C compiler to measure the memory")
    num_active = decoder.num_layer_products + decoder.num_head_products
    limit = 1e9 * ceiling / (num_active * weight_bits / 8)
    timings = cluster.run([[Request(tokens.draw(64), 128) for _ in range(5)]])
    rate = median(127 / (timing.ended - timing.chunks[0]) for timing in timings)
    yield "Active weights, millions", num_active / 1e6
    yield "Memory reads, GB/s", ceiling
    yield f"The limit that they set at {weight_bits} bits a weight, tokens/s", limit
    yield "One stream after its first token, tokens/s", rate
    yield "That over the limit, %", 100 * rate / limit


def growth(cluster: Target, loads: dict[str, Callers], decoder: Decoder | None) -> Figures:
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
    if decoder:
        yield f"{large} over {small}: arithmetic", _work(heavy, decoder) / _work(light, decoder)


def _work(callers: Callers, decoder: Decoder) -> float:
    """In passes over the active weights. Attention makes it grow faster than the prompt."""
    lengths = [len(request.prompt) + request.max_tokens for caller in callers for request in caller]
    return sum(length * (1 + length / 2 / decoder.even_position) for length in lengths)


def main() -> int:
    parser = options.make_parser("benchmarks.limits", __doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--context", type=options.positive(int), help="the server's, if below the model's")
    parser.add_argument(
        "--weight-bits", type=options.positive(int), default=12, help="as stored; 12 for bfloat16 in int16"
    )
    args = parser.parse_args()
    folder = fetch_model(args.model)
    config = read_config(folder)
    decoder = build_blank(config) if is_fused(config) else None
    tokens = Tokens(config.vocab_size, args.scale)
    longest = int(LONG_PROMPT_SHARE * (args.context or config.max_position_embeddings))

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
        elif check == "bandwidth":
            yield from bandwidth(cluster, tokens, decoder, args.weight_bits)
        elif check == "callers":
            loads = {f"{count} callers": unrelated(tokens, count, 128, 128) for count in (32, 320)}
            yield from growth(cluster, loads, decoder)
        else:
            lengths = (longest // 10, longest)
            loads = {
                f"{tokens.count(length):,} tokens in": unrelated(tokens, 1, length, 1) for length in lengths
            }
            yield from growth(cluster, loads, decoder)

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
