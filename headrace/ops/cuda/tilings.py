"""The sizes of attention's tiles. Larger ones than these spill registers, or do not fit shared memory."""

from typing import NamedTuple

from headrace.ops.cuda.hardware import Gpu


class Tiling(NamedTuple):
    lanes: int
    step: int  # positions at a time
    num_warps: int
    num_stages: int  # the block table's load takes half of them
    halves_values: bool = False  # two programs compute the same scores, and each sums half of the values


def choose_tilings(
    group: int, width: int, itemsize: int, is_latent: bool, is_fp8: bool, gpu: Gpu, repeatable: bool
) -> tuple[Tiling, Tiling]:
    """For short runs, and for long runs. `group` query heads share a KV head of at most `width` numbers."""
    head_bytes, has_wgmma = width * itemsize, gpu.has_wgmma and itemsize == 2
    if head_bytes <= 256 and gpu.has_wgmma:
        short, long, both = Tiling(16, 64, 4, 5), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)
    elif head_bytes <= 256:
        short, long, both = Tiling(16, 64, 4, 5), Tiling(128, 32, 8, 5), Tiling(32, 32, 4, 5)
    elif head_bytes == 512:
        short = both = Tiling(16, 32, 4, 5)
        long = Tiling(128, 32, 8, 3) if has_wgmma else Tiling(32, 32, 8, 3)
    elif head_bytes == 1024 and has_wgmma:
        short, both = Tiling(16, 64 if is_latent else 32, 8, 5), Tiling(16, 32, 8, 5)
        long = Tiling(128, 16 if is_fp8 else 32, 8, 3, halves_values=True)
    else:
        short = long = both = Tiling(16, 16, 8, 5)
    if repeatable:
        return both, both
    # Each program that shares a group reads the keys again, so a large group decodes on the wider tile.
    return (long if group > 2 * short.lanes else short), long
