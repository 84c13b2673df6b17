"""Tensor parallelism: processes on one machine that each hold a slice of every layer.

Rank 0 has the engine. The others repeat its calls to the runner, so each has the same slot table and
samples the same tokens.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from headrace.protocol.errors import StartupError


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
        # For the threads that copy blocks, beside the steps.
        self._copies = dist.new_group(backend="gloo", timeout=timedelta(days=10_000))
        self._check_total(device)

    def total(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. An all-reduce chooses its order by the size of the batch."""
        if x.numel() and self._repeatable and self.size > 2:
            dist.all_gather(parts := [torch.empty_like(x) for _ in range(self.size)], x)
            return sum(parts[1:], parts[0].float()).to(x.dtype)
        if x.numel():
            dist.all_reduce(x)
        return x

    def least(self, number: int, of_copies: bool = False) -> int:
        group = self._copies if of_copies else self._control
        dist.all_reduce(numbers := torch.tensor([number]), dist.ReduceOp.MIN, group)
        return int(numbers)

    def broadcast(self, message: Any = None, of_copies: bool = False) -> Any:
        """Rank 0's. Raises when another rank is gone."""
        dist.broadcast_object_list(messages := [message], 0, self._copies if of_copies else self._control)
        return messages[0]

    def _check_total(self, device: str) -> None:
        """A faulty link between GPUs can give wrong sums and no error. NCCL picks its route by the size."""
        is_right = True
        for size in (64, 1 << 22):
            pattern = torch.arange(size, device=device).remainder(251).float()
            is_right &= torch.equal(
                self.total(pattern * (self.rank + 1)), pattern * sum(range(self.size + 1))
            )
        if not self.least(int(is_right)):
            raise StartupError("The all-reduce between the ranks gives wrong sums. Try NCCL_P2P_DISABLE=1.")
