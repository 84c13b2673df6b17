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


def save_tiny_llama(
    folder: Path, seed: int = 0, max_shard_size: str = "1GB", dtype="float32", **config
) -> Path:
    """Saves a random Llama, without a tokenizer. `config` overrides `TINY_LLAMA`.

    transformers' own initialization gives nearly flat logits and attention, norms of one and biases of
    zero, which would hide most mistakes. Here every layer matters, and logits have a spread of about 2.
    """
    # Imported here, so that tests without a model do not wait for torch.
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA | config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.data = 1 + 0.2 * noise
        elif name.endswith("bias"):
            parameter.data = 0.3 * noise
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1.2
            parameter.data = gain * noise / parameter.shape[1] ** 0.5
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder
