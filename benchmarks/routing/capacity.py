"""The CPU time that a request costs the router, Redis and the gateway, on a model that costs next to none."""

import argparse
import tempfile
from pathlib import Path

import psutil
import redis

from benchmarks import options, report, targets
from benchmarks.timing import wall_time
from benchmarks.toy_model import save_toy_model
from benchmarks.workloads import Request, Tokens
from headrace.deploy.cluster import run_cluster
from headrace.settings import Settings

CALLERS = 64


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing.capacity", description=__doc__)
    parser.add_argument("--requests", type=options.positive(int), default=3200)
    parser.add_argument("--prompt-tokens", type=options.positive(int), default=256)
    args = parser.parse_args()
    tokens, turns = Tokens(40_000), -(-args.requests // CALLERS)
    callers = [[Request(tokens.draw(args.prompt_tokens), 1) for _ in range(turns)] for _ in range(CALLERS)]

    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=str(save_toy_model(Path(folder))), port=0, threads=1)
        with run_cluster(settings) as cluster, targets.server(cluster.url) as target:
            state = cluster.client.cluster()
            pids = {name: state[name]["pid"] for name in ("router", "gateway")}
            pids["Redis"] = redis.Redis(unix_socket_path=str(cluster.redis_socket)).info()["process_id"]
            target.run([each[:1] for each in callers])
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            timings = target.run(callers)
            costs = {name: (cpu_seconds(pid) - before[name]) / len(timings) for name, pid in pids.items()}

    rows = ([name, f"{1000 * cost:.2f}", f"{1 / cost:,.0f}"] for name, cost in costs.items() if cost)
    print(report.table(["Process", "CPU ms a request", "Requests/s that would fill a core"], rows))
    print(f"\nAll together on this machine: {len(timings) / wall_time(timings):.0f} requests/s")
    return 0


if __name__ == "__main__":
    options.run_main(main)
