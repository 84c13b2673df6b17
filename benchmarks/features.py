"""Measures what a grammar costs and what speculation gains, each beside the same work without it."""

import secrets
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks import options, report
from benchmarks.timing import wall_time
from benchmarks.workloads import WORKLOADS, Callers, Request, Tokens, counted_tokens
from headrace.models.files import fetch_model, read_json
from headrace.text.loading import ModelText, load_text

# It cannot be finished within a workload's tokens, so both sides write as many.
RECORDS = {
    "type": "array",
    "minItems": 200,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "age": {"type": "integer"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["name", "age", "tags"],
        "additionalProperties": False,
    },
}
CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.unit_price * order.quantity
        if order.coupon is not None:
            price -= order.coupon.discount(price)
        totals[order.customer] = totals.get(order.customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for position, (customer, total) in enumerate(ranked, start=1):
        print(f"{position}. {customer.name} spent {total:.2f} euros")
    return ranked
"""
COPY = f"Rename `totals` to `spent` in this code. Answer with code only.\n\n```python\n{CODE}```"
STORY = "Write a story about a miller and a river."
CHECKS = ("grammar", "copy", "greedy", "sampled", "batch")
SPECULATIVE = {"speculative": True}


def work(check: str, text: ModelText, tokens: Tokens, seed: int) -> tuple[Callers, dict[str, Any]]:
    """The callers, and the fields that turn the feature on."""
    if check == "grammar":
        return WORKLOADS["batch"](tokens), {"json_schema": RECORDS, "ignore_eos": False}
    if check == "batch":
        return WORKLOADS["batch"](tokens), SPECULATIVE
    ids = text.template.encode([{"role": "user", "content": COPY if check == "copy" else STORY}])
    temperature = 1.0 if check == "sampled" else 0.0
    return [[Request(ids, tokens.count(128), temperature, fields={"seed": seed})]], SPECULATIVE


def main() -> int:
    parser = options.make_parser("benchmarks.features", __doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--rounds", type=options.positive(int), default=3)
    args = parser.parse_args()
    folder = fetch_model(args.model)
    text, tokens = (
        load_text(folder, args.model),
        Tokens(read_json(folder / "config.json")["vocab_size"], args.scale),
    )

    ratios: dict[str, list[float]] = {check: [] for check in args.checks}
    with options.start_headrace(args) as cluster:

        def rate(callers: Callers, fields: dict[str, Any], salt: str) -> float:
            own = [
                [replace(each, fields=each.fields | fields | {"cache_salt": salt}) for each in turns]
                for turns in callers
            ]
            return counted_tokens("batch", own) / wall_time(cluster.run(own))

        rate(WORKLOADS["solo"](tokens), SPECULATIVE, "warm-up")
        for number in range(args.rounds):
            for check in args.checks:
                callers, fields = work(check, text, tokens, number)
                order = (True, False) if number % 2 else (False, True)
                rates = {on: rate(callers, fields if on else {}, secrets.token_hex(8)) for on in order}
                ratios[check].append(rates[True] / rates[False])

    rows = (
        [check, f"{median(each):.2f}× ({min(each):.2f}-{max(each):.2f})"] for check, each in ratios.items()
    )
    print(report.table([args.model, "With the feature ÷ without: median (min-max)"], rows))
    options.save({"model": args.model, "serve_args": args.serve_args, "ratios": ratios}, args.output)
    return 0


if __name__ == "__main__":
    options.run_main(main)
