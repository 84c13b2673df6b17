"""An engine's settings."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """See the settings of the same names."""

    backend: str = "auto"
    device: str = "cpu"
    dtype: str = "auto"
    quantize: str | None = None
    quantization: str | None = None
    cpu_variant: str = "auto"
    threads: int = field(default_factory=lambda: os.cpu_count() or 1)
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    kv_offloading_size: float = 0.0
    kv_offloading_dir: str | None = None
    kv_offloading_dir_size: float = 64.0
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    target_step_ms: float = 140.0
    context_ttl_s: float = 300.0
    tokenizer: str | None = None
    draft_model: str | None = None
    mtp: bool = False
    num_gpus: float = 1.0
    gpu_memory_utilization: float = 1.0
    repeatable: bool = False
    trust_remote_code: bool = False
    enable_lora: bool = False
    max_loras: int | None = None
    max_lora_rank: int = 64
    # The rest are no settings. The last two are for a replica that starts after the weights were updated.
    image_processor: str = ""  # its config, on which an image's blocks depend
    weights_key: str = ""
    fingerprint: str = ""

    @property
    def rounding(self) -> str | None:
        """The settings that change the model's answers, for its fingerprint."""
        cache = None if self.kv_cache_dtype == "auto" else f"kv-{self.kv_cache_dtype}"
        return " ".join(filter(None, (self.quantize, cache))) or None

    @property
    def num_slots(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)


def gpu_defaults(memory_bytes: float) -> dict[str, int]:
    """What replaces the defaults above, for a replica with this share of a GPU's memory."""
    return {"max_num_seqs": 256, "max_num_batched_tokens": 8192 if memory_bytes >= 70 * 2**30 else 2048}
