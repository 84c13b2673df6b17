import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda.real_shapes import MODELS
from tests.ops.quantized import LAYOUTS

ROOT = Path(__file__).parents[2]
FOR_PACKED_WEIGHTS = {"_packed_linear", "_packed_rows", "_round", "_reorder"}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for this GPU")


def compile_kernels(architecture, *models):
    """Their names. It fails if one is compiled late, spills registers or exceeds shared memory."""
    command = [sys.executable, "-m", "tests.cuda.compiling", architecture, *models]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {line.split()[0] for line in done.stdout.splitlines()[1:]}


def test_every_kernel_compiles_for_a_hybrid_with_experts_and_a_prediction_head():
    sources = "".join(file.read_text() for file in (ROOT / "headrace/ops/cuda").glob("*.py"))
    launched = set(re.findall(r"^ +(_[a-z_]+)\[.*\]\(", sources, re.MULTILINE))
    assert compile_kernels("90", "qwen3.5-35b-a3b+lora") == launched - {"_soft_cap"} - FOR_PACKED_WEIGHTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model"),
    [("90", model) for model in (*MODELS, "deepseek-v3/8")]
    + [("80", "qwen3-0.6b"), ("80", "gemma-4-26b-a4b")]
    + [("90", f"{model}+kv-fp8") for model in (*MODELS, "deepseek-v3/8")]
    + [("80", "qwen3-0.6b+kv-fp8"), ("80", "qwen3-0.6b+lora")]
    + [("90", f"{model}+lora") for model in ("llama-3.1-8b", "deepseek-v3/8")],
)
def test_the_kernels_of_a_published_model_fit_the_gpu(architecture, model):
    assert {"_attend", "_linear"} < compile_kernels(architecture, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model"),
    [("90", f"llama-3.1-8b:{method}") for method in ("fp8", "int4")]
    + [(architecture, layout) for architecture in ("90", "80") for layout in LAYOUTS],
)
def test_the_kernels_of_a_quantized_model_fit_the_gpu(architecture, model):
    expected = {"_packed_linear", "_packed_rows"}
    if "w8a8" in model or ("fp8" in model and architecture == "90"):
        expected.add("_round")
    if "act-order" in model:
        expected.add("_reorder")
    assert compile_kernels(architecture, model) & FOR_PACKED_WEIGHTS == expected
