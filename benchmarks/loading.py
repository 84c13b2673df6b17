"""Measures the time and the memory that loading takes, on random weights of a model's shape in each format.

It runs on Linux, and counts all of the process's resident pages, those of mapped files too.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import options, report
from headrace.engine.config import EngineConfig
from headrace.models.files import fetch_model, read_json, weight_files
from headrace.models.loading import check_model, load_model

Tensors = dict[str, torch.Tensor]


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


FORMATS: dict[str, tuple[dict[str, object], Callable[[int, int], Tensors]]] = {
    "fp8": ({"quant_method": "fp8"}, fp8),
    "awq": ({"quant_method": "awq"}, awq),
    "gptq": ({"quant_method": "gptq", "sym": False}, gptq),
    "gptq-act-order": ({"quant_method": "gptq", "sym": False}, partial(gptq, act_order=True)),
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


def measure(folder: Path, threads: int) -> list[str]:
    config = EngineConfig(threads=threads, max_model_len=512)
    check_model(folder, config)  # for its imports
    before, start, cpu_start = memory()["VmRSS"], time.perf_counter(), time.process_time()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    model = load_model(folder, config)
    times, after = (time.perf_counter() - start, time.process_time() - cpu_start), memory()
    ratios = ((after[name] - before) / model.weight_bytes for name in ("VmRSS", "VmHWM"))
    return [f"{model.weight_bytes / 1e6:,.0f}", *(f"{each:.2f}" for each in (*ratios, *times))]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a plain, dense one")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=options.positive(int), default=1)
    args = parser.parse_args()
    source, rows = fetch_model(args.model), []
    for format in args.formats:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            write(source, Path(folder), format)
            rows.append([format, *fresh.submit(measure, Path(folder), args.threads).result()])
    print(
        report.table(["Format", "File, MB", "Resident / file", "Peak / file", "Seconds", "CPU seconds"], rows)
    )
    return 0


if __name__ == "__main__":
    options.run_main(main)
