"""Compiles every kernel with no GPU, and prints what each uses. The passes run on shapes and launch nothing.

python -m tests.cuda.compiling ARCH [MODEL[/RANKS][:FORMAT][+kv-fp8][+lora] | LAYOUT]...

FORMAT is a value of --quantize, or a LAYOUT of tests/ops/quantized.py. By itself, that compiles its products.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headrace.models.blank import build_blank
from headrace.models.config import read_config
from headrace.models.formats.rounding import quantize
from headrace.models.lora.sites import Sites
from headrace.models.sharding import Shard
from headrace.ops import probe
from headrace.ops.cuda import experts, hardware, matmul, quantized_matmul, routing
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.norm import Rows
from headrace.ops.cuda.products import Products
from headrace.ops.parts import Activation, Expert, Router
from headrace.ops.quantized import Code
from headrace.ops.table import SlotTable
from tests.cuda.real_shapes import MODELS, WITH_PREDICTION_HEADS
from tests.ops.quantized import LAYOUTS, random_quantized

# The first has the shared memory of sm_86 and sm_89, which is less than an A100's.
GPUS = {80: hardware.Gpu(108, 99 << 10, False), 90: hardware.H100}
PRODUCTS = ("_linear", "_packed_linear", "_grouped_linear", "_router_logits")
# As (start, count) for each run: a prefill, decoding, and a mixed step with drafts.
BATCHES = ([(0, 2048)], [(0, 1)], [(8000, 1)] * 2, [(5, 1), (700, 3), (0, 77)])


class Usage(NamedTuple):
    kernel: str
    tile: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: str
    per_weight: str = ""  # a thread's instructions in the inner loop of a product with packed weights


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


class QuantizingBackend(CudaBackend):
    """Gives every matrix a format, and no values."""

    def __init__(self, format, vocab_size, *arguments):
        super().__init__(*arguments)
        self._format, self._vocab_size = format, vocab_size

    def _allocate(self, like, *count):
        if like.dim() == 2:
            outputs, inputs = like.shape
            if self._format in LAYOUTS:
                row = random_quantized(1, inputs, **LAYOUTS[self._format])
            else:
                row = quantize(torch.ones(1, inputs), self._format, outputs == self._vocab_size)
            like = row.map(lambda each: each if each is row.order else each.expand(outputs, *each.shape[1:]))
        return super()._allocate(like, *count)

    def _write(self, target, weight):
        pass


def blank_decoder(name, repeatable):
    name, has_adapters, _ = name.partition("+lora")
    name, fp8_cache, _ = name.partition("+kv-fp8")
    name, _, format = name.partition(":")
    model, _, num_ranks = name.partition("/")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        config = read_config(Path(folder))
    settings = "meta", "bfloat16", repeatable, 8192, bool(fp8_cache)
    backend = QuantizingBackend(format, config.vocab_size, *settings) if format else CudaBackend(*settings)
    shard, sites = Shard(0, int(num_ranks or 1)), Sites(64) if has_adapters else None
    return build_blank(config, shard, model in WITH_PREDICTION_HEADS, 8192, backend, sites)


def load(table, runs):
    return probe.load(table, [probe.Chunk([0] * count, start, range(512)) for start, count in runs])


def compile_model(name, repeatable, compiled, with_sampler):
    decoder = blank_decoder(name, repeatable)
    device, groups = decoder.backend.device, list(decoder.block_bytes)
    adapter_words = decoder.sites.most_bytes(torch.bfloat16) // 4 if decoder.sites else 1
    table = SlotTable(device, 256, 8192, len(decoder.head.weight), groups, (16, adapter_words))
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


def compile_layout(name):
    """The narrowest and the widest tile, with splits and without. 2880 inputs fill no whole step."""
    backend = QuantizingBackend(name, 0, "meta", "bfloat16", False, 8192)
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    matrix = backend.load_matrix(empty(4096, 4096))
    weights = backend.load_experts(1, lambda _: Expert(empty(1536, 2880), empty(2880, 768)))
    router, num_live = Router(empty(2880).float(), 1, 1), backend.device.zeros(1)
    quantized_matmul.embed(matrix.weight, num_live, 1, torch.bfloat16)
    for num_rows in (1, 2048):
        Products(True, True).linear(Rows(empty(num_rows, 4096)), None, matrix)
        choices = routing.route(x := empty(num_rows, 2880), router, num_live, True)
        tile = experts.choose_tile(choices, x.dtype, matmul.all_tiles(x.dtype))
        experts.mix(x, choices, weights, Activation.SILU, tile, rounds_inputs=True)


def dump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        program = Path(triton.knobs.nvidia.cuobjdump.path)
        options = {"env": {"PATH": str(program.parent)}, "capture_output": True, "text": True, "check": True}
        return subprocess.run([program, option, file.name], **options).stdout


def read_inner_loop(kernel, step):
    """The names of its instructions. None if it is unrolled, or has no `wgmma`."""
    pattern = r"/\*([0-9a-f]+)\*/ +(?:@\S+ )?([\w.]+).*?(?:0x([0-9a-f]+))? ?;"
    lines = re.findall(pattern, dump(kernel, "-sass"))
    loops = (
        [name for at, name, _ in lines if int(start, 16) <= int(at, 16) <= int(end, 16)]
        for end, name, start in lines
        if name.startswith("BRA") and start
    )
    steps = (loop for loop in loops if 0 < sum("GMMA" in name for name in loop) <= step // 16)
    return min(steps, key=len, default=None)


def read_usage(kernel, options):
    report = dump(kernel, "--dump-resource-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    sides = dict.fromkeys(PRODUCTS, ("COLUMNS", "ROWS", "STEP"))
    sides["_attend"] = ("LANES", "STEP", "KEY_SIZE")
    tile = "×".join(str(options[side]) for side in sides.get(kernel.name, ()))
    tile += f"+{options['VALUE_SIZE']}" if options.get("IS_LATENT") else ""
    tile += ", repeatable" if options.get("REPEATABLE") else ""
    found = [name for name in ("wgmma", "mma.sync", "cp.async") if name in kernel.asm["ptx"]]
    per_weight = ""
    if kernel.name in PRODUCTS and options.get("FORMAT"):
        tile += f", {Code(options['FORMAT'].code).name}"
    if options.get("FORMAT") and "wgmma" in found and (loop := read_inner_loop(kernel, options["STEP"])):
        per_weight = f"{len(loop) * 32 * options['num_warps'] / options['COLUMNS'] / options['STEP']:.1f}"
        if sum(name.startswith("WARPGROUP.DEPBAR") for name in loop) > 2:
            found.append("serialized")  # the assembler waits after each `wgmma`
    return Usage(kernel.name, tile, registers, stack, kernel.metadata.shared, " ".join(found), per_weight)


def check(usage, architecture):
    assert usage.shared_bytes <= GPUS[architecture].shared_bytes, f"too much shared memory: {usage}"
    assert not usage.spilled_bytes, f"registers are spilled: {usage}"
    if usage.kernel in ("_attend", "_recur", *PRODUCTS):
        assert "cp.async" in usage.instructions, f"loads are not pipelined: {usage}"
    if usage.kernel in PRODUCTS and architecture == 90:
        assert usage.instructions == "wgmma cp.async", f"another matrix instruction: {usage}"


def scaled_mm(plain, *arguments, out, **options):
    """On shapes, torch has only the form without `out`."""
    return out.copy_(plain(*arguments, **options))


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
    torch._scaled_mm = partial(scaled_mm, torch._scaled_mm)
    hardware.describe = lambda device: GPUS[architecture]
    for number, name in enumerate(sys.argv[2:] or MODELS):
        if name in LAYOUTS:
            compile_layout(name)
            continue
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
