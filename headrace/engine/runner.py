"""A model on a back end, with its KV cache."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from headrace.engine import self_check
from headrace.engine.sizing import free_bytes, worst_step
from headrace.models.checkpoint import Checkpoint
from headrace.models.config import Config, even_position, is_fused, read_config, read_geometry
from headrace.models.decoder import Decoder, load_decoder
from headrace.models.files import fetch_tokenizer, fingerprint, weight_files
from headrace.models.sharding import Shard, shard_config
from headrace.ops.interface import Device
from headrace.ops.reference import ReferenceBackend
from headrace.ops.select import require_triton, select_backend, torch_dtype
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks
    from headrace.models.adapter import Adapter

_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """See the settings of the same names."""

    backend: str = "auto"
    device: str = "cpu"
    dtype: str = "auto"
    quantize: str | None = None
    cpu_variant: str = "auto"
    threads: int = field(default_factory=lambda: os.cpu_count() or 1)
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    target_step_ms: float = 140.0
    context_ttl_s: float = 300.0
    tokenizer: str | None = None
    draft_model: str | None = None
    num_gpus: float = 1.0
    repeatable: bool = False
    trust_remote_code: bool = False


class Runner:
    """`logits(batch)` and `hidden_states(batch)` each run one forward pass."""

    def __init__(self, folder: Path, config: EngineConfig, ranks: "Ranks | None" = None) -> None:
        description = read_config(folder, config.trust_remote_code)
        text = description.get_text_config()
        context = getattr(text, "max_position_embeddings", None) or config.max_model_len or _UNSTATED_CONTEXT
        max_model_len = config.max_model_len or context
        if max_model_len > context:
            raise StartupError(f"--max-model-len {max_model_len} is above the model's context of {context}.")
        if config.kv_cache_tokens and config.kv_cache_tokens < BLOCK_SIZE:
            raise StartupError(f"--kv-cache-tokens must be at least {BLOCK_SIZE}, the size of a block.")
        fused = is_fused(description) and config.backend != "transformers"
        model: Decoder | Adapter
        if fused or ranks:
            model = _load_fused(folder, description, config, max_model_len, ranks)
        else:
            model = _load_adapted(folder, description, config, max_model_len)
        self.backend: Device = model.backend
        self.looks_ahead = self.backend.name == "cuda" and not ranks

        self.num_blocks = _count_blocks(model, config, max_model_len)
        if ranks:
            self.num_blocks = ranks.least(self.num_blocks)
        if self.num_blocks < 1:
            raise StartupError("The weights leave no memory for the KV cache. Raise --tensor-parallel.")
        self.logits, self.hidden_states = model.compile(self.num_blocks)
        if ranks and ranks.rank == 0:
            self.logits, self.hidden_states = ranks.lead(self.logits), ranks.lead(self.hidden_states)
        self.even_position = even_position(text) if fused else _UNSTATED_CONTEXT
        self.weight_bytes = sum(file.stat().st_size for file in weight_files(folder))
        tokenizer = fetch_tokenizer(config.tokenizer) if config.tokenizer else None
        self.info = ModelInfo(
            fingerprint=fingerprint(folder, config.quantize, tokenizer),
            vocab_size=text.vocab_size,
            # A sequence that fits the context can then always run, if need be alone.
            max_model_len=min(max_model_len, self.num_blocks * BLOCK_SIZE),
        )


def _count_blocks(model: "Decoder | Adapter", config: EngineConfig, max_model_len: int) -> int:
    if config.kv_cache_tokens:
        return config.kv_cache_tokens // BLOCK_SIZE
    if config.device == "cuda" and model.backend.is_triton:
        limits = config.max_num_batched_tokens, config.max_num_seqs, max_model_len
        room = free_bytes(lambda: worst_step(model.compile(1)[0], model.backend, *limits), config.num_gpus)
    else:
        room = int(model.backend.default_cache_bytes() * (config.num_gpus if config.device == "cuda" else 1))
    return min(room // model.block_bytes, 4 * config.max_num_seqs * -(-max_model_len // BLOCK_SIZE))


def _load_fused(
    folder: Path, whole: Config, config: EngineConfig, max_model_len: int, ranks: "Ranks | None"
) -> Decoder:
    model = shard_config(whole, ranks.size) if ranks else whole
    backend = select_backend(
        read_geometry(model),
        backend="reference"
        if ranks and (config.backend, config.device) == ("auto", "cpu")
        else config.backend,
        device=config.device,
        dtype=config.dtype,
        quantize=config.quantize,
        variant=config.cpu_variant,
        num_threads=config.threads,
        max_rows=config.max_num_batched_tokens,
        repeatable=config.repeatable,
        graph_limits=None if ranks else (config.max_num_seqs, max_model_len),
    )
    checkpoint = Shard(folder, whole, ranks.rank, ranks.size) if ranks else Checkpoint(folder, config.device)
    try:
        decoder = load_decoder(model, checkpoint, backend, max_model_len)
    except torch.OutOfMemoryError:
        raise StartupError("The weights do not fit the GPU. Raise --tensor-parallel.") from None
    if backend.is_triton:
        passes = self_check.passes(decoder, max_model_len)  # each rank by itself
        if not (ranks.least(int(passes)) if ranks else passes):
            decoder = self_check.as_reference(decoder)
    if ranks:
        assert isinstance(decoder.backend, ReferenceBackend)
        decoder.backend.total = ranks.total
    return decoder


def _load_adapted(folder: Path, model: Config, config: EngineConfig, max_model_len: int) -> "Adapter":
    from headrace.models.adapter import Adapter  # transformers' modeling code takes seconds to import

    if config.quantize or config.backend not in ("auto", "cuda", "transformers"):
        flag = f"--quantize {config.quantize}" if config.quantize else f"--backend {config.backend}"
        raise StartupError(
            f"{flag} needs the fused decoder; this {model.model_type} model runs on transformers."
        )
    if triton := config.backend == "cuda" or config.device == "cuda":
        require_triton(config.device)
    torch.set_num_threads(config.threads)
    dtype = torch_dtype("transformers", config.device, config.dtype)
    return Adapter(folder, model, config.device, dtype, max_model_len, triton)
