"""Copies rows by their numbers, and tiles any kernel that treats each element by itself."""

import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 2048


def tile_rows(num_rows: int, size: int) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid, and the constants for `locate`."""
    columns = min(triton.next_power_of_2(size), _TILE_SIZE)
    rows = _TILE_SIZE // columns
    grid = triton.cdiv(num_rows, rows), triton.cdiv(size, columns)
    return grid, {"SIZE": size, "ROWS": rows, "COLUMNS": columns}


@triton.jit
def locate(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


def gather(source: Tensor, indices: Tensor, scale: float = 1.0) -> Tensor:
    """An index of -1 gives zeros, and one beyond `source` its last row."""
    out = source.new_empty(len(indices), source.shape[1])
    grid, tile = tile_rows(*out.shape)
    _gather[grid](source, indices, out, len(out), len(source), float(scale), STRIDE=source.stride(0), **tile)
    return out


def scatter(target: Tensor, indices: Tensor, rows: Tensor) -> None:
    """A row whose index is -1 is left out."""
    grid, tile = tile_rows(*rows.shape)
    _scatter[grid](target, indices, rows, len(rows), STRIDE=rows.stride(0), **tile)


@triton.jit(do_not_specialize=["num_rows", "num_sources"])
def _gather(
    source: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_sources: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    index = tl.minimum(tl.load(indices + row, row < num_rows, -1), num_sources - 1).to(tl.int64)
    values = tl.load(source + index * STRIDE + column, (index >= 0) & (column < SIZE), 0.0)
    scaled = (values.to(tl.float32) * scale).to(values.dtype)
    tl.store(out + row * SIZE + column, scaled, (row < num_rows) & (column < SIZE))


@triton.jit(do_not_specialize=["num_rows"])
def _scatter(
    target: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = locate(ROWS, COLUMNS)
    index = tl.load(indices + row, row < num_rows, -1).to(tl.int64)
    is_stored = (index >= 0) & (column < SIZE)
    values = tl.load(rows + row * STRIDE + column, is_stored)
    tl.store(target + index * SIZE + column, values.to(target.dtype.element_ty), is_stored)
