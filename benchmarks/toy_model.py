"""A random SmolVLM of two small layers, for measuring everything but the model."""

import shutil
from pathlib import Path

from headrace.models.files import fetch_model

_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def save_toy_model(folder: Path) -> Path:
    """Its weights are large enough for every token to depend on the context."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, logging

    logging.disable_progress_bar()
    source = fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = AutoConfig.from_pretrained(source)
    config.text_config.update(_TEXT)
    config.vision_config.update(_VISION)
    model, generator = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = 2 * noise / parameter[0].numel() ** 0.5
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
