"""The ways into a cluster: the gateway's own listener, Serve's Python proxy, and Serve's HAProxy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

from benchmarks import completions, options, report
from benchmarks.like_kuberay import like_kuberay
from benchmarks.timing import wall_time
from benchmarks.workloads import WORKLOADS, Tokens, counted_tokens, unrelated
from headrace import Client, local
from headrace.models.files import fetch_model, read_json

KEY = "benchmark"
MEASURED = ("solo", "batch")


def measure(client: Client, tokens: Tokens, rounds: int) -> list[float]:
    address = completions.Address.parse(client.address)._replace(key=KEY)
    send = partial(completions.run, address, client.cluster()["model"]["name"])

    def rate(workload: str) -> float:
        callers = WORKLOADS[workload](tokens)
        return counted_tokens(workload, callers) / wall_time(send(callers))

    send(unrelated(tokens, 32, 16, 16))
    empty = median(wall_time(send(unrelated(tokens, 1, 1, 1))) for _ in range(51))
    return [*(median(rate(name) for _ in range(rounds)) for name in MEASURED), 1000 * empty]


def main() -> int:
    parser = options.make_parser("benchmarks.ingress", __doc__)
    parser.add_argument("--rounds", type=options.positive(int), default=3)
    args = parser.parse_args()
    folder = fetch_model(args.model)
    tokens = Tokens(read_json(folder / "config.json")["vocab_size"], args.scale)
    settings = {"model": str(folder), "replicas": 1, "max_replicas": None, "threads": 2, "api_key": KEY}
    behind = partial(like_kuberay, settings)
    ways: dict[str, Callable[[], AbstractContextManager[Client]]] = {
        "The gateway's own listener": partial(local, **settings),
        "HAProxy": partial(behind, RAY_SERVE_ENABLE_HA_PROXY="1"),
        "Serve's Python proxy": partial(behind, RAY_SERVE_ENABLE_HA_PROXY="0"),
    }
    figures = {}
    for name, start in ways.items():
        with start() as client:
            figures[name] = measure(client, tokens, args.rounds)
    rows = ([name, *(f"{each:.0f}" for each in row)] for name, row in figures.items())
    print(report.table(["Way in", *(f"`{name}`, tokens/s" for name in MEASURED), "One token, ms"], rows))
    options.save(figures, args.output)
    return 0


if __name__ == "__main__":
    options.run_main(main)
