"""From a model's folder to its weights on a back end."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from headrace.models import self_check
from headrace.models.blank import build_blank
from headrace.models.checkpoint import Checkpoint
from headrace.models.config import (
    UNSTATED_CONTEXT,
    Config,
    choose_context,
    is_fused,
    read_config,
    read_whole_config,
)
from headrace.models.decoder import Decoder
from headrace.models.families import load_decoder
from headrace.models.files import read_scheme, weight_files
from headrace.models.formats.scheme import choose_rounding
from headrace.models.lora.sites import Sites
from headrace.models.rotary import short_context
from headrace.models.sharding import WHOLE, Shard
from headrace.models.source import Source
from headrace.models.sparsity import DENSE, Sparsity
from headrace.models.updates import FiniteCheckpoint, check_same_model, has_extra_layer
from headrace.ops.interface import Backend
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.select import require_triton, select_backend, torch_dtype
from headrace.ops.table import RECURRENT
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.engine.config import EngineConfig
    from headrace.engine.ranks import Ranks
    from headrace.models.fallback import Fallback

_HEAD_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")  # DeepSeek's name, and Qwen's


@dataclass(frozen=True, slots=True)
class Model:
    network: "Decoder | Fallback"
    vocab_size: int
    max_model_len: int
    even_position: float
    weight_bytes: int
    # From the folder of another checkpoint of the model to its network in the host's memory, in any thread.
    read_other_weights: Callable[[Path], "Decoder | Fallback"]
    short_context: int = 0
    sparsity: Sparsity = DENSE

    @property
    def active_bytes(self) -> float:
        """Of the weights that one token reads."""
        return self.weight_bytes / self.sparsity.weights_read(math.inf)


def with_rounding(folder: Path, config: "EngineConfig") -> "EngineConfig":
    """`quantization` is checked against this model, and what it asks for goes into `quantize`."""
    quantize = choose_rounding(read_scheme(folder), config.quantization, config.quantize)
    return replace(config, quantize=quantize, quantization=None)


def load_model(folder: Path, config: "EngineConfig", ranks: "Ranks | None" = None) -> Model:
    description = read_config(folder, config.trust_remote_code)
    max_model_len = choose_context(description, config.max_model_len)
    if ranks:
        _check_ranks(folder, description, ranks.size)
    network: Decoder | Fallback
    read: Callable[[Path], Decoder | Fallback]
    if ranks or _runs_fused(description, config):
        backend = _select_backend(config, ranks)
        checkpoint = Checkpoint(folder, "cpu" if ranks else config.device)
        network = _load_fused(checkpoint, description, config, max_model_len, ranks, backend)
        spare = set(checkpoint.layer_names())
        read = partial(_read_other_fused, description, config, max_model_len, ranks, backend, spare)
    else:
        network = _load_fallback(folder, config, max_model_len)
        read = partial(_read_other_fallback, config, max_model_len, network.dtype)
        checkpoint = Checkpoint(folder)
    had_extra_layer = has_extra_layer(checkpoint, description)

    def read_other_weights(other: Path) -> "Decoder | Fallback":
        check_same_model(description, read_config(other, config.trust_remote_code))
        if not had_extra_layer and has_extra_layer(Checkpoint(other), description):
            raise StartupError("It is another model: it has more layers than the served one.")
        return read(other)

    return Model(
        network=network,
        vocab_size=description.get_text_config().vocab_size,
        max_model_len=max_model_len,
        even_position=network.even_position if isinstance(network, Decoder) else UNSTATED_CONTEXT,
        weight_bytes=sum(file.stat().st_size for file in weight_files(folder)),
        read_other_weights=read_other_weights,
        short_context=short_context(description, max_model_len) if isinstance(network, Decoder) else 0,
        sparsity=network.sparsity if isinstance(network, Decoder) else DENSE,
    )


def check_model(folder: Path, config: "EngineConfig", num_ranks: int = 1) -> None:
    """Refuses what `load_model` would, as far as the config tells. The folder needs no weights."""
    description = read_config(folder, config.trust_remote_code)
    max_model_len = choose_context(description, config.max_model_len)
    if num_ranks > 1:
        _check_ranks(folder, description, num_ranks)
    if _runs_fused(description, config):
        build_blank(description, mtp=config.mtp)
        for field in _HEAD_COUNTS if config.mtp else ():
            if getattr(description, field, None) == 0:
                raise StartupError(f"--mtp needs a prediction head, and the config's {field} is 0.")
    else:
        from headrace.models.fallback import check_fallback

        check_fallback(_config_for_fallback(folder, config), max_model_len)


def check_draft_model(folder: Path, config: "EngineConfig") -> None:
    """What a draft model needs beyond `check_model`."""
    if config.mtp:
        raise StartupError("Pass either --draft-model or --mtp.")
    description = read_config(folder, config.trust_remote_code)
    if is_fused(description) and RECURRENT in build_blank(description).block_bytes:
        raise StartupError(
            "--draft-model has recurrent layers, whose state cannot go back to before a rejected draft. "
            "Choose one with attention only, or --mtp."
        )


def _runs_fused(model: Config, config: "EngineConfig") -> bool:
    return is_fused(model) and config.backend != "transformers"


def check_divisible(model: Config, num_ranks: int) -> None:
    if not is_fused(model):
        raise StartupError(f"--tensor-parallel needs the fused decoder, which cannot run {model.model_type}.")
    build_blank(model, Shard(0, num_ranks))


def _check_ranks(folder: Path, model: Config, num_ranks: int) -> None:
    check_divisible(model, num_ranks)
    # Each expert's share would have other groups, and one kernel multiplies them all.
    if (scheme := read_scheme(folder)) and scheme.has_act_order and build_blank(model).sparsity != DENSE:
        raise StartupError("--tensor-parallel cannot divide experts that are quantized in act-order.")


def _select_backend(config: "EngineConfig", ranks: "Ranks | None") -> Backend:
    return select_backend(
        backend="reference"
        if ranks and (config.backend, config.device) == ("auto", "cpu")
        else config.backend,
        device=config.device,
        dtype=config.dtype,
        variant=config.cpu_variant,
        num_threads=config.threads,
        max_rows=config.max_num_batched_tokens,
        repeatable=config.repeatable,
        kv_cache_dtype=config.kv_cache_dtype,
    )


def _read_decoder(
    model: Config,
    config: "EngineConfig",
    max_model_len: int,
    ranks: "Ranks | None",
    backend: Backend,
    checkpoint: Checkpoint,
) -> Decoder:
    shard = Shard(ranks.rank, ranks.size) if ranks else WHOLE
    sites = Sites(config.max_lora_rank) if config.enable_lora else None
    return load_decoder(
        Source(model, checkpoint, backend, max_model_len, shard, config.mtp, config.quantize, sites)
    )


def _read_other_fused(
    model: Config,
    config: "EngineConfig",
    max_model_len: int,
    ranks: "Ranks | None",
    backend: Backend,
    spare: set[str],
    folder: Path,
) -> Decoder:
    checkpoint = FiniteCheckpoint(folder)
    decoder = _read_decoder(model, config, max_model_len, ranks, backend.for_other_weights(), checkpoint)
    checkpoint.check_all_were_read(spare)
    return decoder


def _load_fused(
    checkpoint: Checkpoint,
    model: Config,
    config: "EngineConfig",
    max_model_len: int,
    ranks: "Ranks | None",
    backend: Backend,
) -> Decoder:
    try:
        decoder = _read_decoder(model, config, max_model_len, ranks, backend, checkpoint)
    except torch.OutOfMemoryError:
        raise StartupError("The weights do not fit the GPU. Raise --tensor-parallel.") from None
    if backend.is_triton:
        passes = self_check.passes(decoder, max_model_len)  # each rank by itself
        if not (ranks.least(int(passes)) if ranks else passes):
            decoder = self_check.as_reference(decoder)
        else:
            self_check.settle_rounding(decoder, max_model_len, ranks.least if ranks else int)
    if ranks:
        assert isinstance(decoder.backend, ReferenceBackend)
        decoder.backend.total = ranks.total
    return decoder


def _config_for_fallback(folder: Path, config: "EngineConfig") -> Config:
    model = read_whole_config(folder, config.trust_remote_code)
    if scheme := read_scheme(folder):
        raise StartupError(
            f"Weights quantized with {scheme.method} need the fused decoder; "
            f"this {model.model_type} model runs on transformers."
        )
    flags = {
        "--mtp": config.mtp,
        "--enable-lora": config.enable_lora,
        f"--quantize {config.quantize}": config.quantize,
        f"--kv-cache-dtype {config.kv_cache_dtype}": config.kv_cache_dtype != "auto",
        f"--backend {config.backend}": config.backend not in ("auto", "cuda", "transformers"),
    }
    if given := [flag for flag, is_given in flags.items() if is_given]:
        raise StartupError(
            f"{given[0]} needs the fused decoder; this {model.model_type} model runs on transformers."
        )
    return model


def _load_fallback(folder: Path, config: "EngineConfig", max_model_len: int) -> "Fallback":
    from headrace.models.fallback import Fallback  # transformers' modeling code takes seconds to import

    model = _config_for_fallback(folder, config)
    if triton := config.backend == "cuda" or config.device == "cuda":
        require_triton(config.device)
    torch.set_num_threads(config.threads)
    dtype = torch_dtype("transformers", config.device, config.dtype)
    return Fallback(folder, model, config.device, dtype, max_model_len, triton)


def _read_other_fallback(config: "EngineConfig", max_model_len: int, dtype: str, folder: Path) -> "Fallback":
    from headrace.models.fallback import Fallback

    FiniteCheckpoint(folder).check_all()
    return Fallback(folder, _config_for_fallback(folder, config), "cpu", dtype, max_model_len)
