import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for this GPU")
@pytest.mark.parametrize(
    ("architecture", "models"), [("80", "qwen3-0.6b gemma-2-9b"), ("90", "llama-3.1-8b phi-3-mini")]
)
def test_every_kernel_compiles_once_for_any_batch(architecture, models):
    command = [sys.executable, "-m", "tests.cuda.compiling", architecture, *models.split()]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout == "_add_splits _fold_splits _gate _linear _norm _race _rotate_and_store\n"
