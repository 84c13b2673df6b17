"""What each replica asks Ray for."""

import math
from typing import NamedTuple

from headrace.protocol.errors import StartupError
from headrace.settings import Settings


class Share(NamedTuple):
    threads: int
    num_cpus: float
    num_gpus: int


def replica_share(settings: Settings, nodes: list[dict[str, float]]) -> Share:
    """`nodes` has the resources of each Ray node."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and settings.backend != "cpu":
        if settings.replicas > gpus:
            raise StartupError(f"{settings.replicas} replicas need a GPU each, and the cluster has {gpus}.")
        return Share(settings.threads or 1, 1, 1)
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    if not cores:
        raise StartupError("No node of the Ray cluster offers a CPU.")
    fair = min(cores) / math.ceil(settings.replicas / len(cores))
    threads = settings.threads or max(int(fair), 1)
    # Replicas may share a core. Ray takes a fraction only below one, to four places.
    return Share(threads, min(threads, int(fair)) or math.floor(fair * 1e4) / 1e4, 0)


def check_free(settings: Settings, nodes: list[dict[str, float]], free: dict[str, float]) -> None:
    """Serve would wait for the resources for ever, and say nothing."""
    share = replica_share(settings, nodes)
    for name, each, flag in (("GPU", share.num_gpus, "--replicas"), ("CPU", share.num_cpus, "--threads")):
        needed, available = each * settings.replicas, free.get(name, 0)
        if needed > available + 1e-6:
            raise StartupError(
                f"The replicas need {needed:g} {name}s, and Ray has {available:g} free. Lower {flag}."
            )
