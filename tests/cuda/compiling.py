"""Compiles every kernel with no GPU, and prints what each uses. The passes run on shapes and launch nothing.

python -m tests.cuda.compiling ARCH [MODEL[/RANKS]...]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headrace.models.blank import build_blank
from headrace.models.config import read_config
from headrace.models.sharding import Shard
from headrace.ops import probe
from headrace.ops.cuda import hardware
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.table import SlotTable
from tests.cuda.real_shapes import MODELS, WITH_PREDICTION_HEADS

# The first has the shared memory of sm_86 and sm_89, which is less than an A100's.
GPUS = {80: hardware.Gpu(108, 99 << 10, False), 90: hardware.H100}
PRODUCTS = ("_linear", "_grouped_linear", "_router_logits")
# As (start, count) for each run: a prefill, decoding, and a mixed step with drafts.
BATCHES = ([(0, 2048)], [(0, 1)], [(8000, 1)] * 2, [(5, 1), (700, 3), (0, 77)])


class Usage(NamedTuple):
    kernel: str
    tile: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: str


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def blank_decoder(name, repeatable):
    model, _, num_ranks = name.partition("/")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        config = read_config(Path(folder))
    backend = CudaBackend("meta", "bfloat16", repeatable, 8192)
    return build_blank(config, Shard(0, int(num_ranks or 1)), model in WITH_PREDICTION_HEADS, 8192, backend)


def load(table, runs):
    return probe.load(table, [probe.Chunk([0] * count, start, range(512)) for start, count in runs])


def compile_model(name, repeatable, compiled, with_sampler):
    decoder = blank_decoder(name, repeatable)
    device, groups = decoder.backend.device, list(decoder.block_bytes)
    table = SlotTable(device, 256, 8192, len(decoder.head.weight), groups)
    passes = decoder.compile(dict.fromkeys(groups, 512), table)
    hot = list(filter(None, (passes.logits, passes.drafts)))
    for forward in hot:  # as a replica does at its start
        for shape in forward.shapes:
            forward.run(shape)
    counts = set()
    for runs in BATCHES:
        passes.hidden_states(batch := load(table, runs))
        for forward in hot:
            rows = forward(batch)
        if with_sampler:
            device.sample(rows, table, batch, num_top=5)
        counts.add(len(compiled))
    assert len(counts) == 1, f"{name}: a batch compiled a kernel, which would stall the streams"


def read_usage(kernel, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    sides = dict.fromkeys(PRODUCTS, ("COLUMNS", "ROWS", "STEP"))
    sides["_attend"] = ("LANES", "STEP", "KEY_SIZE")
    tile = "×".join(str(options[side]) for side in sides.get(kernel.name, ()))
    tile += f"+{options['VALUE_SIZE']}" if options.get("IS_LATENT") else ""
    tile += ", repeatable" if options.get("REPEATABLE") else ""
    found = [name for name in ("wgmma", "mma.sync", "cp.async") if name in kernel.asm["ptx"]]
    return Usage(kernel.name, tile, registers, stack, kernel.metadata.shared, " ".join(found))


def check(usage, architecture):
    assert usage.shared_bytes <= GPUS[architecture].shared_bytes, f"too much shared memory: {usage}"
    assert not usage.spilled_bytes, f"registers are spilled: {usage}"
    if usage.kernel in ("_attend", "_recur", *PRODUCTS):
        assert "cp.async" in usage.instructions, f"loads are not pipelined: {usage}"
    if usage.kernel in PRODUCTS and architecture == 90:
        assert usage.instructions == "wgmma cp.async", f"another matrix instruction: {usage}"


def main():
    architecture, compiled, run = int(sys.argv[1]), {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel, options
        if options.get("REPEATABLE"):
            layer = (options[name] for name in ("KV_HEADS", "GROUP", "KEY_SIZE", "IS_CAPPED", "HIDES_FIRST"))
            repeatable[*layer, arguments[-1]].add(kernel.hash)  # the last is the window

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    hardware.describe = lambda device: GPUS[architecture]
    for number, name in enumerate(sys.argv[2:] or MODELS):
        repeatable = defaultdict(set)
        compile_model(name, False, compiled, with_sampler=number == 0)
        compile_model(name, True, compiled, with_sampler=False)
        assert {len(each) for each in repeatable.values()} == {1}, (
            f"{name}: a layer has two repeatable attentions"
        )
    usages = sorted({read_usage(*each) for each in compiled.values()})
    for row in (Usage._fields, *usages):
        print(*row, sep=" | ")
    for usage in usages:
        check(usage, architecture)


if __name__ == "__main__":
    main()
