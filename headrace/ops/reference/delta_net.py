"""The definition of a gated delta net: a short convolution, then a matrix of state for each value head."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.ops.batch import Batch
from headrace.ops.parts import DeltaNet
from headrace.ops.reference.weights import normalize
from headrace.ops.table import NO_SNAPSHOT, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE


class State(NamedTuple):
    """In float32. Never changed in place."""

    matrices: Tensor  # [value heads, key size, value size]
    recent: Tensor  # the convolution's last inputs, [width - 1, channels]


@dataclass(slots=True)
class StateCache:
    group: int
    snapshots: Tensor  # float32 [block, matrices | recent]
    # By slot, then by the position at which its next run may start.
    running: dict[int, dict[int, State]] = field(default_factory=dict)


def state_bytes(net: DeltaNet) -> int:
    return 4 * (net.num_value_heads * net.key_size * net.value_size + (net.width - 1) * net.num_channels)


def allocate_states(net: DeltaNet, num_blocks: int, group: int, device: torch.device) -> StateCache:
    return StateCache(
        group, torch.empty(num_blocks, state_bytes(net) // 4, dtype=torch.float32, device=device)
    )


def recur(x: Tensor, net: DeltaNet, cache: StateCache, batch: Batch, table: SlotTable) -> Tensor:
    lengths, rows, results = table.states[:, 0].tolist(), iter(x.float()), []
    for slot, offset, count, _, first_unwritten in batch.runs.tolist():
        start, blocks = lengths[slot] + offset, table.blocks[cache.group, slot].tolist()
        if start == 0:
            state = _unpack(cache.snapshots.new_zeros(state_bytes(net) // 4), net)
        elif start == first_unwritten:
            state = _unpack(cache.snapshots[blocks[start // BLOCK_SIZE - 1]].clone(), net)
        else:
            state = cache.running[slot][start]
        cache.running[slot] = {}
        for end in range(start + 1, start + count + 1):
            result, state = _advance(next(rows), net, state)
            results.append(result)
            if end >= min(lengths[slot], start + count):
                cache.running[slot][end] = state
            if end % BLOCK_SIZE == 0 and (block := blocks[end // BLOCK_SIZE - 1]) != NO_SNAPSHOT:
                cache.snapshots[block] = torch.cat([each.flatten() for each in state])
    return torch.stack(results).to(x.dtype)


def _unpack(snapshot: Tensor, net: DeltaNet) -> State:
    shape = torch.Size([net.num_value_heads, net.key_size, net.value_size])
    matrices, recent = snapshot.tensor_split([shape.numel()])
    return State(matrices.view(shape), recent.view(net.width - 1, net.num_channels))


def _advance(row: Tensor, net: DeltaNet, state: State) -> tuple[Tensor, State]:
    heads, keys_size = net.num_value_heads, net.num_key_heads * net.key_size
    channels, z, b, a = row.split([net.num_channels, heads * net.value_size, heads, heads])
    window = torch.cat([state.recent, channels[None]])
    mixed = functional.silu((window * net.convolution.view(net.width, -1)).sum(0))
    both = mixed[: 2 * keys_size].view(2, net.num_key_heads, net.key_size)
    both = both * torch.rsqrt(both.square().sum(2, keepdim=True) + 1e-6)
    query, key = both.repeat_interleave(heads // net.num_key_heads, dim=1)[..., None]
    value = mixed[2 * keys_size :].view(heads, net.value_size)

    decay = torch.exp(net.decay_rates * functional.softplus(a + net.decay_biases))
    matrices = state.matrices * decay[:, None, None]
    correction = b.sigmoid()[:, None] * (value - (matrices * key).sum(1))
    matrices = matrices + key * correction[:, None]
    out = (matrices * query).sum(1) * net.key_size**-0.5
    return normalize(out, net.norm).flatten() * functional.silu(z), State(matrices, window[1:])
