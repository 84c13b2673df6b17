"""Runs the kernels' tests under emulators: python -m tests.isa.check {x86,arm} [PYTEST ARGUMENTS]

The emulated variants take the place of those that were built for this CPU.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from headrace.ops.cpu import native
from tests.isa import builds
from tests.isa.guest import GuestLibrary

TESTS = ["tests/isa", "tests/ops", "tests/engine/test_repeatability.py"]
ARM_CPUS = {"portable": "cortex-a53", "arm_dotprod": "neoverse-n1"}  # the first has no dot product
TOO_SLOW_FOR_QEMU = "tests/engine/test_repeatability.py::test_on_smollm"  # a real model


def emulate_x86() -> None:
    with ThreadPoolExecutor(2) as pool:
        built = pool.map(builds.build_simde, builds.X86_VARIANTS)
        paths = dict(zip(builds.X86_VARIANTS, map(str, built), strict=True))
    native.runnable_variants = lambda: paths | {"amx": paths[native.AMX_LIBRARY]}


def emulate_arm() -> None:
    with ThreadPoolExecutor(2) as pool:
        paths = dict(zip(ARM_CPUS, map(str, pool.map(builds.build_arm, ARM_CPUS)), strict=True))
    cpus = {paths[variant]: cpu for variant, cpu in ARM_CPUS.items()}
    native.runnable_variants = lambda: paths
    native.open_library = cache(lambda path: GuestLibrary(builds.build_guest(), path, cpus[path]))


if __name__ == "__main__":
    machine, *arguments = sys.argv[1:]
    {"x86": emulate_x86, "arm": emulate_arm}[machine]()
    if machine == "arm":
        arguments += ["--deselect", TOO_SLOW_FOR_QEMU]
    sys.exit(pytest.main(["--override-ini", f"testpaths={' '.join(TESTS)}", *arguments]))
