"""Builds the CPU kernels, once per instruction set. Everything else is in pyproject.toml."""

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
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))]
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildInTurn(build_ext):
    """The variants share one object file, so a parallel build would link the wrong instructions."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildInTurn},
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
