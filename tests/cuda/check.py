"""Checks the cuda back end: python tests/cuda/check.py [PYTEST ARGUMENTS]

It needs only torch, Triton, transformers and pytest, and no network. With a GPU it also runs the benchmark.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
FP8 = ["--quantize", "fp8", "--kv-cache-dtype", "fp8", "--workloads", "solo", "offline"]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    ).returncode


options = ["-c", os.devnull, "--rootdir=.", "--confcutdir=tests/cuda", "--import-mode=importlib", "-q"]
options += ["--override-ini=markers=slow"]
status = python("-m", "pytest", *options, "tests/cuda", *sys.argv[1:])
if torch.cuda.is_available():
    status |= python("-m", "benchmarks.gpu")
    status |= python("-m", "benchmarks.gpu", "--shapes", "llama-3.1-8b", "--quantize", "int4")
    if torch.cuda.get_device_properties().total_memory >= 78e9:
        status |= python("-m", "benchmarks.gpu", "--shapes", "qwen3-30b-a3b")
        status |= python("-m", "benchmarks.gpu", "--shapes", "llama-3.1-8b", *FP8)
else:
    status |= python("-m", "benchmarks.gpu", "--shapes", "toy", "toy-experts", "--scale", "0.01")
    status |= python("-m", "benchmarks.gpu", "--shapes", "toy", "--scale", "0.002", *FP8)
    print("There is no GPU here: the kernels ran in Triton's interpreter, and those rates mean nothing.")
sys.exit(status)
