"""Tensor parallelism: processes on one machine that each hold a slice of every layer.

Rank 0 has the engine. It sends each batch to the others, which run the same pass and keep nothing else.
"""

import os
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from headrace.ops.batch import Batch
from headrace.ops.interface import Forward


class Ranks:
    """Returns once all `size` have joined. `meeting` is a new file's path, the same for all."""

    def __init__(self, rank: int, size: int, meeting: str, device: str, repeatable: bool) -> None:
        self.rank, self.size, self._repeatable = rank, size, repeatable
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(
            backend, f"file://{meeting}", rank=rank, world_size=size, timeout=timedelta(minutes=10)
        )
        self._control = dist.new_group(backend="gloo", timeout=timedelta(days=10_000))  # it waits while idle
        self.total(torch.zeros(1, device=device)).item()  # NCCL connects at its first use, through the file

    def total(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. An all-reduce chooses its order by the size of the batch."""
        if x.numel() and self._repeatable and self.size > 2:
            dist.all_gather(parts := [torch.empty_like(x) for _ in range(self.size)], x)
            return sum(parts[1:], parts[0].float()).to(x.dtype)
        if x.numel():
            dist.all_reduce(x)
        return x

    def least(self, number: int) -> int:
        dist.all_reduce(numbers := torch.tensor([number]), dist.ReduceOp.MIN, self._control)
        return int(numbers)

    def lead(self, forward: Forward) -> Forward:
        def run(batch: Batch) -> torch.Tensor:
            dist.broadcast_object_list([batch], 0, self._control)
            try:
                return forward(batch)
            except torch.OutOfMemoryError as error:
                raise RuntimeError(
                    "Out of memory within a pass, which the other ranks cannot leave."
                ) from error

        return run

    def follow(self, forward: Forward) -> NoReturn:
        """Raises when another rank is gone."""
        while True:
            dist.broadcast_object_list(received := [Batch()], 0, self._control)
            forward(received[0])
