"""Tiny quantized checkpoints, each written by its format's reference implementation. See `write.py`."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.engine.driving import random_ids

FOLDER = Path(__file__).parent
NAMES = sorted(file.parent.name for file in FOLDER.glob("*/expected.safetensors"))
VOCAB_SIZE = 64
PROMPT = random_ids(20, vocab_size=VOCAB_SIZE)
TOWER_MATRIX = "blocks.0.attn.qkv.weight"


def expected(name):
    return load_file(FOLDER / name / "expected.safetensors")


def changed(name, folder, tensors=lambda tensors: {}, **fields):
    """A copy, with other `fields` in its quantization config. `tensors` gives others, or None for none."""
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    stored = load_file(FOLDER / name / "model.safetensors")
    kept = {
        name: each.contiguous().clone()
        for name, each in (stored | tensors(stored)).items()
        if each is not None
    }
    save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if fields:
        config["quantization_config"] = config.get("quantization_config", {}) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder
