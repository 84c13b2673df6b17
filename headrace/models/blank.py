"""Builds a decoder on the meta device, to check a model by its config before its weights are here."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.models.checkpoint import Checkpoint, Index
from headrace.models.config import Config
from headrace.models.decoder import Decoder
from headrace.models.families import load_decoder
from headrace.models.lora.sites import Sites
from headrace.models.sharding import WHOLE, Shard
from headrace.models.source import Source
from headrace.ops.interface import Backend
from headrace.ops.parts import Expert
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.reference.weights import Experts


class BlankCheckpoint(Checkpoint):
    """Has every tensor that is asked for. Vectors are ones, and the others have no values."""

    scheme = None

    def __init__(self) -> None:
        pass

    def __contains__(self, name: str) -> bool:
        return True

    def find(self, name: str) -> str:
        return name

    def layer_names(self) -> dict[str, str]:
        return {}

    def shape(self, name: str) -> None:
        return None

    def read(self, name: str, *shape: int, part: Index = ()) -> Tensor:
        return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta"))[part]


class BlankBackend(ReferenceBackend):
    def __init__(self, dtype: str = "bfloat16") -> None:
        super().__init__("meta", dtype)

    def load_experts(self, count: int, read: Callable[[int], Expert], has_sites: bool = False) -> Experts:
        """The first stands for all."""
        return Experts(*(each if each is None else self._allocate(each, count) for each in read(0)))  # type: ignore[arg-type]


def build_blank(
    config: Config,
    shard: Shard = WHOLE,
    mtp: bool = False,
    max_model_len: int = 16,
    backend: Backend | None = None,
    sites: Sites | None = None,
) -> Decoder:
    """Raises what loading would, but for faults in the weights."""
    return load_decoder(
        Source(config, BlankCheckpoint(), backend or BlankBackend(), max_model_len, shard, mtp, sites=sites)
    )
