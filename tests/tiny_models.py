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


def save_tiny_model(
    folder: Path, kind: str = "llama", seed: int = 0, max_shard_size: str = "1GB", dtype="float32", **config
) -> Path:
    """Saves a random model, without a tokenizer. `config` overrides `TINY_LLAMA`.

    transformers' own initialization gives nearly flat logits and attention, norms of one and biases of
    zero, which would hide most mistakes. Here every layer matters, and logits have a spread of about 2.
    """
    # Imported here, so that tests without a model do not wait for torch.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY_LLAMA | ids | config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.data = 0.3 * noise
        elif parameter.dim() == 1:
            parameter.data = (not kind.startswith("gemma")) + 0.2 * noise  # Gemma's norms add the one
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1.2
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder
