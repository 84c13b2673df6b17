"""Measures each format's loading and one stream's use of the memory bandwidth, on random weights.

It runs the cpu back end on Linux, and counts all resident pages, those of mapped files too.
"""

import argparse
import json
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import machine, options, report
from headrace.engine.config import EngineConfig
from headrace.engine.runner import Runner
from headrace.models.config import read_config
from headrace.models.files import fetch_model, read_json, weight_files
from headrace.models.loading import check_model
from headrace.ops import probe
from headrace.protocol.blocks import BLOCK_SIZE

Tensors = dict[str, torch.Tensor]
CONTEXT, NUM_STEPS = 64, 40


def random_bytes(dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
    """The rows are alike, which is quicker to make. No byte is NaN as FP8."""
    return torch.randint(127, (columns * dtype.itemsize,), dtype=torch.uint8).repeat(rows, 1).view(dtype)


def fp8(outputs: int, inputs: int) -> Tensors:
    scales = torch.rand(-(-outputs // 128), -(-inputs // 128))
    return {"weight": random_bytes(torch.float8_e4m3fn, outputs, inputs), "weight_scale_inv": scales}


def awq(outputs: int, inputs: int) -> Tensors:
    groups = -(-inputs // 128)
    return {
        "qweight": random_bytes(torch.int32, inputs, outputs // 8),
        "qzeros": random_bytes(torch.int32, groups, outputs // 8),
        "scales": torch.rand(groups, outputs).half(),
    }


def gptq(outputs: int, inputs: int, act_order: bool = False) -> Tensors:
    order = torch.randperm(inputs, generator=torch.Generator()) if act_order else torch.arange(inputs)
    words = random_bytes(torch.int32, inputs // 8, outputs)
    return awq(outputs, inputs) | {"qweight": words, "g_idx": (order // 128).int()}


def nvfp4(outputs: int, inputs: int) -> Tensors:
    return {
        "weight": random_bytes(torch.uint8, outputs, inputs // 2),
        "weight_scale": random_bytes(torch.float8_e4m3fn, outputs, inputs // 16),
        "weight_scale_2": torch.tensor(0.01),
    }


def w8a8(outputs: int, inputs: int) -> Tensors:
    return {"weight": random_bytes(torch.int8, outputs, inputs), "weight_scale": torch.rand(outputs, 1)}


def mxfp4(outputs: int, inputs: int) -> Tensors:
    exponents = torch.full((outputs, inputs // 32), 120, dtype=torch.uint8)
    return {"weight_packed": random_bytes(torch.uint8, outputs, inputs // 2), "weight_scale": exponents}


def compressed(format: str, **weights: object) -> dict[str, object]:
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


FORMATS: dict[str, tuple[dict[str, object], Callable[[int, int], Tensors]]] = {
    "fp8": ({"quant_method": "fp8"}, fp8),
    "w8a8": (compressed("int-quantized", type="int", num_bits=8, strategy="channel"), w8a8),
    "awq": ({"quant_method": "awq"}, awq),
    "gptq": ({"quant_method": "gptq", "sym": False}, gptq),
    "gptq-act-order": ({"quant_method": "gptq", "sym": False}, partial(gptq, act_order=True)),
    "mxfp4": (compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32), mxfp4),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
}


def write(source: Path, folder: Path, format: str) -> None:
    fields, make = FORMATS[format]
    tensors: Tensors = {}
    for path in weight_files(source):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                if name.endswith("_proj.weight"):
                    parts = make(*file.get_slice(name).get_shape())
                    tensors |= {name.removesuffix("weight") + role: each for role, each in parts.items()}
                else:
                    tensors[name] = file.get_tensor(name)
    save_file(tensors, folder / "model.safetensors")
    config = read_json(source / "config.json") | {"quantization_config": fields}
    (folder / "config.json").write_text(json.dumps(config))


def memory() -> dict[str, int]:
    found = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {name: 1024 * int(size) for name, size in found}


def step_seconds(runner: Runner) -> float:
    chunk, seconds = probe.Chunk([1], CONTEXT - 1, range(CONTEXT // BLOCK_SIZE)), []
    for _ in range(NUM_STEPS):
        start = time.perf_counter()
        probe.run(runner.logits, runner.table, [chunk])
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def step_bytes(folder: Path, file_bytes: int) -> int:
    """A step reads no embedding, and the bfloat16 head in 12 bits a weight."""
    config = read_config(folder)
    head = int(config.vocab_size * config.hidden_size)
    return file_bytes - 2 * head * (1 if config.tie_word_embeddings else 2) + head * 12 // 8


def measure(folder: Path) -> list[str]:
    config = EngineConfig(backend="cpu", dtype="int16", kv_cache_tokens=CONTEXT, max_num_seqs=1)
    check_model(folder, config)  # for its imports
    before, start = memory()["VmRSS"], time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    runner = Runner(folder, config)
    seconds, after, size = time.perf_counter() - start, memory(), runner.model.weight_bytes
    ratios = (f"{(after[name] - before) / size:.2f}" for name in ("VmRSS", "VmHWM"))
    rate = step_bytes(folder, size) / step_seconds(runner) / 1e9
    ceiling = machine.describe()["read_gb_s"]  # each time, since it varies on a shared machine
    return [
        f"{size / 1e6:,.0f}",
        *ratios,
        f"{seconds:.1f}",
        f"{rate:.1f}",
        f"{ceiling}",
        f"{rate / ceiling:.0%}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="dense, in bfloat16")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    source, rows = fetch_model(args.model), []
    for format in args.formats:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            write(source, Path(folder), format)
            os.sync()  # or writing the file out would slow the steps
            rows.append([format, *fresh.submit(measure, Path(folder)).result()])
    columns = ["Format", "File, MB", "Resident / file", "Peak / file", "Load, s", "GB/s", "Ceiling", "Share"]
    print(report.table(columns, rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
