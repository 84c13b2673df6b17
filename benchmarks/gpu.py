"""The five workloads and 256 streams on a GPU, on random weights, beside transformers and the card's limits.

It needs only torch, Triton and transformers. Without a GPU it runs in Triton's interpreter, to test itself.
With --quantize or --kv-cache-dtype, it compares that setting with the plain one instead.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import gpu_experts, report, workloads
from benchmarks.timing import Timing, check_counts, wall_time
from benchmarks.workers.engine import BareEngine
from benchmarks.workers.generate import Generate
from benchmarks.workers.protocol import Run, run_steps
from benchmarks.workloads import Callers, Request, Tokens, counted_tokens, unrelated

_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_SIZES += ["num_attention_heads", "num_key_value_heads", "head_dim"]
SHAPES = {
    "qwen3-0.6b": ("qwen3", True, (151936, 1024, 3072, 28, 16, 8, 128)),
    "llama-3.1-8b": ("llama", False, (128256, 4096, 14336, 32, 32, 8, 128)),
    "toy": ("llama", False, (128, 32, 32, 1, 2, 1, 16)),
}
DEVICE, DTYPE = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
MOST_REPEATABLE_COST = 0.1  # at which it should be the default
OFFLINE_TARGET = 15_220  # tokens a second: TensorRT-LLM's published figure for Llama-3.1-8B in FP8 on an H100
OFFLINE_STREAMS = 384  # at their longest they take 50 GB of FP8 cache, which an H100 has room for
INT4_TARGET = 2.5  # times the rate of one stream in bfloat16
Rates = dict[str, float]


def saturated(tokens: Tokens) -> Callers:
    """256 streams that end at different times, so that new prompts keep joining the decoding ones."""
    return [
        [Request(tokens.draw(256), tokens.count(128 + (caller + 85 * turn) % 256)) for turn in range(3)]
        for caller in range(tokens.count(256))
    ]


def offline(tokens: Tokens) -> Callers:
    """1536 requests of 1000 tokens in and 1000 out, which all arrive at once."""
    return unrelated(tokens, tokens.count(1536), 1000, 1000)


WORKLOADS = workloads.WORKLOADS | {"saturated": saturated}
ALL_WORKLOADS = WORKLOADS | {"offline": offline}


class HostEvent:
    """In place of a CUDA event, where the interpreter is the device."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1e3 * (later.time - self.time)


def mark() -> Any:
    event = torch.cuda.Event(enable_timing=True) if DEVICE == "cuda" else HostEvent()
    event.record()
    return event


def busy_share(engine: BareEngine, callers: Callers) -> float:
    """Of the device's time, what goes to passes and to sampling. Writes to the slot table count as idle."""
    runner, spans = engine.engine.runner, []

    def timed(work: Callable[..., Any], *arguments: Any) -> Any:
        began, result = mark(), work(*arguments)
        spans.append((began, mark()))
        return result

    runner.logits = partial(timed, runner.logits)
    runner.device.sample = partial(timed, runner.device.sample)
    run_steps(engine, callers)
    runner.device.synchronize()
    return sum(began.elapsed_time(ended) for began, ended in spans) / spans[0][0].elapsed_time(spans[-1][1])


def best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        began = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return min(times)


def ceilings() -> tuple[float, float]:
    """Bytes and FLOP a second."""
    edge = 8192 if DEVICE == "cuda" else 64
    data, matrix = torch.ones(16 * edge * edge, device=DEVICE), torch.randn(edge, edge, device=DEVICE)
    matrix = matrix.to(getattr(torch, DTYPE))
    return data.nbytes / best_seconds(data.sum), 2 * edge**3 / best_seconds(lambda: matrix @ matrix)


def measure(run: Run, names: tuple[str, ...], tokens: Tokens) -> Rates:
    rates = {}
    for name in names:
        run(ALL_WORKLOADS[name](replace(tokens, scale=tokens.scale / 8)))
        callers = ALL_WORKLOADS[name](tokens)
        check_counts(callers, timings := run(callers))
        rates[name] = counted_tokens(name, callers) / wall_time(timings)
    return rates


