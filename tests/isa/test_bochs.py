"""Real machine code on the CPUs of Bochs: detection, and AMX's products against those of AVX-512."""

import os
import re
import shutil
import subprocess

import pytest

from tests.isa import builds

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("bochs"), reason="needs Bochs 3")]

FINDINGS = ["avx2", "avx512_bw", "avx512", "avx512_bf16", "amx", "agreement"]
LAST_FINDING = {
    "corei7_haswell_4770": "avx2",
    "corei7_skylake_x": "avx512_bw",
    "corei7_icelake_u": "avx512",
    "sapphire_rapids": "agreement",
}
MACHINE = """
cpu: model={cpu}, reset_on_triple_fault=0
megs: 64
romimage: file={rom}
vgaromimage: file=vga.bin
optramimage1: file={program}, address=0x100000
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
log: bochs.log
panic: action=fatal
"""


@pytest.mark.parametrize("cpu", LAST_FINDING)
def test_each_cpu_gets_its_variants_and_tiles_agree_with_vectors(cpu, tmp_path):
    rom, program = builds.build_bare_machine()
    (tmp_path / "vga.bin").write_bytes(bytes(512))  # required, and never run
    (tmp_path / "bochsrc").write_text(MACHINE.format(cpu=cpu, rom=rom, program=program))
    bochs = subprocess.run(
        ["bochs", "-q", "-f", "bochsrc"],
        cwd=tmp_path,
        env=os.environ | {"TERM": "vt100"},
        input="continue\n",  # for a build that starts in its debugger
        capture_output=True,
        text=True,
        timeout=60,
    )
    if "cpu directive malformed" in bochs.stderr:
        pytest.skip(f"this Bochs has no {cpu}")
    expected = FINDINGS[: FINDINGS.index(LAST_FINDING[cpu]) + 1]
    assert re.findall(r"^found (\w+)", bochs.stdout, re.MULTILINE) == [*expected, "end"], bochs.stderr
