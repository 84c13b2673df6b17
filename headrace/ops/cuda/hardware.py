"""What the choice of tiles needs to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    num_multiprocessors: int
    shared_bytes: int  # that one program may have
    has_wgmma: bool  # its operands stay in shared memory, which leaves registers for larger tiles
    multiplies_fp8: bool = False


H100 = Gpu(132, 227 << 10, True, True)


@cache
def describe(device: torch.device) -> Gpu:
    """The interpreter stands in for an H100."""
    if device.type != "cuda":
        return H100
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = torch.cuda.get_device_capability(device)
    return Gpu(limits["multiprocessor_count"], limits["max_shared_mem"], major == 9, (major, minor) >= (8, 9))
