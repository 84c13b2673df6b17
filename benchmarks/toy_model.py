"""Random models of two small layers, for measuring everything but the model."""

import shutil
from pathlib import Path
from typing import Any

from headrace.models.files import fetch_model

_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def save_toy_model(folder: Path) -> Path:
    """A SmolVLM."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    source = fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = AutoConfig.from_pretrained(source)
    config.text_config.update(_TEXT)
    config.vision_config.update(_VISION)
    return _save_random(AutoModelForImageTextToText.from_config(config), folder)


def save_byte_model(folder: Path) -> Path:
    """A Llama whose tokens are bytes, which loads in milliseconds."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir()
    save_byte_tokenizer(folder)
    ids = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256}
    return _save_random(
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **_TEXT, **ids)), folder
    )


def save_byte_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_random(model: Any, folder: Path) -> Path:
    """Its weights are large enough for every token to depend on the context."""
    import torch
    from transformers import logging

    logging.disable_progress_bar()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = 2 * noise / parameter[0].numel() ** 0.5
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
