"""Tiny random models that take images, as transformers saves them, and what transformers makes of a chat."""

import io
import random
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from headrace.api.prompts import Prompts
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.requests import ChatRequest
from headrace.text.loading import load_text
from tests.tiny_models import TINY_LLAMA, randomize

END, BEGIN_IMAGE, IMAGE, END_IMAGE, PAD, UNUSED = range(256, 262)
_SPECIAL = ["<|end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|pad|>", "<|video|>"]
# Like Gemma 4's, it reads a system message only as a string.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string or m.role == 'system' %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)

_TEXT = TINY_LLAMA | {"head_dim": 16, "bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN2 = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_QWEN3 = {
    "num_hidden_layers": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
_QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _QWEN3["rope_parameters"] | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 40,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": TINY_LLAMA["vocab_size"],
}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
_TOWER2_5 = _TOWER | {"intermediate_size": 48, "out_hidden_size": 64}
_TOWER3 = _TOWER2_5 | {"num_position_embeddings": 16}
_DEEPSTACK = _TOWER3 | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
_GEMMA4_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 256,
    "standardize": True,
    "use_clipped_linears": True,
}
# By the model's type: its text half, and its vision tower.
SHAPES = {
    "qwen2_vl": (_QWEN2, _TOWER | {"embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": (_QWEN2, _TOWER2_5 | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_QWEN3, _DEEPSTACK),
    "qwen3_vl_moe": (_QWEN3 | _EXPERTS, _DEEPSTACK),
    "qwen3_5": (_QWEN3_5, _TOWER3),
    "qwen3_5_moe": (_QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _TOWER3),
    "gemma4": (_GEMMA4, _GEMMA4_TOWER),
}


def save_image_model(folder: Path, kind: str, **text_settings) -> Path:
    text, vision = SHAPES[kind]
    if kind == "gemma4":
        ids = {"boi_token_id": BEGIN_IMAGE, "eoi_token_id": END_IMAGE, "audio_token_id": UNUSED}
        marker, images = _SPECIAL[2], Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    else:
        ids = {"vision_start_token_id": BEGIN_IMAGE, "vision_end_token_id": END_IMAGE}
        size = {"shortest_edge": 4 * 8**2, "longest_edge": 60 * 8**2}
        marker, images = "".join(_SPECIAL[1:4]), Qwen2VLImageProcessorPil(patch_size=4, size=size)
    config = AutoConfig.for_model(
        kind,
        text_config=_TEXT | text | text_settings,
        vision_config=dict(vision),
        tie_word_embeddings=False,  # or a random model repeats its last token
        image_token_id=IMAGE,
        video_token_id=UNUSED,
        **ids,
    )
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model)
    for name, buffer in model.named_buffers():  # of Gemma's tower
        if name.endswith(("put_min", "put_max")):
            buffer.fill_(2.0 if name.endswith("max") else -2.0)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.copy_(torch.linspace(0.5, 1.5, len(buffer)))
    model.save_pretrained(folder)
    images.save_pretrained(folder)
    _byte_tokenizer(_TEMPLATE.replace("MARKER", marker)).save_pretrained(folder)
    return folder


def _byte_tokenizer(template: str) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    names = dict(zip(("boi_token", "image_token", "eoi_token"), _SPECIAL[1:], strict=False))
    names |= dict.fromkeys(("boa_token", "eoa_token"), _SPECIAL[-1])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        eos_token=_SPECIAL[0],
        pad_token=_SPECIAL[4],
        extra_special_tokens=names,
    )


def noise(width, height, seed=0):
    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def headrace_prompt(folder, *parts, system="Look.", max_model_len=512, **fields):
    """What the gateway makes of a user's message, whose parts are texts and images."""
    image_url = {"type": "image_url", "image_url": {"url": "data:,"}}
    content = [{"type": "text", "text": each} if isinstance(each, str) else image_url for each in parts]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
    files = [png(each) for each in parts if not isinstance(each, str)]
    model = ModelInfo("f", TINY_LLAMA["vocab_size"], max_model_len)
    return next(prompts_of(folder).encode(ChatRequest(messages=messages, **fields), files, model))


@cache
def prompts_of(folder):
    return Prompts(load_text(folder), 0)


def transformers_inputs(folder, *parts, system="Look."):
    """What transformers' processor makes of the same."""
    kind, tokenizer = (
        AutoConfig.from_pretrained(folder).model_type,
        PreTrainedTokenizerFast.from_pretrained(folder),
    )
    names = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor", "gemma4": "Gemma4Processor"}

    class ForImages(getattr(transformers, names.get(kind, "Qwen3VLProcessor"))):
        def check_argument_for_proper_class(self, name, argument):
            """It has no video processor, which would need torchvision."""

    if kind == "gemma4":
        processor = ForImages(None, Gemma4ImageProcessorPil.from_pretrained(folder), tokenizer, None)
    else:
        processor = ForImages(Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer)
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts
    ]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = [each for each in parts if not isinstance(each, str)]
    return processor(images=[images], text=[text], return_tensors="pt")
