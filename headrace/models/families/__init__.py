"""The families that the fused decoder runs. Each has a file that names its layers and maps its weights."""

from collections.abc import Callable

from headrace.models.decoder import Decoder
from headrace.models.families import (
    deepseek_v3,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granitemoe,
    llama,
    mixtral,
    qwen,
    qwen3_next,
)
from headrace.models.source import Source
from headrace.protocol.errors import StartupError

# By the text model's `model_type`.
FAMILIES: dict[str, Callable[[Source], Decoder]] = {
    "deepseek_v3": deepseek_v3.load,
    "gemma": gemma.load_gemma,
    "gemma2": gemma.load_gemma2,
    "gemma3_text": gemma.load_gemma3,
    "gemma4_text": gemma4.load,
    "glm4_moe": glm4_moe.load,
    "gpt_oss": gpt_oss.load,
    "granitemoe": granitemoe.load,
    "llama": llama.load_llama,
    "mistral": llama.load_mistral,
    "mixtral": mixtral.load,
    "phi3": llama.load_phi3,
    "qwen2": qwen.load_qwen2,
    "qwen2_5_vl_text": qwen.load_qwen2_vl,
    "qwen2_vl_text": qwen.load_qwen2_vl,
    "qwen3": qwen.load_qwen3,
    "qwen3_5_moe_text": qwen3_next.load_qwen3_5_moe,
    "qwen3_5_text": qwen3_next.load_qwen3_5,
    "qwen3_moe": qwen.load_qwen3_moe,
    "qwen3_next": qwen3_next.load_qwen3_next,
    "qwen3_vl_moe_text": qwen.load_qwen3_vl_moe,
    "qwen3_vl_text": qwen.load_qwen3_vl,
}
# The multimodal models whose text model can be of a family.
WRAPPERS = (
    "gemma3",
    "gemma4",
    "idefics3",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)


def load_decoder(source: Source) -> Decoder:
    decoder = FAMILIES[source.config.model_type](source)
    if source.wants_prediction_head and not decoder.prediction_head:
        raise StartupError(f"--mtp needs a prediction head, and {source.config.model_type} models have none.")
    return decoder
