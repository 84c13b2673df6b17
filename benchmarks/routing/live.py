"""Conversations on two replicas whose caches together just hold them, routed by cache and by round robin."""

import secrets
from dataclasses import replace
from statistics import median

from benchmarks import options, report, targets
from benchmarks.timing import wall_time
from benchmarks.workloads import Callers, Request, Tokens, counted_tokens
from headrace.models.files import fetch_model, read_json
from headrace.protocol.blocks import BLOCK_SIZE

CONVERSATIONS, TURNS = 8, 6
RUNS = {"cache": ("with context keys", "without"), "round_robin": ("round robin",)}


def conversations(tokens: Tokens) -> Callers:
    """Each is about a document of its own. Random ids stand in for the replies."""
    callers = []
    for _ in range(CONVERSATIONS):
        history, turns = tokens.draw(768), []
        for _ in range(TURNS):
            turns.append(Request(history + tokens.draw(32), tokens.count(16)))
            history = turns[-1].prompt + tokens.draw(16)
        callers.append(turns)
    return callers


def main() -> int:
    parser = options.make_parser("benchmarks.routing.live", __doc__)
    parser.add_argument("--rounds", type=options.positive(int), default=2)
    args = parser.parse_args()
    tokens = Tokens(read_json(fetch_model(args.model) / "config.json")["vocab_size"], args.scale)
    last = conversations(tokens)[0][-1]
    cache = CONVERSATIONS // 2 * (len(last.prompt) + last.max_tokens + 2 * BLOCK_SIZE)

    rates: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        for routing, names in RUNS.items():
            flags = ["--replicas", "2", "--kv-cache-tokens", str(cache), "--routing", routing]
            with targets.headrace(args.model, [*flags, *args.serve_args]) as cluster:
                cluster.run(conversations(replace(tokens, scale=args.scale / 16)))
                for name in reversed(names):  # the keys last, since their blocks stay
                    callers = conversations(tokens)
                    if name == "with context keys":
                        for turns in callers:
                            fields = {"context_key": secrets.token_hex(8)}
                            turns[:] = [replace(each, fields=fields) for each in turns]
                    rate = counted_tokens("chat", callers) / wall_time(cluster.run(callers))
                    rates.setdefault(name, []).append(rate)

    base = median(rates["round robin"])
    rows = (
        [name, f"{median(each):.1f} ({min(each):.1f}-{max(each):.1f})", f"{median(each) / base:.2f}×"]
        for name, each in rates.items()
    )
    print(report.table([f"{cache:,} tokens of cache each", "Output tokens/s", "÷ round robin"], rows))
    options.save({"model": args.model, "rates": rates}, args.output)
    return 0


if __name__ == "__main__":
    options.run_main(main)
