"""Runs any other transformers decoder: the batch is one packed row, and attention is our paged one."""

import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AttentionInterface, AutoModelForCausalLM, AutoModelForImageTextToText

from headrace.models.checkpoint import load_pretrained
from headrace.models.config import Config
from headrace.ops import probe
from headrace.ops.batch import Batch
from headrace.ops.interface import Passes
from headrace.ops.paged import Cache, PagedAttention, default_cache_bytes
from headrace.ops.table import FULL, Retention, SlotTable
from headrace.ops.torch_device import TorchDevice
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.errors import StartupError

logger = logging.getLogger(__name__)

_CHECKED_TOKENS = 272  # beyond attention's first split

# Not every model passes keyword arguments down to its attention, so the pass in progress is found here.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any) -> Any:
    rows = (part[0].transpose(0, 1) for part in (queries, keys, values))
    return _attend.get()(*rows, options)[None], None


AttentionInterface.register("headrace", _attention)


class Fallback:
    """A model and its back end in one."""

    name = "transformers"
    slot_bytes = 0

    def __init__(
        self, folder: Path, config: Config, device: str, dtype: str, max_model_len: int, triton: bool = False
    ) -> None:
        self.backend, self.variant, self.dtype = self, device, dtype
        self._config, self.device = config.get_text_config(), TorchDevice(device)
        check_fallback(config, max_model_len)
        self.module = load_pretrained(
            _auto_class(config),
            folder,
            device,
            dtype,
            attn_implementation="eager",
            trust_remote_code=_is_remote(config),
        )
        self._one_block: list[Cache] = []  # for each attention call of a pass
        self.is_triton = False
        try:
            agrees = self._agrees_with_transformers()
        except Exception as error:  # a model is code, and can fail in any way
            raise _refusal(config, f"it fails on a packed batch ({_one_line(error)})") from error
        if not agrees:
            raise _refusal(config, "its logits change under paged attention")
        self.block_bytes = {FULL: sum(cache.keys.nbytes + cache.values.nbytes for cache in self._one_block)}
        if triton:
            self.is_triton = self._triton_agrees(min(max_model_len, _CHECKED_TOKENS))
        if self.is_triton:
            from headrace.ops.cuda.device import CudaDevice

            self.variant, self.device = "triton", CudaDevice(device)

    def default_cache_bytes(self) -> int:
        return default_cache_bytes(self.device.torch)

    def compile(self, num_blocks: dict[Retention, int], table: SlotTable) -> Passes:
        group = table.groups.index(FULL)
        caches = [_cache_like(each.keys, each.values, num_blocks[FULL], group) for each in self._one_block]
        planes = {FULL: [plane for cache in caches for plane in cache.planes()]}
        forward = partial(self._forward, caches, table)
        return Passes(partial(forward, True), partial(forward, False), planes)

    @torch.no_grad()
    def _forward(self, caches: list[Cache], table: SlotTable, logits: bool, batch: Batch) -> Tensor:
        assert batch.embeddings is None
        if self.is_triton:
            from headrace.ops.cuda.paged import TritonAttention
        paged = (TritonAttention if self.is_triton else PagedAttention)(batch, table)
        layers = zip(caches, self._windows(), strict=False)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            cache, window = next(layers)
            paged.store(cache, keys, values)
            scale = options.get("scaling") or queries.shape[2] ** -0.5
            window = options.get("sliding_window") or window
            return paged.attend(queries, cache, scale, window, options.get("softcap") or 0.0)

        _attend.set(attend)
        rows = self.device.upload(batch.output_rows()).long()
        ids = paged.token_ids.long().clamp(max=self._config.vocab_size - 1)
        inputs = {"input_ids": ids[None], "position_ids": paged.positions.long()[None], "use_cache": False}
        if logits:
            out: Tensor = self.module(**inputs, logits_to_keep=rows).logits[0]
        else:
            out = self.module.base_model(**inputs).last_hidden_state[0, rows]
        return out.float()

    def _windows(self) -> Iterator[int]:
        """For the models that state a window only through their masks."""
        window = getattr(self._config, "sliding_window", None) or 0
        if kinds := getattr(self._config, "layer_types", None):
            return chain((window if kind == "sliding_attention" else 0 for kind in kinds), repeat(0))
        return repeat(window if getattr(self._config, "use_sliding_window", True) else 0)

    @torch.no_grad()
    def _agrees_with_transformers(self) -> bool:
        """Learns the caches' shapes, then runs two sequences together and in two steps.

        That shows any way but our attention by which a token sees others: recurrence, ALiBi, sinks.
        """
        ids = torch.arange(1, 13, device=self.device.torch).view(2, 6) % self._config.vocab_size
        expected = self.module(input_ids=ids, use_cache=False).logits[:, -1].float()

        def note(queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            self._one_block.append(_cache_like(keys, values, num_blocks=1))
            return values.new_zeros(*queries.shape[:2], values.shape[2])

        self.module.set_attn_implementation("headrace")
        _attend.set(note)
        self.module(input_ids=ids[:1], use_cache=False)
        forward = self.compile({FULL: 2}, table := SlotTable(self.device, 2, BLOCK_SIZE, 1)).logits
        for start in (0, 3):
            rows = ids[:, start : start + 3].tolist()
            actual = probe.run(forward, table, [probe.Chunk(row, start, [i]) for i, row in enumerate(rows)])
        tolerance = 1e-3 if self.dtype == "float32" else 0.1
        return bool(self._one_block) and bool((actual - expected).norm() <= tolerance * expected.norm())

    def _triton_agrees(self, length: int) -> bool:
        ids = [each % self._config.vocab_size for each in range(length)]
        chunk = probe.Chunk(ids, 0, range(_CHECKED_TOKENS // BLOCK_SIZE), length)
        forward = self.compile(
            {FULL: len(chunk.blocks)}, table := SlotTable(self.device, 1, length, 1)
        ).logits
        expected, self.is_triton = probe.run(forward, table, [chunk]), True
        try:
            error = (probe.run(forward, table, [chunk]) - expected).norm()
            if error <= (1e-3 if self.dtype == "float32" else 0.1) * expected.norm():
                return True
        except Exception:  # a compiler or a driver can fail in any way
            logger.exception("The Triton attention failed.")
        logger.error(
            "THE CUDA ATTENTION IS WRONG FOR THIS MODEL ON THIS GPU. Using the far slower reference."
        )
        return False


def _cache_like(keys: Tensor, values: Tensor, num_blocks: int, group: int = 0) -> Cache:
    keys, values = (rows.new_empty(num_blocks * BLOCK_SIZE, *rows.shape[1:]) for rows in (keys, values))
    return Cache(keys, values, group)


def check_fallback(config: Config, max_model_len: int) -> None:
    """All that can be told without weights. `config` is the whole model's."""
    text = config.get_text_config()
    if odd := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _refusal(config, f"it has {', '.join(sorted(odd))} layers")
    stated = getattr(text, "rope_parameters", None) or {}
    for rotary in (stated, *(each for each in stated.values() if isinstance(each, dict))):
        kind, unscaled = rotary.get("rope_type"), rotary.get("original_max_position_embeddings", 0)
        if kind == "dynamic" or (kind == "longrope" and max_model_len > unscaled):
            raise _refusal(config, f"its {kind} rotary scaling would depend on the rest of the batch")
    try:
        with torch.device("meta"):
            model = _auto_class(config).from_config(
                deepcopy(config), attn_implementation="eager", trust_remote_code=_is_remote(config)
            )
    except Exception as error:  # a model is code, and can fail in any way
        cause = f"{type(error).__name__}: {_one_line(error)}"
        raise _refusal(config, f"transformers builds no causal language model of it ({cause})") from None
    if not model.is_backend_compatible():
        raise _refusal(config, "its attention cannot be replaced")
    if any(name.endswith("sinks") for name, _ in model.named_parameters()):
        raise _refusal(config, "its attention has sinks")


def _auto_class(config: Config) -> Any:
    """Ministral 3 and Devstral 2 come only with their image tower, and run on text without it."""
    return AutoModelForImageTextToText if config.model_type == "mistral3" else AutoModelForCausalLM


def _is_remote(config: Config) -> bool:
    """Such a config loads only where it is trusted."""
    return config.model_type not in CONFIG_MAPPING


def _one_line(error: Exception) -> str:
    return " ".join(str(error).strip().partition("\n")[0].split())[:200]


def _refusal(config: Config, reason: str) -> StartupError:
    return StartupError(f"Headrace cannot run this model of type {config.model_type!r}: {reason}.")
