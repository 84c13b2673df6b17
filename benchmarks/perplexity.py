"""Measures what each number format costs in perplexity, on a text file that you give it."""

import argparse
import math
from dataclasses import replace

import torch

from benchmarks import options, report
from headrace.engine.config import EngineConfig
from headrace.engine.runner import Runner
from headrace.models.files import fetch_model
from headrace.ops import probe
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.text.tokenizer import Tokenizer

BASELINE, METHODS = "16-bit", ("int8", "fp8", "int4")
FORMATS = {
    BASELINE: {},
    **{method: {"quantize": method} for method in METHODS},
    "kv-fp8": {"kv_cache_dtype": "fp8"},
    **{f"{method}+kv-fp8": {"quantize": method, "kv_cache_dtype": "fp8"} for method in METHODS},
}


def perplexity(runner: Runner, token_ids: list[int], size: int) -> float:
    """Over separate windows, each read from an empty context."""
    losses = []
    for start in range(0, len(token_ids) - 1, size):
        window = token_ids[start : start + size + 1]
        chunk = probe.Chunk(window[:-1], 0, range(size // BLOCK_SIZE), num_outputs=len(window) - 1)
        logits = probe.run(runner.logits, runner.table, [chunk]).cpu()
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]), reduction="none"))
    return math.exp(torch.cat(losses).mean())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("text", type=argparse.FileType(encoding="utf-8-sig"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=options.positive(int), default=8192)
    parser.add_argument("--window", type=options.positive(int), default=512, help="the context's tokens")
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS,
        default=[name for name in FORMATS if "+" not in name],
        metavar="FORMAT",
        help=f"beside {BASELINE}: any of {', '.join(list(FORMATS)[1:])}; by default those without a +",
    )
    parser.add_argument("--backend", choices=("auto", "cpu", "cuda", "reference"), default="auto")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    if args.window % BLOCK_SIZE:
        parser.error(f"--window must be a multiple of {BLOCK_SIZE}")
    folder = fetch_model(args.model)
    token_ids = Tokenizer(folder).encode(args.text.read())[: args.tokens + 1]
    if len(token_ids) < 2:
        parser.error("the text needs at least two tokens")
    config = EngineConfig(
        backend=args.backend,
        device="cuda" if args.backend == "cuda" and torch.cuda.is_available() else "cpu",
        dtype=args.dtype,
        kv_cache_tokens=args.window,
        max_num_batched_tokens=args.window,
    )
    values = {
        name: perplexity(Runner(folder, replace(config, **FORMATS[name])), token_ids, args.window)
        for name in dict.fromkeys([BASELINE, *args.formats])
    }
    rows = ([name, f"{value:.3f}", f"{value / values[BASELINE] - 1:+.2%}"] for name, value in values.items())
    print(report.table([f"{len(token_ids) - 1:,} tokens", "Perplexity", "Change"], rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
