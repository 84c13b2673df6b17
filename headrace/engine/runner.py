"""A model on a back end, with its KV cache."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from headrace.models.checkpoint import Checkpoint
from headrace.models.config import even_position, read_config, read_geometry
from headrace.models.decoder import load_decoder
from headrace.models.files import fingerprint
from headrace.ops.select import select_backend
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import StartupError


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
    target_step_ms: float = 100.0


class Runner:
    """`logits(batch)` and `hidden_states(batch)` each run one forward pass."""

    def __init__(self, folder: Path, config: EngineConfig) -> None:
        model = read_config(folder)
        max_model_len = config.max_model_len or model.max_position_embeddings
        if max_model_len > model.max_position_embeddings:
            raise StartupError(
                f"--max-model-len {max_model_len} is above the model's context "
                f"of {model.max_position_embeddings}."
            )
        if config.kv_cache_tokens and config.kv_cache_tokens < BLOCK_SIZE:
            raise StartupError(f"--kv-cache-tokens must be at least {BLOCK_SIZE}, the size of a block.")
        self.backend = select_backend(
            read_geometry(model, max_model_len),
            backend=config.backend,
            device=config.device,
            dtype=config.dtype,
            quantize=config.quantize,
            variant=config.cpu_variant,
            num_threads=config.threads,
            max_rows=config.max_num_batched_tokens,
        )
        decoder = load_decoder(model, Checkpoint(folder), self.backend)

        if config.kv_cache_tokens:
            self.num_blocks = config.kv_cache_tokens // BLOCK_SIZE
        else:
            affordable = self.backend.default_cache_bytes() // (
                self.backend.block_bytes * len(decoder.layers)
            )
            self.num_blocks = min(affordable, 4 * config.max_num_seqs * -(-max_model_len // BLOCK_SIZE))
        caches = [self.backend.allocate_cache(self.num_blocks) for _ in decoder.layers]
        self.logits = self.backend.compile(lambda ops: decoder.forward(ops, caches))
        self.hidden_states = self.backend.compile(lambda ops: decoder.forward(ops, caches, logits=False))
        self.even_position = even_position(model)
        self.info = ModelInfo(
            fingerprint=fingerprint(folder, config.quantize),
            vocab_size=model.vocab_size,
            # A sequence that fits the context can then always run, if need be alone.
            max_model_len=min(max_model_len, self.num_blocks * BLOCK_SIZE),
        )
