"""The sizes of attention's tiles. Larger ones than these spill registers, or do not fit shared memory."""

from typing import NamedTuple

import triton

from headrace.ops.cuda.hardware import Gpu


class Tiling(NamedTuple):
    lanes: int
    step: int  # positions at a time
    num_warps: int
    num_stages: int  # the block table's load takes half of them


def choose_tilings(
    group: int, head_bytes: int, is_latent: bool, gpu: Gpu, repeatable: bool
) -> tuple[Tiling, Tiling]:
    """For short runs, and for long runs. `group` query heads share a KV head."""
    if head_bytes > 512:
        short, long, both = Tiling(16, 16, 8, 3), Tiling(16, 16, 8, 3), Tiling(16, 16, 8, 3)
    elif head_bytes > 256:
        short, long, both = Tiling(16, 32, 4, 5), Tiling(32, 32, 8, 3), Tiling(16, 32, 4, 5)
    elif gpu.has_wgmma:
        short, long, both = Tiling(16, 64, 4, 5), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)
    else:
        short, long, both = Tiling(16, 64, 4, 5), Tiling(128, 32, 8, 5), Tiling(32, 32, 4, 5)
    if repeatable:
        return both, both
    # Each program that shares a group reads the keys again, so a large group decodes on the wider tile.
    return (long if triton.next_power_of_2(group) > 2 * short.lanes else short), long
