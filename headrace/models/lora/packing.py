"""From an adapter's files to its row of the slot table, which `ops/lora.py` describes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from headrace.models.lora.peft import PeftAdapter, Update
from headrace.models.lora.sites import Part, Segment, Sites
from headrace.ops.batch import Ints
from headrace.ops.lora import RANK_STEP, SEGMENT, STRIP, Factors, header_bytes, pack_factors, round_up
from headrace.protocol.errors import StartupError


def load_adapter(folder: Path, sites: Sites, dtype: torch.dtype) -> Ints:
    adapter = PeftAdapter(folder)
    row = pack_adapter(adapter.update, sites, dtype)
    adapter.check_all_used()
    return row


def pack_adapter(find_update: Callable[[Part], Update | None], sites: Sites, dtype: torch.dtype) -> Ints:
    header = np.zeros(header_bytes(len(sites.segments)), np.uint8)
    entries = header[: len(sites.segments) * SEGMENT.itemsize].view(SEGMENT)
    pieces, offset = [torch.from_numpy(header).view(dtype)], len(header) // dtype.itemsize
    for index, segment in enumerate(sites.segments):
        if (update := find_update(segment.part)) is None:
            continue
        rank, module = update.a.shape[1], segment.part.module
        if rank > sites.most_rank * segment.part.rank_factor:
            raise StartupError(
                f"The adapter has rank {-(-rank // segment.part.rank_factor)} in {module}, "
                f"and --max-lora-rank is {sites.most_rank}."
            )
        pieces.append(numbers := pack_factors(_own_factors(update, segment)).to(dtype))
        if not numbers.isfinite().all():
            raise StartupError(
                f"The adapter's factors of {module} have a number that is not finite in {dtype}."
            )
        columns = segment.input_start, segment.inputs, segment.output_start, segment.outputs
        entries[index] = offset // STRIP, round_up(rank, RANK_STEP), *columns
        offset += len(numbers)
    row: Ints = torch.cat(pieces).view(torch.int32).numpy()
    return row


def _own_factors(update: Update, segment: Segment) -> Factors:
    columns = segment.part.columns
    a, b = update.a[..., columns.start : columns.stop].float(), update.b[:, segment.part.rows].mT
    return Factors(b, a) if segment.is_transposed else Factors(a, b)