def continuous_batching(manager: Any, callers: Callers) -> list[Timing]:
    sent, outputs = time.perf_counter(), {}
    ids = [manager.add_request(each.prompt, max_new_tokens=each.max_tokens) for (each,) in callers]
    while len(outputs) < len(ids):
        if (output := manager.get_result(timeout=120)) is None:
            raise TimeoutError("no result came")
        outputs[output.request_id] = output
    ended = time.perf_counter()
    counts = ((len(outputs[each].prompt_ids), len(outputs[each].generated_tokens)) for each in ids)
    return [Timing(sent, *each, [ended], ended) for each in counts]


def peers(folder: str, tokens: Tokens) -> dict[str, Rates]:
    generate, names = Generate(folder, DTYPE, DEVICE), ("solo", "batch", "prefill")
    rates = {"transformers.generate": measure(generate.run, names, tokens)}
    try:
        with generate.model.continuous_batching_context_manager(
            GenerationConfig(do_sample=False, eos_token_id=-1),
            continuous_batching_config=ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=2048),
        ) as manager:
            rates["continuous batching"] = measure(partial(continuous_batching, manager), names, tokens)
    except Exception as error:  # its interface changes between releases
        print(f"transformers' continuous batching failed: {error!r}")
    return rates


def start_engine(folder: str, tokens: Tokens, **settings: object) -> BareEngine:
    is_large = DEVICE == "cuda" and torch.cuda.mem_get_info()[1] >= 70 << 30
    config = {"backend": "cuda", "device": DEVICE, "dtype": DTYPE}
    config |= {"max_num_seqs": max(tokens.count(256), 32), "max_model_len": max(tokens.count(4096), 64)}
    config |= {"max_num_batched_tokens": 8192 if is_large else 2048}
    engine = BareEngine(folder, json.dumps(config | settings))
    if engine.engine.runner.backend.name != "cuda":
        raise SystemExit("The kernels failed their check at start.")
    return engine


def ours(folder: str, tokens: Tokens, repeatable: bool) -> Rates:
    """Without `repeatable`, it also has the device's `busy` share."""
    engine = start_engine(folder, tokens, repeatable=repeatable)
    if repeatable:
        return measure(partial(run_steps, engine), ("solo", "batch", "prefill", "saturated"), tokens)
    rates = measure(partial(run_steps, engine), tuple(WORKLOADS), tokens)
    return rates | {"busy": busy_share(engine, saturated(tokens))}


def measure_with(folder: str, tokens: Tokens, names: tuple[str, ...], settings: dict[str, object]) -> Rates:
    num_streams = max(tokens.count(OFFLINE_STREAMS if "offline" in names else 256), 32)
    engine = start_engine(folder, tokens, max_num_seqs=num_streams, **settings)
    if settings.get("quantize") == "fp8" and not getattr(
        engine.engine.runner.backend, "rounds_inputs", False
    ):
        print("The activations are not in FP8: this GPU lacks it, or those kernels failed their check.")
    return measure(partial(run_steps, engine), names, tokens)


def compare_settings(shape: str, tokens: Tokens, names: tuple[str, ...], settings: dict[str, object]) -> None:
    """The plain engine skips `offline`, whose cache it has no room for."""
    plain_names = tuple(name for name in names if name != "offline")
    with tempfile.TemporaryDirectory() as folder:
        freeing(save_model, shape, folder)
        plain = freeing(measure_with, folder, tokens, plain_names, {}) if plain_names else {}
        own = freeing(measure_with, folder, tokens, names, settings)
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    print_rates(shape, names, {DTYPE: plain, flags: own})
    for name in plain:
        target = (
            f" (8B target: {INT4_TARGET}×)" if (name, settings.get("quantize")) == ("solo", "int4") else ""
        )
        print(f"{name} is {own[name] / plain[name]:.2f}× {DTYPE}{target}")
    if "offline" in own:
        print(
            f"offline is {own['offline'] / OFFLINE_TARGET:.0%} of the 8B target in FP8 ({OFFLINE_TARGET:,})"
        )


