"""Builds the CPU kernels, once per instruction set. Everything else is in pyproject.toml."""

import copy
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS |= {
        "avx2": AVX2,
        "avx512_bw": AVX512_BW,
        "avx512": AVX512,
        "avx512_bf16": [*AVX512, "-mavx512bf16"],
    }


class BuildApart(build_ext):
    """Builds the variants side by side. They share a source, so each needs a folder for its object file."""

    def build_extensions(self) -> None:
        self.parallel = self.parallel or True
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = f"{self.build_temp}/{ext.name}"
        build_ext.build_extension(own, ext)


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
