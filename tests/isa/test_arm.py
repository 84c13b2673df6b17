"""The two Arm variants, on an Arm CPU or under qemu-user."""

import pytest
import torch

from headrace.ops.cpu import native
from tests.isa import builds
from tests.isa.guest import GuestLibrary
from tests.ops.passes import native_model
from tests.ops.test_cpu_quantized import every_layout, mlp, random_rows, run

PATHS = native.runnable_variants()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("arm_dotprod" not in PATHS, reason="needs Arm's dot product, or make check-isa"),
]


@every_layout
def test_the_dot_product_changes_no_bit(layout):
    plain, dotprod = (run(native_model(mlp(layout), each), random_rows(11)) for each in builds.ARM_VARIANTS)
    assert torch.equal(plain, dotprod)


@pytest.mark.parametrize(("cpu", "others"), [("cortex-a72", []), ("neoverse-n1", ["arm_dotprod"])])
def test_a_cpu_is_offered_the_variants_that_it_runs(cpu, others):
    if not isinstance(native.open_library(PATHS["portable"]), GuestLibrary):
        pytest.skip("needs make check-isa")
    library = GuestLibrary(builds.build_guest(), PATHS["portable"], cpu)
    offered = [name for name in native.VARIANTS if library.headrace_cpu_runs(name.encode())]
    assert offered == ["portable", *others]
