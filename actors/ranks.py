"""The actors that hold the other slices of a tensor-parallel replica."""

import asyncio
import logging
import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

if TYPE_CHECKING:
    from headrace.engine.config import EngineConfig
    from headrace.engine.ranks import Ranks

logger = logging.getLogger(__name__)


def own_gpus() -> list[str]:
    """As CUDA names them. Ray has mapped them through the node's own CUDA_VISIBLE_DEVICES."""
    return [str(gpu) for gpu in ray.get_gpu_ids()]


def reveal_gpus(team_gpus: list[str]) -> None:
    """NCCL's peer-to-peer needs to see them all. This rank's comes first, as device 0 of every thread.

    CUDA reads the variable only once, as it initializes.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own_gpus() + team_gpus))


class RankActor:
    def own_gpus(self) -> list[str]:
        return own_gpus()

    def reveal_gpus(self, team_gpus: list[str]) -> None:
        reveal_gpus(team_gpus)

    def follow(self, folder: Path, config: "EngineConfig", rank: int, size: int, meeting: str) -> None:
        from headrace.engine.ranks import Ranks
        from headrace.engine.runner import Runner

        ranks = Ranks(rank, size, meeting, config.device, config.repeatable)
        try:
            Runner(folder, config, ranks).follow()
        except Exception:
            logger.exception("Rank %d has failed.", rank)
            os._exit(1)  # which closes its sockets, or the others would wait for it


class Team:
    """Starts an actor in each other bundle of the replica's placement group. They end with the replica."""

    def __init__(self) -> None:
        group, kind = ray.util.get_current_placement_group(), ray.remote(RankActor)
        self._actors = [
            kind.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote()
            for rank, bundle in enumerate(group.bundle_specs[1:], 1)
        ]
        self._meeting = Path(tempfile.gettempdir(), f"headrace-ranks-{secrets.token_hex(16)}")

    async def share_gpus(self) -> None:
        """Ray shows each actor only its own GPU. Call this before anything initializes CUDA."""
        if not own_gpus():
            return
        others = await asyncio.gather(*(actor.own_gpus.remote() for actor in self._actors))
        team_gpus = own_gpus() + [gpu for gpus in others for gpu in gpus]
        await asyncio.gather(*(actor.reveal_gpus.remote(team_gpus) for actor in self._actors))
        reveal_gpus(team_gpus)

    def start(self, folder: Path, config: "EngineConfig") -> "Ranks":
        """Has the others load their slices, and joins them as rank 0."""
        from headrace.engine.ranks import Ranks
        from headrace.models.config import read_config
        from headrace.models.loading import check_divisible

        size, meeting = len(self._actors) + 1, str(self._meeting)
        check_divisible(read_config(folder), size)  # to refuse it before anyone waits
        self._calls = [  # each ends only by failing
            actor.follow.remote(folder, config, rank, size, meeting)
            for rank, actor in enumerate(self._actors, 1)
        ]
        return Ranks(0, size, meeting, config.device, config.repeatable)

    def watch(self, crash: Callable[[Exception], None]) -> None:
        """Once all have loaded. NCCL would wait for a dead rank, and so would an idle engine."""
        self._meeting.unlink(missing_ok=True)
        for call in self._calls:
            call.future().add_done_callback(
                lambda done: crash(RuntimeError(f"A rank failed: {done.exception()}"))
            )
