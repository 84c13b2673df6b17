"""Compiles every kernel with no GPU: the back end runs on shapes alone, and launches nothing.

python -m tests.cuda.compiling ARCH [MODEL...]
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from headrace.models.decoder import Decoder, Layer
from headrace.ops.batch import Batch
from headrace.ops.cuda.backend import CudaBackend
from headrace.ops.cuda.sampling import draw
from headrace.ops.interface import Geometry, Heads
from headrace.ops.sampling import Draw

# The geometry, the MLP's width, the vocabulary, and whether heads and branches have norms.
MODELS = {
    "llama-3.1-8b": (Geometry(4096, 32, 8, 128, 1e-5, 0.09), 14336, 128256, False),
    "qwen3-0.6b": (Geometry(1024, 16, 8, 128, 1e-6, 0.09), 3072, 151936, True),
    "gemma-2-9b": (Geometry(3584, 16, 8, 256, 1e-6, 0.06, 60, True, 50, 30), 14336, 256000, True),
    "phi-3-mini": (Geometry(3072, 32, 32, 96, 1e-5, 0.1), 8192, 32064, False),
}
MOST_SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # the first holds on sm_86 and sm_89 too


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def run_passes(geometry, inner, vocab_size, has_norms):
    """Yields after a prefill, and after batches of other sizes."""

    def blank(*shape):
        return torch.empty(shape, device="meta")

    backend, hidden, size = (
        CudaBackend(geometry, "meta", "bfloat16", True, (2, 8192)),
        geometry.hidden_size,
        geometry.head_size,
    )
    norm, qkv = backend.load_norm(blank(hidden)), (geometry.num_heads + 2 * geometry.num_kv_heads) * size
    heads = Heads(blank(8192, size), 4096, backend.load_norm(blank(2 * size)) if has_norms else None)
    shapes = (
        (qkv, hidden),
        (hidden, geometry.num_heads * size),
        (2 * inner, hidden),
        (hidden, inner),
        (vocab_size, hidden),
    )
    qkv, out, gate_up, down, table = (backend.load_matrix(blank(*shape)) for shape in shapes)
    branch = norm if has_norms else None
    layer = Layer(norm, qkv, heads, out, branch, norm, gate_up, down, branch)
    forward, _ = Decoder(backend, table, [layer], norm, table).compile(512)
    for runs in ([(0, 2048)], [(0, 1)], [(8000, 1)] * 2, [(5, 1), (700, 3), (0, 77)]):
        batch = Batch()
        for start, count in runs:
            batch.add([0] * count, start, range(512))
        draw(forward(batch), [Draw(1, 1.0, 0.9)] * len(runs))
        yield


def main():
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    for name in sys.argv[2:] or MODELS:
        counts = {len(compiled) for _ in run_passes(*MODELS[name])}
        assert len(counts) == 1, f"{name}: the batch chose another kernel, which may sum in another order"
    for kernel in compiled.values():
        assert kernel.asm["cubin"] and kernel.metadata.shared <= MOST_SHARED_BYTES[int(sys.argv[1])], (
            kernel.name
        )
    print(*sorted({kernel.name for kernel in compiled.values()}))


if __name__ == "__main__":
    main()
