"""Writes the checkpoints beside this file, with what transformers makes of their dequantized weights.

    python -m tests.models.quantized.write [NAME ...]

It needs compressed-tensors 0.21, auto-round 0.16, auto-gptq 0.7 and nvidia-modelopt 0.49;
the tests do not. `ct-act-order` needs compressed-tensors 0.12, and is written only by name.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.models.prediction_heads import save_with_head, transformers_drafts
from tests.models.quantized import writers
from tests.models.quantized.checkpoints import FOLDER, PROMPT, TOWER_MATRIX, VOCAB_SIZE
from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model

SMALL = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "intermediate_size": 96, "dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MOE = {"kind": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True, **EXPERTS}
WIDE = {"hidden_size": 192, "head_dim": 16, "intermediate_size": 160}  # a block of 128, and a part of one
HYBRID = SHAPES["qwen3.5"] | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LATENT = {"q_lora_rank": 32, "v_head_dim": 16, "qk_nope_head_dim": 16, "moe_intermediate_size": 32}
LATENT |= {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
}
VISION = SHAPES["qwen3-vl-moe"] | EXPERTS | {"moe_intermediate_size": 48}
VISION["vision_config"] = VISION["vision_config"] | {"depth": 1, "patch_size": 2}
GROUPS = {"group_size": 32}


def tiny(**shape):
    return lambda folder: save_tiny_model(folder, **SMALL | shape)


def save_stacked(folder, is_transposed=False, **shape):
    """With two tensors for all of a layer's experts."""
    model = load_with_transformers(tiny(**shape)(folder)).bfloat16()
    tensors = {
        name: each.mT.contiguous() if is_transposed and name.endswith("_proj") else each
        for name, each in model.state_dict().items()
    }
    save_file(tensors, folder / writers.WEIGHTS)


def ct(preset, skipped=writers.USUALLY_SKIPPED, **changes):
    return partial(writers.compressed_tensors, groups={"Linear": (preset, changes)}, skipped=skipped)


CASES = {
    "fp8-tensor": (tiny(kind="mistral"), partial(writers.transformers_fp8, block=None)),
    "fp8-stacked-moe": (
        partial(save_stacked, **MOE),
        partial(writers.transformers_fp8, block=(32, 32), scale_fmt="ue8m0"),
    ),
    "fp8-transposed-vision-moe": (
        partial(save_stacked, is_transposed=True, **VISION),
        partial(writers.transformers_fp8, block=(16, 16), skipped=r"embed|lm_head|\.gate\."),
    ),
    "fp8-latent-mtp-moe": (
        lambda folder: save_with_head(folder, "deepseek-v3", **SMALL | LATENT),
        partial(writers.transformers_fp8, block=(16, 32)),
    ),
    "mxfp4-moe": (
        tiny(**SHAPES["gpt-oss"] | {"num_local_experts": 4, "intermediate_size": 96}),
        writers.transformers_mxfp4,
    ),
    "awq": (tiny(kind="qwen2"), partial(writers.auto_round, format="auto_awq", sym=False, **GROUPS)),
    "awq-symmetric-moe": (tiny(**MOE), partial(writers.auto_round, format="auto_awq", **GROUPS)),
    "gptq-moe": (tiny(**MOE), partial(writers.auto_round, format="auto_gptq", **GROUPS)),
    "gptq-mixed-bits": (
        tiny(),
        partial(
            writers.auto_round,
            format="auto_gptq",
            layer_config={"k_proj": {"bits": 8}, "up_proj": {"bits": 8}},
            **GROUPS,
        ),
    ),
    "gptq-act-order-head": (
        tiny(hidden_size=192, head_dim=16, intermediate_size=160),
        partial(writers.auto_gptq, bits=4, group_size=128, desc_act=True, sym=False, skipped="embed"),
    ),
    "gptq-act-order-moe": (
        tiny(**MOE),
        partial(writers.auto_gptq, bits=4, group_size=32, desc_act=True, sym=True),
    ),
    "gptq-8-bits-rows": (tiny(), partial(writers.auto_gptq, bits=8, group_size=-1, desc_act=True, sym=False)),
    "ct-fp8-tensor": (tiny(kind="phi3"), ct("FP8")),
    "ct-fp8-blocks": (tiny(**WIDE), ct("FP8_BLOCK")),
    "ct-fp8-rows-moe": (tiny(kind="mixtral", num_local_experts=4, intermediate_size=32), ct("FP8_DYNAMIC")),
    "ct-w8a8-tied": (tiny(tie_word_embeddings=True), ct("W8A8", skipped="lm_head")),
    "ct-w4a16-hybrid": (tiny(**HYBRID), ct("W4A16", **GROUPS)),
    "ct-w4a16-zeros-moe": (tiny(**MOE), ct("W4A16_ASYM", **GROUPS)),
    "ct-w8a16-odd": (
        tiny(hidden_size=72, intermediate_size=102),
        ct("W8A16", strategy="channel", group_size=None, symmetric=False),
    ),
    "ct-act-order": (tiny(), writers.compressed_tensors_act_order),
    "ct-nvfp4-moe": (tiny(**MOE), ct("NVFP4")),
    "ct-mxfp4": (tiny(), ct("MXFP4")),
    "ct-mixed": (
        tiny(),
        partial(
            writers.compressed_tensors,
            groups={
                "re:.*(q|o)_proj": ("FP8_DYNAMIC", {}),
                "re:.*k_proj": ("W8A16", {"strategy": "group", "group_size": 16}),
                "re:.*gate_proj": ("W4A16", GROUPS),
                "re:.*up_proj": ("MXFP8", {}),
                "re:.*down_proj": ("NVFP4A16", {}),
            },
        ),
    ),
    "modelopt-fp8-side-file": (tiny(), partial(writers.modelopt, preset="FP8_DEFAULT_CFG", side_file=True)),
    "modelopt-fp8-rows": (tiny(), partial(writers.modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    "modelopt-fp8-blocks": (
        tiny(hidden_size=128, intermediate_size=256, num_key_value_heads=4),
        partial(writers.modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ),
    "modelopt-nvfp4": (tiny(), partial(writers.modelopt, preset="NVFP4_DEFAULT_CFG")),
    "modelopt-mixed-moe": (
        tiny(**MOE),
        partial(writers.modelopt, preset="NVFP4_MLP_ONLY_CFG", attention="FP8_DEFAULT_CFG"),
    ),
}


@torch.no_grad()
def write(name, plain):
    save_plain, quantize = CASES[name]
    torch.manual_seed(0)
    save_plain(plain)
    (plain / "generation_config.json").unlink()
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    shutil.copytree(plain, folder)
    weights = quantize(plain, folder)
    assert weights and weights.keys() <= load_file(plain / writers.WEIGHTS).keys()
    writers.replace_tensors(plain, (), weights)
    expected = {"logprobs": load_with_transformers(plain)(torch.tensor([PROMPT])).logits[0].log_softmax(1)}
    if "mtp" in name:
        expected["drafts"] = transformers_drafts(plain, PROMPT)[-1:].log_softmax(1)
    if "vision" in name:
        expected["tower"] = weights[f"model.visual.{TOWER_MATRIX}"]
    save_file(expected, folder / "expected.safetensors")
    for file in folder.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text())) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or [name for name in CASES if name != "ct-act-order"]:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))
