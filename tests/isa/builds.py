"""Builds the kernels for the emulators, with setup.py's flags. Results are kept in build/isa, by content."""

import hashlib
import re
import runpy
import subprocess
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "headrace/ops/cpu/csrc"
ARM_COMPILER = "aarch64-linux-gnu-g++"
X86_VARIANTS = ("avx512_bw", "avx512", "avx512_bf16")
ARM_VARIANTS = ("portable", "arm_dotprod")
SHARED = ["-fPIC", "-shared"]

# vector.h spells these in assembly, which needs real registers of 512 bits.
ASSEMBLY = re.compile(r'asm\("(\w+) %1, %0, %0" : "\+v"\(sum\) : "vm?"\((.*)\)\);')
INTRINSICS = {"vpaddd": "_mm512_add_epi32", "vpaddw": "_mm512_add_epi16", "vpmaddwd": "_mm512_madd_epi16"}


@cache
def setup_names() -> dict[str, Any]:
    with mock.patch("setuptools.setup"):
        return runpy.run_path(str(ROOT / "setup.py"))


def build(command: list[str], files: dict[str, str]) -> Path:
    """Runs a compiler in a folder that holds only `files`."""
    folder = ROOT / "build/isa" / hashlib.sha256(repr((command, files)).encode()).hexdigest()[:16]
    if not (folder / "output").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        subprocess.run([*command, "-o", "partial"], cwd=folder, check=True)
        (folder / "partial").rename(folder / "output")
    return folder / "output"


def read(*paths: Path) -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(paths)}


def build_arm(variant: str) -> Path:
    flags = setup_names()["FLAGS"] + setup_names()["BY_MACHINE"]["aarch64"][variant]
    return build([ARM_COMPILER, *flags, *SHARED, "library.cpp"], read(*SOURCE.iterdir()))


def build_guest() -> Path:
    return build([ARM_COMPILER, "-std=c++17", "-O2", "-rdynamic", "guest.cpp"], read(HERE / "guest.cpp"))


def x86_flags(variant: str) -> list[str]:
    names = setup_names()
    return names["BY_MACHINE"]["x86_64"][variant] + (names["AMX"] if variant == "avx512_bf16" else [])


def build_bare_machine() -> tuple[Path, Path]:
    """A ROM and a program for Bochs, with the real instructions."""
    files = read(*SOURCE.iterdir(), *(HERE / "bochs").iterdir())
    bare = ["g++", "-nostdlib", "-static", "-fno-exceptions", "-fno-stack-protector", "-Wl,--build-id=none"]
    rom = build([*bare, "-Wl,--oformat=binary,-Ttext=0,-e0", "rom.s"], files)
    trial = build([*bare, *setup_names()["FLAGS"], *x86_flags("avx512_bf16"), "-c", "trial.cpp"], files)
    linking = ["-std=c++17", "-T", "program.ld", "-Wl,--no-warn-rwx-segments"]
    program = build([*bare, *linking, "program.cpp", str(trial), "-lgcc"], files)
    subprocess.run(["objcopy", "--output-target=binary", program, program.with_name("image")], check=True)
    return rom, program.with_name("image")


def build_simde(variant: str) -> Path:
    names, flags = setup_names(), x86_flags(variant)
    features = [flag[2:].upper().replace("-", "_") for flag in flags if flag not in names["AVX2"]]
    files = read(*SOURCE.iterdir(), HERE / "avx512.h", HERE / "tiles.h")
    files["variant_macros.h"] = "".join(f"#define __{feature}__ 1\n" for feature in features)
    files["vector.h"] = ASSEMBLY.sub(
        lambda found: f"sum = (Ints){INTRINSICS[found[1]]}((__m512i)sum, (__m512i)({found[2]}));",
        files["vector.h"],
    )
    emulation = ["-O1", "-include", "tiles.h", "-include", "avx512.h", "-Wl,--wrap=syscall"]
    return build(["g++", *names["FLAGS"], *names["AVX2"], *emulation, *SHARED, "library.cpp"], files)