def print_rates(shape: str, names: tuple[str, ...], rates: dict[str, Rates]) -> None:
    rows = ([name, *(f"{each[w]:,.0f}" if w in each else "" for w in names)] for name, each in rates.items())
    print(f"\n{report.table([f'{shape}, tokens/s', *names], rows)}\n")


def print_verdict(own: Rates, repeatable: Rates) -> None:
    costs = {name: 1 - rate / own[name] for name, rate in repeatable.items()}
    print("repeatable costs " + ", ".join(f"{cost:.0%} on {name}" for name, cost in costs.items()))
    verdict = "should be the default" if max(costs.values()) <= MOST_REPEATABLE_COST else "should stay off"
    if DEVICE == "cuda":
        print(f"so on this GPU it {verdict} (limit: {MOST_REPEATABLE_COST:.0%})", flush=True)


def save_model(shape: str, folder: str) -> tuple[int, int]:
    """The weights in the layers, and in the output matrix."""
    kind, tied, sizes = SHAPES[shape]
    fields = dict(zip(_SIZES, sizes, strict=True))
    config = AutoConfig.for_model(kind, **fields, tie_word_embeddings=tied, max_position_embeddings=8192)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE))
    model.save_pretrained(Path(folder), max_shard_size="4GB")
    return sum(each.numel() for each in model.model.layers.parameters()), model.lm_head.weight.numel()


def freeing(work: Callable[..., Any], *arguments: Any) -> Any:
    result = work(*arguments)
    gc.collect()
    torch.cuda.empty_cache()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=[*SHAPES, *gpu_experts.SHAPES], default=list(SHAPES)[:2]
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every length")
    parser.add_argument("--quantize", choices=["int8", "fp8", "int4"])
    parser.add_argument("--kv-cache-dtype", choices=["fp8"])
    parser.add_argument("--workloads", nargs="+", choices=list(ALL_WORKLOADS), help="for those two flags")
    args = parser.parse_args()
    settings = {name: value for name in ("quantize", "kv_cache_dtype") if (value := getattr(args, name))}
    if args.workloads and not settings:
        parser.error("--workloads needs --quantize or --kv-cache-dtype")
    if settings and not set(args.shapes) <= set(SHAPES):
        parser.error(f"--quantize and --kv-cache-dtype take the shapes {', '.join(SHAPES)}")
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    bandwidth, flops = freeing(ceilings)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU"
    print(f"{card}: {bandwidth / 1e9:,.0f} GB/s read, {flops / 1e12:,.1f} TFLOP/s in {DTYPE}")

    for shape in args.shapes:
        if shape in gpu_experts.SHAPES:
            freeing(gpu_experts.run, shape, args.scale, DEVICE, DTYPE, bandwidth, flops)
            continue
        tokens = Tokens(SHAPES[shape][2][0], args.scale)
        if settings:
            compare_settings(shape, tokens, tuple(args.workloads or ("solo", "batch", "prefill")), settings)
            continue
        with tempfile.TemporaryDirectory() as folder:
            in_layers, in_head = freeing(save_model, shape, folder)
            own, repeatable = (freeing(ours, folder, tokens, each) for each in (False, True))
            rates = {"headrace": own, "headrace --repeatable": repeatable} | freeing(peers, folder, tokens)
        print_rates(shape, tuple(WORKLOADS), rates)
        read = own["solo"] * (in_layers + in_head) * getattr(torch, DTYPE).itemsize
        print(f"solo reads {read / 1e9:,.0f} GB/s, {read / bandwidth:.0%} of the bandwidth (8B target: 80%)")
        print(f"prefill is {own['prefill'] * 2 * in_layers / flops:.0%} of the matrix rate (60%)")
        print(f"saturated keeps the device {own['busy']:.1%} busy (95%)")
        if peer := rates.get("continuous batching"):
            print(f"batch is {own['batch'] / peer['batch']:.2f}× continuous batching (1.5×)")
        print_verdict(own, repeatable)


if __name__ == "__main__":
    main()
