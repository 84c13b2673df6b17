"""LoRA adapters that PEFT itself makes and saves, and what PEFT computes with them."""

import warnings
from pathlib import Path

import torch

from tests.tiny_models import load_with_transformers


def save_adapter(model: Path, folder: Path, seed: int = 0, strength: float = 0.3, **config):
    """Of every linear layer, unless `config` says otherwise. Returns PEFT's model."""
    from peft import LoraConfig, get_peft_model

    config = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | config
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(load_with_transformers(model), LoraConfig(**config)).eval()
        for name, parameter in adapted.named_parameters():
            if "lora_" in name and "visual" not in name:  # a new adapter changes nothing
                size = parameter.shape[1] if ".lora_A." in name else config["r"] / strength**2
                parameter.data = torch.randn(parameter.shape, generator=generator) / size**0.5
        adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def logits_of(model, token_ids):
    return model(input_ids=torch.tensor([token_ids])).logits[0]


def logprobs_of(model, prompt, output):
    """Of each token of the output."""
    logprobs = logits_of(model, prompt + output)[len(prompt) - 1 : -1].log_softmax(1)
    return logprobs[range(len(output)), output].tolist()


def install(runner, folder: Path, number: int) -> None:
    runner.adapters.start_reading("adapter", folder)
    if error := runner.adapters.finish_reading("adapter"):
        raise error
    while not runner.adapters.write("adapter", number):
        pass
