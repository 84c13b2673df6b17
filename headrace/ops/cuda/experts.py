"""A mixture of experts: two grouped matrix products, then each row's weighted sum.

A tile is some of one expert's pairs by some of its outputs. A fixed number of programs share the tiles, which
they find from the experts' counts, so an expert that nobody chose is not read. As in `matmul.py`, the weights
are the left operand and every sum has one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.cuda import hardware, quantized_matmul
from headrace.ops.cuda.activation import gate
from headrace.ops.cuda.decoding import rescale, sum_products
from headrace.ops.cuda.inputs import Inputs, reorder, round_rows
from headrace.ops.cuda.lora import RowAdapters
from headrace.ops.cuda.matmul import Tile, all_tiles, finish, list_outputs
from headrace.ops.cuda.packing import Packed
from headrace.ops.cuda.routing import COUNT_STRIDE, Choices
from headrace.ops.cuda.rows import locate, tile_rows
from headrace.ops.lora import ExpertSites
from headrace.ops.parts import Activation
from headrace.ops.quantized import Code, Weight
from headrace.ops.reference.weights import Experts

# Two programs of these fit a multiprocessor, and one loads while the other starts.
_TILES = (
    Tile(64, 16, 128, 4, 5),
    Tile(64, 32, 128, 4, 4),
    Tile(128, 64, 64, 4, 4),
)
_LARGEST = Tile(256, 128, 64, 8, 4)
_LARGEST_WITHOUT_WGMMA = Tile(128, 128, 64, 8, 4)


def choose_tile(choices: Choices, dtype: torch.dtype, agreeing: tuple[Tile, ...]) -> Tile:
    """The smallest that holds twice an average expert's pairs. `agreeing` has the widths that may be used."""
    if dtype == torch.float32:
        return all_tiles(dtype)[0]
    num_rows, num_pairs = len(choices.weights), choices.weights.numel()
    wanted = min(num_rows, 2 * num_pairs / len(choices.counts))
    has_wgmma = hardware.describe(choices.weights.device).has_wgmma
    largest = _LARGEST if has_wgmma else _LARGEST_WITHOUT_WGMMA
    tiles = [tile for tile in (*_TILES, largest) if tile.rows in {each.rows for each in agreeing}]
    return next((tile for tile in tiles if tile.rows >= wanted), tiles[-1])


def mix(
    x: Tensor,
    choices: Choices,
    experts: Experts,
    activation: Activation,
    tile: Tile,
    rounds_inputs: bool = False,
    sites: ExpertSites | None = None,
    adapters: RowAdapters | None = None,
) -> Tensor:
    """A padding row's result is zeros. `rounds_inputs` applies to the weights that ask for it."""

    def prepare(rows: Tensor, matrices: Weight) -> Inputs:
        if not isinstance(matrices, Packed):
            return Inputs(rows)
        if rounds_inputs and matrices.rounds_inputs:
            return round_rows(rows, matrices)
        return Inputs(rows if matrices.order is None else reorder(rows, matrices, choices.experts))

    gate_up, down, gate_up_bias, down_bias = experts
    if sites and adapters:  # they add before the activation
        halves = _multiply(prepare(x, gate_up), choices, gate_up, gate_up_bias, tile, x.dtype)
        gates, values = adapters.add(halves, x, sites.gate_up, choices).chunk(2, dim=1)
        inner = gate(gates, values, activation)
    else:
        inner = _multiply(prepare(x, gate_up), choices, gate_up, gate_up_bias, tile, x.dtype, activation)
    results = _multiply(prepare(inner, down), choices, down, down_bias, tile, x.dtype)
    if sites and adapters:
        adapters.add(results, inner, sites.down, choices)
    out, top_k = x.new_empty(x.shape), choices.weights.shape[1]
    grid, sides = tile_rows(*out.shape)
    _sum_choices[grid](results, choices.weights, choices.num_live, out, len(out), TOP_K=top_k, **sides)
    return out


