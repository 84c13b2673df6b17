"""Paged attention in plain torch, for the reference back end and the transformers fallback."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.batch import Batch
from headrace.ops.memory import default_host_cache_bytes
from headrace.ops.table import ADAPTER, ROTARY_SHIFT, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

FP8_PEAK = 448.0  # the largest number of E4M3
LEAST_SCALE = 1e-20


class Cache(NamedTuple):
    """In FP8, keys and values are E4M3's bits in int8, and each token's head has a scale for each of them.

    Of a latent key, the rotary front takes the key's scale and the latent takes the value's.
    """

    keys: Tensor  # [block * BLOCK_SIZE + position in it, head, size]
    values: Tensor
    group: int = 0  # its block table
    scales: Tensor | None = None  # in FP8: float32 [block, head, key | value, position in the block]

    def read(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values."""
        keys, values = self.keys[places], self.values[places]
        if self.scales is None:
            return keys, values
        key_scales, value_scales = self.scales[places // BLOCK_SIZE, :, :, places % BLOCK_SIZE].unbind(2)
        keys, values = _from_fp8(keys, key_scales), _from_fp8(values, value_scales)
        if self.values.storage_offset():  # they are the end of a latent key
            keys[..., -values.shape[2] :] = values
        return keys, values

    def planes(self) -> list[Tensor]:
        parts = [self.keys] if self.values.storage_offset() else [self.keys, self.values]
        planes = [as_plane(each, BLOCK_SIZE) for each in parts]
        return planes if self.scales is None else [*planes, as_plane(self.scales, 1)]

    def write(self, places: Tensor, keys: Tensor, values: Tensor) -> None:
        """Of a latent key, `keys` is the front."""
        if self.scales is not None:
            (keys, key_scales), (values, value_scales) = _to_fp8(keys), _to_fp8(values)
            scales = torch.stack([key_scales, value_scales], dim=2)
            self.scales[places // BLOCK_SIZE, :, :, places % BLOCK_SIZE] = scales
        self.keys[places, :, : keys.shape[2]] = keys.to(self.keys.dtype)
        self.values[places] = values.to(self.values.dtype)


def as_plane(rows: Tensor, rows_per_block: int) -> Tensor:
    """A view of contiguous rows, with a line of bytes for each block."""
    width = rows_per_block * rows.shape[1:].numel()
    return rows.view(len(rows) // rows_per_block, width).view(torch.uint8)


def _to_fp8(heads: Tensor) -> tuple[Tensor, Tensor]:
    scales = (heads.float().abs().amax(2) / FP8_PEAK).clamp(min=LEAST_SCALE)
    return (heads / scales[..., None]).to(torch.float8_e4m3fn).view(torch.int8), scales


def _from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float() * scales[..., None]


def default_cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what loading left, such as the weights before `--quantize`
        return int(0.7 * torch.cuda.mem_get_info(device)[0])
    return default_host_cache_bytes()


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


class PagedAttention:
    """For one batch. Queries, keys and values are [row, head, size]."""

    def __init__(self, batch: Batch, table: SlotTable) -> None:
        self._blocks = table.blocks
        self._counts: list[int] = batch.runs["count"].tolist()  # per run, its rows
        token_ids, positions, writes = [], [], []
        lengths = table.states[:, 0].tolist()
        for slot, offset, count, _, first_unwritten in batch.runs.tolist():
            start = lengths[slot] + offset
            own = torch.arange(start, start + count, device=table.blocks.device)
            token_ids.append(torch.cat([table.tokens[slot, : lengths[slot]], table.drafts[slot]])[own])
            positions.append(own)
            writes.append(own >= first_unwritten)
        self.token_ids, self.positions = torch.cat(token_ids), torch.cat(positions)
        self._slots = torch.from_numpy(batch.runs["slot"].repeat(self._counts)).to(self.positions)
        self.rotary_shifts = table.states[self._slots, ROTARY_SHIFT]
        self.adapters = table.states[self._slots, ADAPTER]
        self._written_rows = torch.cat(writes).nonzero()[:, 0]

    def places(self, group: int, positions: Tensor, slots: Tensor | None = None) -> Tensor:
        """Where a group's caches have these positions: by default, one for each row's slot."""
        blocks = self._blocks[group, self._slots if slots is None else slots, positions // BLOCK_SIZE]
        return blocks.long() * BLOCK_SIZE + positions % BLOCK_SIZE

    def write(self, target: Tensor, rows: Tensor, group: int) -> None:
        places = self.places(group, self.positions)[self._written_rows]
        target[places] = rows[self._written_rows].to(target.dtype)

    def store(self, cache: Cache, keys: Tensor, values: Tensor) -> None:
        rows = self._written_rows
        cache.write(self.places(cache.group, self.positions)[rows], keys[rows], values[rows])

    def keep(self, kept: Tensor) -> None:
        """Later queries are those of the rows where `kept` is true."""
        self._counts = [int(run.sum()) for run in kept.split(self._counts)]
        self.positions, self._slots = self.positions[kept], self._slots[kept]

    def attend(
        self,
        queries: Tensor,
        cache: Cache,
        scale: float,
        window: int,
        cap: float,
        sinks: Tensor | None = None,
        hides_first: bool = False,
    ) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
        runs = (rows.split(self._counts) for rows in (out, queries, self.positions, self._slots))
        for result, run, positions, slots in zip(*runs, strict=True):
            if not len(run):
                continue
            first, end = max(int(positions[0]) + 1 - window, 0) if window else 0, int(positions[-1]) + 1
            seen = torch.arange(first, end, device=positions.device)
            distances = positions[:, None] - seen
            visible = (distances >= 0) & (distances < (window or end))
            if hides_first:
                visible &= (seen > 0) | (distances == 0)
            context = self.places(cache.group, seen, slots[0])
            keys, values = (part.transpose(0, 1).to(run.dtype) for part in cache.read(context))
            result[:] = _attend(run.transpose(0, 1), keys, values, visible, scale, cap, sinks).transpose(0, 1)
        return out


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """All are [head, position, size]."""
    if not cap and sinks is None:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )[0]
    scores = queries.float().unflatten(0, (len(keys), -1)) @ keys[:, None].float().mT * scale
    scores = soft_cap(scores, cap).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(len(keys), -1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
    return (weights.to(values.dtype) @ values[:, None]).flatten(0, 1)
