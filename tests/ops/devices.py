"""The devices that run on a CPU: the torch one, and each variant of the native one."""

from functools import cache

from headrace.ops.cpu import native
from headrace.ops.cpu.backend import CpuBackend
from headrace.ops.torch_device import TorchDevice

VARIANTS = list(native.runnable_variants())


@cache
def open_device(name):
    if name == "reference":
        return TorchDevice("cpu")
    return CpuBackend(name, "auto", num_threads=2, max_rows=1).device
