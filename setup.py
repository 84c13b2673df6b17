"""Builds the CPU kernels, once per instruction set. Everything else is in pyproject.toml."""

import copy
import platform
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCE = "headrace/ops/cpu/csrc"
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    "-ffp-contract=off",  # repeatable results: see vector.h
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-Wno-psabi",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512_BW = [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl"))]
AVX512 = [*AVX512_BW, "-mavx512vnni"]
AMX = ["-mamx-tile", "-mamx-int8"]  # added to avx512_bf16, which saves a build
ARM = ["-fno-schedule-insns"]  # or GCC moves loads ahead until the tiles' sums spill
BY_MACHINE = {
    "x86_64": {
        "avx2": AVX2,
        "avx512_bw": AVX512_BW,
        "avx512": AVX512,
        "avx512_bf16": [*AVX512, "-mavx512bf16"],
    },
    "aarch64": {"portable": ARM, "arm_dotprod": [*ARM, "-march=armv8.2-a+dotprod"]},
}
VARIANTS: dict[str, list[str]] = {"portable": [], **BY_MACHINE.get(platform.machine(), {})}


class BuildApart(build_ext):
    """Builds the variants side by side. They share a source, so each needs a folder for its object file."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or True
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = f"{self.build_temp}/{ext.name}"
        if ext.name.endswith("_avx512_bf16") and own.knows_amx():
            ext.extra_compile_args = [*ext.extra_compile_args, *AMX]
        build_ext.build_extension(own, ext)

    def knows_amx(self) -> bool:
        """Whether both the compiler and its assembler do."""
        with TemporaryDirectory() as folder:
            source = Path(folder, "amx.cpp")
            source.write_text('void release() { asm("tilerelease"); }\n')
            try:
                self.compiler.compile([str(source)], output_dir=folder, extra_postargs=AMX)
            except CCompilerError:
                return False
        return True


setup(
    cmdclass={"build_ext": BuildApart},
    ext_modules=[
        Extension(
            f"headrace.ops.cpu._{name}",
            sources=[f"{SOURCE}/library.cpp"],
            depends=sorted(glob(f"{SOURCE}/*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,  # without a compiler, Headrace runs on the reference back end
        )
        for name, flags in VARIANTS.items()
    ],
)
