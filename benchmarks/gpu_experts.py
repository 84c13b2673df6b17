"""Qwen3-30B-A3B's shapes on a GPU: ten streams of 2048 tokens in and 1024 out, beside the card's limit.

The weights are random, and are made on the device as they are read: on disk they would take 61 GB. A step's
time depends on how many experts its rows choose, so it runs with even and skewed routing, and counts them.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from benchmarks import report
from benchmarks.timing import check_counts, wall_time
from benchmarks.workers.engine import BareEngine
from benchmarks.workers.protocol import run_steps
from benchmarks.workloads import Callers, Tokens, counted_tokens, unrelated
from headrace.models.blank import BlankCheckpoint
from headrace.models.checkpoint import Index
from headrace.models.layers.experts import Mixture
from headrace.ops.batch import Batch
from headrace.protocol.blocks import BLOCK_SIZE

_SIZES = ["vocab_size", "hidden_size", "moe_intermediate_size", "num_hidden_layers", "num_experts"]
_SIZES += ["num_experts_per_tok", "num_attention_heads", "num_key_value_heads", "head_dim"]
SHAPES = {
    "qwen3-30b-a3b": (151936, 2048, 768, 48, 128, 8, 32, 4, 128),
    "toy-experts": (128, 32, 16, 1, 16, 2, 2, 1, 16),
}
STREAMS, TOKENS_IN, TOKENS_OUT = 10, 2048, 1024
TARGET = 1.2 * 740  # tokens a second: vLLM's published figure on an H100, with the real weights
# The deviation of the logarithms of the lengths of a router's rows: a longer row is chosen more often. At
# 0.5, the busiest of 128 experts has about five times the mean load.
SKEWS = {"even": 0.0, "skewed": 0.5}
_COUNTED_EVERY = 8  # steps


class RandomCheckpoint(BlankCheckpoint):
    """A token's embedding outweighs what the layers add. Else rows would grow alike, and share experts."""

    def __init__(self, folder: Path, device: str) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return not name.endswith("gate_up_proj")  # as published, each expert has its own tensors

    def read(self, name: str, *shape: int, part: Index = ()) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape, device=self._device)[part]
        deviation = 1.0 if "embed_tokens" in name else shape[-1] ** -0.5
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= 20
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(0, deviation)[part]


def streams(tokens: Tokens) -> Callers:
    """They sample, since greedy ones would soon repeat themselves."""
    return [[replace(each, temperature=1.0)] for (each,) in unrelated(tokens, STREAMS, TOKENS_IN, TOKENS_OUT)]


def start_engine(shape: str, tokens: Tokens, device: str, dtype: str) -> BareEngine:
    fields = dict(zip(_SIZES, SHAPES[shape], strict=True))
    context = max(tokens.count(TOKENS_IN) + tokens.count(TOKENS_OUT) + BLOCK_SIZE, 64)
    config = {"backend": "cuda", "device": device, "dtype": dtype, "max_num_seqs": 32}
    config |= {"max_model_len": context, "kv_cache_tokens": 2 * STREAMS * context}
    config |= {"max_num_batched_tokens": 8192}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("headrace.models.loading.Checkpoint", RandomCheckpoint),
    ):
        AutoConfig.for_model("qwen3_moe", **fields, norm_topk_prob=True).save_pretrained(folder)
        save_file({}, Path(folder, "model.safetensors"))
        engine = BareEngine(folder, json.dumps(config))
    if engine.engine.runner.backend.name != "cuda":
        raise SystemExit("The kernels failed their check at start.")
    return engine


def count_experts(engine: BareEngine, callers: Callers) -> float:
    """How many a layer reads in a step of decoding. It runs `callers` again, and some steps twice."""
    from headrace.ops.cuda import routing  # once it is known whether Triton is interpreted

    runner, route = engine.engine.runner, routing.route
    forward, batches, counts = runner.logits, list[Batch](), list[Tensor]()

    def counting_route(*arguments: Any) -> routing.Choices:
        choices = route(*arguments)
        counts.append(choices.counts[:, 0].count_nonzero())
        return choices

    def counting_forward(batch: Batch) -> Tensor:
        if batch.num_rows == batch.num_outputs == len(callers):
            if len(batches) % _COUNTED_EVERY == 0:
                with patch.object(routing, "route", counting_route):
                    runner.hidden_states(batch)  # which is no graph
            batches.append(batch)
        return forward(batch)

    with patch.object(runner, "logits", counting_forward):
        run_steps(engine, callers)
    return float(torch.stack(counts).float().mean())


def step_bytes(decoder: Any, mixtures: list[Mixture], num_chosen: float, num_positions: float) -> float:
    """What a step of decoding must read, if each layer's rows choose so many experts between them."""
    router, experts = mixtures[0].router, mixtures[0].experts
    expert_size = experts.gate_up[0].numel() + experts.down[0].numel()
    weights = decoder.num_layer_products + decoder.num_head_products  # with `top_k` experts a layer
    weights += len(mixtures) * (num_chosen - router.top_k) * expert_size
    cache = num_positions * sum(decoder.block_bytes.values()) / BLOCK_SIZE
    return float(weights * experts.down.itemsize + len(mixtures) * router.matrix.nbytes + cache)


def run(shape: str, scale: float, device: str, dtype: str, bandwidth: float, flops: float) -> None:
    """The limit is the prompts' matrix products at `flops`, and then every step's bytes at `bandwidth`."""
    torch.manual_seed(0)
    tokens = Tokens(SHAPES[shape][0], scale)
    num_in, num_out = tokens.count(TOKENS_IN), tokens.count(TOKENS_OUT)
    engine = start_engine(shape, tokens, device, dtype)
    decoder: Any = engine.engine.runner.model.network
    mixtures = [each for layer in decoder.layers for each in layer if isinstance(each, Mixture)]
    run_steps(engine, streams(replace(tokens, scale=scale / 8)))

    rows = []
    for name, skew in SKEWS.items():
        for router in (each.router for each in mixtures):
            matrix = router.matrix.view(router.num_experts, -1)
            matrix *= (skew * torch.randn_like(matrix[:, :1])).exp() / matrix.norm(dim=1, keepdim=True)
        callers = streams(tokens)
        check_counts(callers, timings := run_steps(engine, callers))
        rate, num_chosen = counted_tokens(shape, callers) / wall_time(timings), count_experts(engine, callers)
        read = step_bytes(decoder, mixtures, num_chosen, STREAMS * (num_in + num_out / 2))
        seconds = 2 * decoder.num_layer_products * STREAMS * num_in / flops + (num_out - 1) * read / bandwidth
        limit = STREAMS * num_out / seconds
        cells = [f"{num_chosen:.1f}", f"{read / 1e9:.1f}", f"{rate:,.0f}", f"{limit:,.0f}"]
        rows.append([name, *cells, f"{rate / limit:.0%}", f"{rate / TARGET:.0%}"])
    header = [f"{shape}, routing", "Experts a layer", "GB a step", "Tokens/s", "Limit", "Of the limit"]
    print(f"\n{report.table([*header, f'Of the target ({TARGET:.0f})'], rows)}\n", flush=True)
