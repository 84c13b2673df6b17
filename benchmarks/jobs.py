"""Measures jobs: their rate beside the `batch` workload's, and the prompt tokens that grouping saves."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks import options, report, targets
from benchmarks.timing import BenchmarkError, wall_time
from benchmarks.workloads import WORKLOADS, Request, Tokens, counted_tokens, unrelated
from headrace import Client, Job, JobProgress, local
from headrace.models.files import fetch_model, read_json

CHECKS = ("rate", "documents")


def run_job(client: Client, requests: list[Request]) -> JobProgress:
    rows = (json.dumps({"prompt": each.prompt, "max_tokens": each.max_tokens}) for each in requests)
    with tempfile.TemporaryDirectory() as folder:
        (input := Path(folder, "in.jsonl")).write_text("\n".join(rows))
        with Job(input, Path(folder, "out.jsonl")) as job:
            progress = job.run(client, {"temperature": 0, "ignore_eos": True})
    if progress.completion_tokens != sum(each.max_tokens for each in requests):
        raise BenchmarkError(f"the job did other work than it was given: {progress}")
    return progress


def rate(model: str, replicas: int, tokens: Tokens) -> list[list[str]]:
    with local(model, replicas=replicas) as client, targets.server(client.address) as cluster:

        def batch() -> float:
            callers = WORKLOADS["batch"](tokens)
            return counted_tokens("batch", callers) / wall_time(cluster.run(callers))

        cluster.run(unrelated(tokens, 32, 16, 16))
        before = batch()
        job = run_job(client, [each for (each,) in unrelated(tokens, 512, 128, 128)]).tokens_per_s
        after = batch()
    return [
        ["`batch` before and after, tokens/s", f"{before:.0f}, {after:.0f}"],
        ["A job of 512 such rows, tokens/s", f"{job:.0f}"],
        ["The job ÷ `batch`", f"{2 * job / (before + after):.2f}"],
    ]


def documents(model: str, replicas: int, tokens: Tokens) -> list[list[str]]:
    texts = [tokens.draw(1024) for _ in range(16)]
    requests = [Request(text + tokens.draw(24), tokens.count(16)) for text in texts for _ in range(16)]
    random.shuffle(requests)
    distinct = 16 * tokens.count(1024) + len(requests) * tokens.count(24)
    with local(model, replicas=replicas, kv_cache_tokens=4 * tokens.count(1024)) as client:
        progress = run_job(client, requests)
    computed = progress.prompt_tokens - progress.cached_tokens
    return [["16 documents × 16 questions: prompt tokens computed ÷ distinct", f"{computed / distinct:.2f}"]]


def main() -> int:
    parser = options.make_parser("benchmarks.jobs", __doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--replicas", type=options.positive(int), default=1)
    args = parser.parse_args()
    tokens = Tokens(read_json(fetch_model(args.model) / "config.json")["vocab_size"], args.scale)
    checks = {"rate": rate, "documents": documents}
    rows = [row for name in args.checks for row in checks[name](args.model, args.replicas, tokens)]
    print(report.table([args.model, "Measured"], rows))
    options.save(dict(rows), args.output)
    return 0


if __name__ == "__main__":
    options.run_main(main)
