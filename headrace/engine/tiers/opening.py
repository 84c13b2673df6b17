"""Opens the tiers that an engine's settings ask for."""

import errno
import logging
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

from headrace.engine.config import EngineConfig
from headrace.engine.groups import Group
from headrace.engine.runner import Runner
from headrace.engine.tiers.disk import DiskTier
from headrace.engine.tiers.meter import Meter
from headrace.engine.tiers.tiers import Tiers
from headrace.protocol.blocks import HASH_VERSION
from headrace.protocol.errors import StartupError

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1  # raise it when a back end changes how a block is laid out, or the numbers in it


def open_tiers(
    runner: Runner, groups: list[Group], config: EngineConfig, seconds_to_compute: Callable[[int, int], float]
) -> Tiers:
    meter, layout, disk = Meter(), _layout(runner, groups, config), None
    if config.kv_offloading_dir:
        root, most_bytes = (
            Path(config.kv_offloading_dir).expanduser(),
            round(config.kv_offloading_dir_size * 2**30),
        )
        try:
            disk = DiskTier(root, most_bytes, layout, runner.info.fingerprint, runner.copier, meter)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise StartupError(f"--kv-offloading-dir {root} cannot be used: {error.strerror}.") from None
            logger.warning("This replica runs without a disk tier, since %s is full.", root)
    return Tiers(groups, runner.copier, meter, seconds_to_compute, disk, layout)


def _layout(runner: Runner, groups: list[Group], config: EngineConfig) -> bytes:
    """Covers all that decides a block's bytes, beside what its hash covers."""
    backend, copier = runner.backend, runner.copier
    facts = (
        (LAYOUT_VERSION, HASH_VERSION, runner.info.fingerprint),
        (
            backend.name,
            backend.variant,
            backend.dtype,
            config.enable_lora,
            config.mtp,
            config.image_processor,
        ),
        (copier.num_ranks, copier.plane_bytes, copier.chunk_blocks),
        [
            (tuple(kept), type(group).__name__)
            for kept, group in zip(runner.table.groups, groups, strict=True)
        ],
    )
    return blake2b(repr(facts).encode(), digest_size=16).digest()
