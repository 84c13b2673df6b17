"""A gated delta net in three kernels: the convolution, the recurrence, and the gated norm.

The recurrence takes one position at a time, in one compiled loop, so its bits are the same in any chunking.
The columns of a state are independent, so a single warp keeps a few in registers, and even one prompt fills
the GPU. Between the kernels, each step has a float32 row of [queries | keys | values | each head's decay and
beta].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda.delta_plan import (
    BASE,
    COMMIT,
    END,
    FIRST_STEP,
    READ,
    ROW,
    SOURCE,
    START,
    TAP_WIDTH,
    WALK_SLOT,
    WALK_WIDTH,
    WRITE,
    Plan,
    StateCache,
    find_snapshot,
)
from headrace.ops.cuda.norm import arguments, inverse_rms
from headrace.ops.parts import DeltaNet
from headrace.protocol.blocks import BLOCK_SIZE

_COLUMNS = 8  # of a state, for each program
_WALKS_AT_ONCE = 32
_STEPS = 8  # for each program of the other two kernels
_BLOCK = tl.constexpr(BLOCK_SIZE)


def recur(x: Tensor, net: DeltaNet, cache: StateCache, plan: Plan) -> Tensor:
    sizes: dict[str, Any] = {
        "KEY_HEADS": net.num_key_heads,
        "VALUE_HEADS": net.num_value_heads,
        "KEY_SIZE": net.key_size,
        "VALUE_SIZE": net.value_size,
        "STRIDE": cache.inputs.shape[1],
    }
    steps = x.new_empty(len(plan.taps), cache.inputs.shape[1], dtype=torch.float32)
    out = x.new_empty(len(x), net.num_value_heads * net.value_size)
    by_head = (triton.cdiv(len(x), _STEPS), 2 * net.num_key_heads + net.num_value_heads)
    wide = triton.next_power_of_2(max(net.key_size, net.value_size))
    tile = {"X_STRIDE": x.stride(0), "WIDTH": net.width, "WIDE": wide, "STEPS": _STEPS}

    _convolve[by_head](
        *(x, cache.inputs, steps, plan.taps, plan.num_steps),
        *(net.convolution, net.decay_rates, net.decay_biases),
        **sizes | tile,
    )
    num_walks = min(len(x), len(plan.walks))
    num_tiles = net.num_value_heads * triton.cdiv(net.value_size, _COLUMNS)
    _recur[num_tiles, min(num_walks, _WALKS_AT_ONCE)](
        *(steps, cache.states, plan.walks, plan.blocks, num_walks, *plan.blocks.shape),
        **sizes,
        KEY_WIDE=triton.next_power_of_2(net.key_size),
        COLUMNS=_COLUMNS,
        num_warps=1,
        enable_fp_fusion=True,  # from Triton 3.10 on, it is not the default
    )
    _gate_and_keep[by_head](
        *(x, cache.inputs, steps, plan.taps, plan.ring_rows, plan.num_steps, out),
        *arguments(net.norm),
        **sizes | tile,
    )
    return out


@triton.jit
def _head_channels(
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's value head, negative for queries and keys; its channels; and which of them exist."""
    value_head, own = tl.program_id(1) - 2 * KEY_HEADS, tl.arange(0, WIDE)[None, :]
    size = tl.where(value_head < 0, KEY_SIZE, VALUE_SIZE)
    return value_head, 2 * KEY_HEADS * KEY_SIZE + value_head * size + own, own < size


