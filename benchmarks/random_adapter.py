"""Writes a LoRA adapter of random numbers for every linear layer of a dense model, in PEFT's format."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from headrace.models.checkpoint import Checkpoint
from headrace.models.files import read_json
from headrace.models.lora.files import CONFIG, WEIGHTS

_MODULES = [f"self_attn.{each}_proj" for each in "qkvo"] + [
    f"mlp.{each}_proj" for each in ("gate", "up", "down")
]


def write_random_adapter(model: Path, folder: Path, rank: int, seed: int) -> Path:
    checkpoint, generator, tensors = Checkpoint(model), torch.Generator().manual_seed(seed), {}
    for layer in range(read_json(model / "config.json")["num_hidden_layers"]):
        for name in (f"model.layers.{layer}.{module}" for module in _MODULES):
            outputs, inputs = checkpoint.shape(f"{name}.weight") or ()
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = 0.02 * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values
    folder.mkdir(parents=True)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder
