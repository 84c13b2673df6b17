"""GLM-4.5: DeepSeek's experts and prediction head, with ordinary attention."""

from headrace.models.decoder import Decoder
from headrace.models.families import deepseek_v3
from headrace.models.layers.attention import Attention, load_attention
from headrace.models.source import Source


def load(model: Source) -> Decoder:
    return deepseek_v3.load(model, _load_attention)


def _load_attention(layer: Source) -> Attention:
    config, rotary = layer.config, layer.rotary(is_partial=True)
    return load_attention(layer, rotary, qkv_bias=config.attention_bias, head_norms=config.use_qk_norm)
