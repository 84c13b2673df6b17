"""Random models that are small enough to build and run in milliseconds."""

from pathlib import Path

TINY_LLAMA = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_ADDING_ONE = ("gemma", "qwen3_next", "qwen3_5")  # to the weights of their norms


def save_tiny_model(
    folder: Path, kind: str = "llama", seed: int = 0, max_shard_size: str = "1GB", dtype="float32", **config
) -> Path:
    """Saves a random model, without a tokenizer. `config` overrides `TINY_LLAMA`.

    With a `vision_config` among them, `kind` is a vision-language model and the others are its text half's.

    transformers' own initialization gives nearly flat logits and attention, norms of one and biases of
    zero, which would hide most mistakes. Here every layer matters, and logits have a spread of about 2.
    """
    # Imported here, so that tests without a model do not wait for torch.
    import torch
    from transformers import AutoConfig

    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = TINY_LLAMA | ids | config
    if vision := config.pop("vision_config", None):
        config = {
            "text_config": config,
            "vision_config": vision,
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
    described = AutoConfig.for_model(kind, **config)
    model = _auto_class(described).from_config(described)
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def randomize(model, seed: int = 0) -> None:
    import torch

    adds_one = model.config.model_type.startswith(_ADDING_ONE) and not model.config.model_type.startswith(
        "gemma4"
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.data = 0.3 * noise
        elif name.endswith("A_log"):  # some heads of a delta net remember hundreds of tokens
            parameter.data = torch.linspace(-6, 0, len(noise))
        elif parameter.dim() == 1:
            parameter.data = (not adds_one or name.endswith("linear_attn.norm.weight")) + 0.2 * noise
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1.2
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
        if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter.data *= 0.3  # its attention has no other scale
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn(buffer.shape, generator=generator)


def load_with_transformers(folder: Path):
    """In float32, with the eager attention, which alone applies a soft cap."""
    from transformers import AutoConfig

    kind = _auto_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