def _multiply(
    inputs: Inputs,
    choices: Choices,
    matrices: Weight,
    biases: Tensor | None,
    tile: Tile,
    dtype: torch.dtype,
    activation: Activation | None = None,
) -> Tensor:
    """A row for each pair, from one for each row or pair. With an activation the matrices are gated."""
    x, (num_experts, outputs, size), (num_rows, top_k) = inputs.values, matrices.shape, choices.weights.shape
    num_pairs, gpu = num_rows * top_k, hardware.describe(x.device)
    out = x.new_empty(num_pairs, outputs if activation is None else outputs // 2, dtype=dtype)

    operands: tuple[object, ...] = matrices, None, None
    stage_bytes, most_warps = (tile.rows + tile.columns) * tile.step * x.itemsize, 8
    if isinstance(matrices, Packed):
        tile = [each for each in quantized_matmul.all_tiles(x, matrices) if each.rows <= tile.rows][-1]
        if x.itemsize == 1 and tile.rows == 128 and matrices.scales is not None:
            tile = tile._replace(columns=256, rows=64)  # the addresses of 128 rows' scales would spill
        operands, stage_bytes = matrices.operands, quantized_matmul.stage_bytes(tile, x, matrices)
        # A third program decodes while the others wait, if the registers hold it.
        most_warps = 12 if tile.rows == 16 and matrices.code != Code.FP4 else 8
    num_stages = min(tile.num_stages, gpu.shared_bytes // stage_bytes)
    num_resident = min(gpu.shared_bytes // (num_stages * stage_bytes), most_warps // tile.num_warps)
    most_row_tiles = min(num_pairs, num_experts + num_pairs // tile.rows)
    most_tiles = most_row_tiles * triton.cdiv(outputs, tile.columns)
    _grouped_linear[(min(most_tiles, num_resident * gpu.num_multiprocessors),)](
        *(*inputs, *operands, biases, out, choices.pairs, choices.counts, num_rows),
        X_STRIDE=x.stride(0),
        NUM_EXPERTS=num_experts,
        OUTPUTS=outputs,
        INPUTS=size,
        FORMAT=matrices.format if isinstance(matrices, Packed) else None,
        PAIRS_PER_ROW=num_pairs // len(x),
        ACTIVATION=None if activation is None else activation.value,
        LANES=triton.next_power_of_2(num_experts),
        COLUMNS=tile.columns,
        ROWS=tile.rows,
        STEP=tile.step,
        num_warps=tile.num_warps,
        num_stages=num_stages,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _grouped_linear(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    matrices: tl.tensor,
    scales: tl.tensor | None,
    row_scales: tl.tensor | None,
    biases: tl.tensor | None,
    out: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    size: tl.constexpr = OUTPUTS if ACTIVATION is None else OUTPUTS // 2
    lane = tl.arange(0, LANES)
    row_tiles = (tl.load(counts + lane * COUNT_STRIDE, lane < NUM_EXPERTS, 0) + ROWS - 1) // ROWS
    ends = tl.cumsum(row_tiles, 0) * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    for tile in range(tl.program_id(0), tl.max(ends), tl.num_programs(0)):
        expert = tl.sum((ends <= tile).to(tl.int32))
        index = tile - tl.max(tl.where(ends <= tile, ends, 0))
        count = tl.load(counts + expert * COUNT_STRIDE)
        # Tiles with the same weights are neighbours: they run together, and share them in the L2 cache.
        row_tile, column_tile = index % tl.cdiv(count, ROWS), index // tl.cdiv(count, ROWS)
        place = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
        pair_at, is_live = pairs + expert * num_rows + place, place < count
        row = tl.load(pair_at, is_live, 0).to(tl.int64) // PAIRS_PER_ROW

        own, first = list_outputs(column_tile, OUTPUTS, ACTIVATION, COLUMNS), expert.to(tl.int64) * OUTPUTS
        output = first + own

        if FORMAT is None:
            k = tl.arange(0, STEP)
            weight_at = matrices + first * INPUTS + (own * INPUTS + k[None, :])
            x_at = x + row * X_STRIDE + k[:, None]
            total = tl.full([COLUMNS, ROWS], 0, tl.float32)
            for start in range(0, INPUTS, STEP):
                if INPUTS % STEP:
                    a = tl.load(weight_at + start, k[None, :] < INPUTS - start, 0.0)
                    b = tl.load(x_at + start, is_live & (k[:, None] < INPUTS - start), 0.0)
                else:
                    a, b = tl.load(weight_at + start), tl.load(x_at + start, is_live, 0.0)
                total = tl.dot(a, b, total, input_precision="ieee")
        else:
            span: tl.constexpr = FORMAT.num_columns
            total = sum_products(
                matrices, scales, output, x, x_scales, row, is_live, 0, span, X_STRIDE, FORMAT, STEP
            )
            total = rescale(total, row_scales, output, x_scales, row, FORMAT)
        # Read again: held through the loop, the largest tile's pairs would spill.
        pair = tl.load(pair_at, is_live, 0, volatile=True).to(tl.int64)
        finish(total, biases, output, out + pair * size, is_live, column_tile, OUTPUTS, ACTIVATION)


@triton.jit(do_not_specialize=["num_rows"])
def _sum_choices(
    results: tl.tensor,
    weights: tl.tensor,
    num_live: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    is_live = row < tl.load(num_live)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        result = tl.load(results + pair * SIZE + column, is_live & (column < SIZE), 0.0)
        total += tl.load(weights + pair, is_live, 0.0) * result.to(tl.float32)
    tl.store(out + row * SIZE + column, total.to(out.dtype.element_ty), (row < num_rows) & (column < SIZE))
