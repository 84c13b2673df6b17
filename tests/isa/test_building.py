"""What setup.py builds for this machine, and which of it the CPU is offered."""

import ctypes
import platform
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest

from headrace.ops.cpu import native
from headrace.setting_types import CpuVariant
from tests.isa import builds

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)
# What each variant needs beyond the one before it, as /proc/cpuinfo names it.
FEATURES = {
    "portable": set(),
    "avx2": {"avx2", "fma"},
    "avx512_bw": {"avx512bw", "avx512dq", "avx512vl"},
    "avx512": {"avx512_vnni"},
    "avx512_bf16": {"avx512_bf16"},
    "amx": {"amx_tile", "amx_int8"},
}
OLD_COMPILER = '#!/bin/sh\ncase "$*" in *-mamx*) exit 1;; esac\nexec g++ "$@"\n'
# Only the one library, and unoptimized, which is quicker.
BUILD_ONE = """
import runpy, setuptools
def setup(ext_modules, setup=setuptools.setup, **rest):
    ext_modules[-1].extra_compile_args.append("-O0")
    setup(ext_modules=ext_modules[-1:], **rest)
setuptools.setup = setup
runpy.run_path("setup.py")
"""


def test_the_setting_names_every_variant():
    assert get_args(CpuVariant) == ("auto", *native.VARIANTS)


@on_x86_linux
def test_detection_agrees_with_linux():
    if not (spec := find_spec("headrace.ops.cpu._portable")):
        pytest.skip("the cpu back end was not built")
    library, flags = ctypes.CDLL(spec.origin), set(Path("/proc/cpuinfo").read_text().split())
    needed = set()
    for variant, features in FEATURES.items():
        needed |= features
        assert library.headrace_cpu_runs(variant.encode()) == (needed <= flags), variant


@on_x86_linux
@pytest.mark.slow
@pytest.mark.parametrize("knows_amx", [True, False])
def test_tiles_are_built_where_the_compiler_knows_them(knows_amx, tmp_path, monkeypatch):
    if not knows_amx:
        (compiler := tmp_path / "old-g++").write_text(OLD_COMPILER)
        compiler.chmod(0o755)
        monkeypatch.setenv("CC", str(compiler))
        monkeypatch.setenv("CXX", str(compiler))
    folders = ["--build-lib", tmp_path, "--build-temp", tmp_path]
    subprocess.run([sys.executable, "-c", BUILD_ONE, "build_ext", *folders], cwd=builds.ROOT, check=True)

    [library] = tmp_path.rglob("_avx512_bf16.*.so")
    code = subprocess.run(["objdump", "-d", library], capture_output=True, text=True, check=True).stdout
    assert "vdpbf16ps" in code
    for instruction in ("ldtilecfg", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud", "tilerelease"):
        assert (instruction in code) == knows_amx
