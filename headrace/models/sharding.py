"""One rank's slice of a model: some of its heads, and a part of each MLP. It loads like a smaller model."""

from copy import deepcopy
from pathlib import Path

import torch

from headrace.models.checkpoint import Checkpoint
from headrace.models.config import Config, is_fused
from headrace.protocol.errors import StartupError

_DIVIDED = ("num_key_value_heads", "num_attention_heads", "intermediate_size")
_BY_INPUT = ("o_proj", "down_proj")  # their results are summed over the ranks


def shard_config(config: Config, size: int) -> Config:
    if not is_fused(config):
        raise StartupError(
            f"--tensor-parallel needs the fused decoder, which cannot run {config.model_type}."
        )
    shard = deepcopy(config)
    for name in _DIVIDED:
        if (whole := getattr(config, name)) % size:
            raise StartupError(f"--tensor-parallel {size} does not divide the model's {name} of {whole}.")
        setattr(shard, name, whole // size)
    return shard


class Shard(Checkpoint):
    """Takes the shapes of `shard_config`."""

    def __init__(self, folder: Path, whole: Config, rank: int, size: int) -> None:
        super().__init__(folder)
        self._rank, self._size = rank, size
        queries, keys = (getattr(whole, name) * whole.head_dim for name in _DIVIDED[1::-1])
        self._merged = {"qkv_proj": [queries, keys, keys], "gate_up_proj": [whole.intermediate_size] * 2}

    def read(self, name: str, *shape: int) -> torch.Tensor:
        *_, projection, kind = name.split(".")
        if not projection.endswith("_proj"):
            return super().read(name, *shape)
        if projection in _BY_INPUT and kind == "bias":
            return super().read(name, *shape) * (self._rank == 0)
        if projection in _BY_INPUT:
            return (
                super().read(name, shape[0], shape[1] * self._size).chunk(self._size, 1)[self._rank].clone()
            )
        whole = super().read(name, shape[0] * self._size, *shape[1:])
        parts = whole.split(self._merged.get(projection, [len(whole)]))
        return torch.cat([part.chunk(self._size)[self._rank] for part in parts])