@triton.jit
def _load_tap(
    in_x: tl.tensor, row: tl.tensor, in_cache: tl.tensor, read: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Two loads, since a choice between the pointers would hide their alignment from the compiler."""
    return tl.where(row >= 0, tl.load(in_x, mask & (row >= 0)), tl.load(in_cache, mask & (read >= 0), 0.0))


@triton.jit
def _convolve(
    x: tl.tensor,
    inputs: tl.tensor,
    steps: tl.tensor,
    taps: tl.tensor,
    num_steps: tl.tensor,
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    X_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    num_channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    head, channel, exists = _head_channels(KEY_HEADS, KEY_SIZE, VALUE_SIZE, WIDE)
    total = tl.load(num_steps)
    for first in range(tl.program_id(0) * STEPS, total, tl.num_programs(0) * STEPS):
        step = (first + tl.arange(0, STEPS)[:, None]).to(tl.int64)
        mixed = tl.full([STEPS, WIDE], 0, tl.float32)
        for number in tl.static_range(WIDTH):
            tap = taps + (step * WIDTH + number) * TAP_WIDTH
            row = tl.load(tap + ROW, step < total, -1).to(tl.int64)
            read = tl.load(tap + READ, step < total, -1).to(tl.int64)
            write = tl.load(tap + WRITE, step < total, -1).to(tl.int64)
            given = _load_tap(
                x + row * X_STRIDE + channel, row, inputs + read * STRIDE + channel, read, exists
            )
            tl.store(inputs + write * STRIDE + channel, given, (write >= 0) & exists)
            mixed += given.to(tl.float32) * tl.load(
                convolution + number * num_channels + channel, exists, 0.0
            )
        mixed *= tl.sigmoid(mixed)
        if head < 0:
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1)[:, None] + 1e-6)
        else:  # the last tap is the step's own input. In `x`, z lies before its b and a
            in_x = x + row * X_STRIDE + num_channels + VALUE_HEADS * VALUE_SIZE + head
            in_ring = inputs + read * STRIDE + num_channels + head
            b = _load_tap(in_x, row, in_ring, read, step < total).to(tl.float32)
            a = _load_tap(in_x + VALUE_HEADS, row, in_ring + VALUE_HEADS, read, step < total).to(tl.float32)
            a += tl.load(decay_biases + head)
            softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
            gates = steps + step * STRIDE + num_channels + 2 * head
            tl.store(gates, tl.exp(tl.load(decay_rates + head) * softplus), step < total)
            tl.store(gates + 1, tl.sigmoid(b), step < total)
        tl.store(steps + step * STRIDE + channel, mixed, (step < total) & exists)


@triton.jit(do_not_specialize=["num_walks", "num_slots", "blocks_width"])
def _recur(
    steps: tl.tensor,
    states: tl.tensor,
    walks: tl.tensor,
    blocks: tl.tensor,
    num_walks: tl.tensor,
    num_slots: tl.tensor,
    blocks_width: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    KEY_WIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Replaces each step's values with its outputs. A program's columns of a state lie together in memory."""
    tiles: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    state_size: tl.constexpr = VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    head, first_column = tl.program_id(0) // tiles, tl.program_id(0) % tiles * COLUMNS
    k, column = tl.arange(0, KEY_WIDE), tl.arange(0, COLUMNS)
    num_columns = tl.minimum(VALUE_SIZE - first_column, COLUMNS) if VALUE_SIZE % COLUMNS else COLUMNS
    in_state = (k[:, None] < KEY_SIZE) & (column[None, :] < num_columns)
    state_at = (
        states + (head * VALUE_SIZE + first_column) * KEY_SIZE + k[:, None] * num_columns + column[None, :]
    )
    query_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + k
    value_at = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + first_column + column
    gates_at = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE + 2 * head + tl.arange(0, 2)

    for number in range(tl.program_id(1), num_walks, tl.num_programs(1)):
        walk = walks + number * WALK_WIDTH
        slot, source = tl.load(walk + WALK_SLOT).to(tl.int64), tl.load(walk + SOURCE).to(tl.int64)
        base, start, commit = tl.load(walk + BASE), tl.load(walk + START), tl.load(walk + COMMIT)
        first_step = tl.load(walk + FIRST_STEP)
        state = tl.full([KEY_WIDE, COLUMNS], 0, tl.float32)
        if source >= 0:
            state = tl.load(state_at + source * state_size, in_state, 0.0)
        for index in tl.range(0, tl.load(walk + END) - base, num_stages=6):
            position, step = base + index, steps + (first_step + index).to(tl.int64) * STRIDE
            query = tl.load(step + query_at, k < KEY_SIZE, 0.0)[:, None]
            key = tl.load(step + KEY_HEADS * KEY_SIZE + query_at, k < KEY_SIZE, 0.0)[:, None]
            value = tl.load(step + value_at, column < num_columns, 0.0)
            decay, beta = tl.split(tl.load(step + gates_at))

            correction = beta * (value - decay * tl.sum(state * key, 0))
            state = tl.fma(key, correction[None, :], state * decay)
            tl.store(step + value_at, tl.sum(state * query, 0), column < num_columns)
            if position + 1 == commit:
                tl.store(state_at + slot * state_size, state, in_state)
            if (position + 1) % _BLOCK == 0:
                snapshot = find_snapshot(blocks + slot * blocks_width, position + 1, position >= start)
                if snapshot >= 0:
                    tl.store(state_at + (num_slots + snapshot).to(tl.int64) * state_size, state, in_state)


@triton.jit
def _gate_and_keep(
    x: tl.tensor,
    inputs: tl.tensor,
    steps: tl.tensor,
    taps: tl.tensor,
    ring_rows: tl.tensor,
    num_steps: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    X_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """It also copies the latest inputs to the rings, now that nothing reads those."""
    values_size: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    num_channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + values_size
    head, channel, exists = _head_channels(KEY_HEADS, KEY_SIZE, VALUE_SIZE, WIDE)
    total = tl.load(num_steps)
    for first in range(tl.program_id(0) * STEPS, total, tl.num_programs(0) * STEPS):
        step = (first + tl.arange(0, STEPS)[:, None]).to(tl.int64)
        row = tl.load(taps + (step * WIDTH + WIDTH - 1) * TAP_WIDTH + ROW, step < total, -1).to(tl.int64)
        ring_row = tl.load(ring_rows + step, step < total, -1).to(tl.int64)
        given, kept, is_kept = x + row * X_STRIDE, inputs + ring_row * STRIDE, ring_row >= 0
        tl.store(kept + channel, tl.load(given + channel, is_kept & exists), is_kept & exists)
        if head >= 0:
            b_and_a = num_channels + head + tl.arange(0, 2)[None, :] * VALUE_HEADS
            tl.store(kept + b_and_a, tl.load(given + values_size + b_and_a, is_kept), is_kept)

            column, is_live = tl.arange(0, WIDE)[None, :], (row >= 0) & exists
            result = tl.load(steps + step * STRIDE + channel, is_live, 0.0) * KEY_SIZE**-0.5
            result *= inverse_rms(result, epsilon, VALUE_SIZE)
            result *= tl.load(norm + column, exists, 0.0).to(tl.float32)
            z = tl.load(given + values_size + channel, is_live, 0.0).to(tl.float32)
            result *= z * tl.sigmoid(z)
            at = row * values_size + head * VALUE_SIZE + column
            tl.store(out + at, result.to(out.dtype.element_ty), is_live)
