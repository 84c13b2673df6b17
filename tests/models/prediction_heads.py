"""Tiny models with a multi-token prediction head, and what transformers' own head makes of them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model

WITH_HEADS = ("deepseek-v3", "glm4-moe", "qwen3-next", "qwen3.5")
DEEPSEEK_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
QWEN_NAMES = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def save_with_head(folder, name, agrees=False, **changes):
    """transformers saves no head, so it saves one more layer, which then gets a published head's names.

    With `agrees` the layers change the embedding only a little, so the head often guesses the model's token.
    """
    shape, is_qwen = SHAPES[name] | changes, name.startswith("qwen")
    last = shape.get("num_hidden_layers", 2)
    if is_qwen:
        shape["layer_types"] = [*shape["layer_types"], "full_attention"]
    save_tiny_model(folder, **shape | {"num_hidden_layers": last + 1})
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    config["num_hidden_layers"] = last
    if is_qwen:
        config["layer_types"].pop()
        tensors = {
            name.replace(f"model.layers.{last}.", "mtp.layers.0."): each for name, each in tensors.items()
        }

    noise = torch.randn(64, 131, generator=torch.Generator().manual_seed(0))
    join, norms = noise[:, :128] / 11, list((not is_qwen) + 0.2 * noise[:, 128:].T)
    if agrees:
        join = torch.eye(64, 128) + 0.1 * join
        norms = [torch.full((64,), float(not is_qwen))] * 2 + [tensors["model.norm.weight"]]
        gains = {"embed_tokens": 4, "o_proj": 0.1, "out_proj": 0.1, "down_proj": 0.1}
        tensors = {name: each * gains.get(name.split(".")[-2], 1) for name, each in tensors.items()}
    prefix, names = ("mtp", QWEN_NAMES) if is_qwen else (f"model.layers.{last}", DEEPSEEK_NAMES)
    tensors |= {f"{prefix}.{name}.weight": each for name, each in zip(names, [join, *norms], strict=True)}
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def transformers_drafts(folder, token_ids, num_drafts=0):
    """The head's logits from position 1 on. The last `num_drafts` tokens are its own drafts."""
    model = load_with_transformers(folder)
    ids = torch.tensor([token_ids])
    hidden = model.base_model(ids[:, : len(token_ids) - num_drafts - 1]).last_hidden_state
    if hasattr(model.config, "linear_num_key_heads"):
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
        del model.base_model.layers[-1]  # a delta net, whose norm the head would take for its own kind
    else:
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}\."]
    head = MtpModel.from_pretrained(model)
    for end in range(len(token_ids) - num_drafts, len(token_ids) + 1):
        states = head.forward_layer(0, hidden, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])
        hidden = torch.cat([hidden, states[:, -1:]], dim=1)
    return model.lm_head(states[0])
