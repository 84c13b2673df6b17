"""Drives the router's policy, and other routers' rules, over a trace in Mooncake's format."""

import argparse
import math
from pathlib import Path

from benchmarks import options, report
from benchmarks.routing.replica import SCHEDULERS
from benchmarks.routing.rules import RULES
from benchmarks.routing.simulator import Outcome, Setting, simulate, simulate_pool, simulate_unqueued
from benchmarks.routing.trace import TRACE_BLOCK, multiply, read_trace
from benchmarks.timing import percentile

HEADER = ["Hit", "÷ pooled", "First token p50 / p90, s", "Busiest ÷ mean", "Decision p50 / p99, CPU µs"]


def cells(outcome: Outcome, pooled: Outcome) -> list[str]:
    decisions = outcome.decision_s
    return [
        f"{outcome.hit_rate:.1%}",
        f"{outcome.hit_rate / pooled.hit_rate:.1%}" if pooled.hit_rate else "",
        f"{outcome.first_token(50):.2f} / {outcome.first_token(90):.2f}",
        f"{outcome.busiest:.2f}",
        " / ".join(f"{1e6 * percentile(decisions, each):.0f}" for each in (50, 99) if decisions),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing.simulate", description=__doc__)
    add = parser.add_argument
    add("trace", type=Path)
    add("--replicas", type=options.positive(int), default=8, help="each 8 get a copy of the trace")
    add("--minutes", type=options.positive(float), default=math.inf, help="of the trace, from its start")
    add("--block-size", type=int, choices=(16, TRACE_BLOCK), default=TRACE_BLOCK, help="Headrace's is 16")
    add("--scheduler", choices=SCHEDULERS, default="fifo", help="the order in which a replica reads prompts")
    add("--host-size", type=float, default=0, help="of each replica's host tier, in device caches")
    add("--host-speedup", type=options.positive(float), default=10, help="of a load from it, over computing")
    add("--peer-speedup", type=float, default=0, help="the same for a pull; by default replicas do not pull")
    add("--rules", nargs="+", choices=RULES, default=list(RULES))
    args = parser.parse_args()

    trace = read_trace(args.trace)
    trace = [each for each in trace if each.time - trace[0].time < 60 * args.minutes]
    arrivals = multiply(trace, max(args.replicas // 8, 1))
    setting = Setting(args.replicas, block_size=args.block_size, scheduler=args.scheduler)
    speedups = {"host_speedup": args.host_speedup, "peer_speedup": args.peer_speedup}
    setting = setting._replace(host_tokens=round(args.host_size * setting.cache_tokens), **speedups)
    pooled = simulate_pool(arrivals, setting)
    rows = []
    for name in args.rules:
        outcome = simulate(arrivals, RULES[name], setting._replace(keyed=name == "headrace-keys"))
        rows.append([name, *cells(outcome, pooled)])
    rows.append(["pooled", *cells(pooled, pooled)])
    for name, cache_tokens in ("pooled", args.replicas * setting.cache_tokens), ("endless", math.inf):
        unqueued = simulate_unqueued(arrivals, setting, cache_tokens)
        rows.append([f"no queue, {name} cache", *cells(unqueued, pooled)])
    title = f"{len(arrivals):,} requests on {args.replicas} replicas"
    print(report.table([title, *HEADER], rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
