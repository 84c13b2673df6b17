"""How many replicas there are, and what each asks Ray for."""

import math
from typing import NamedTuple

from headrace.protocol.errors import StartupError
from headrace.settings import Settings


class Share(NamedTuple):
    """All but `replicas` are for each rank."""

    replicas: int
    threads: int
    num_cpus: float
    num_gpus: float


def replica_share(settings: Settings, nodes: list[dict[str, float]]) -> Share:
    """`nodes` has the resources of each Ray node. A replica's ranks share a node."""
    ranks, gpus = settings.tensor_parallel, [int(node.get("GPU", 0)) for node in nodes]
    if ranks > 1 and settings.num_gpus < 1:
        raise StartupError("--tensor-parallel needs a whole GPU for each rank, so --num-gpus must be 1.")
    if any(gpus) and settings.backend != "cpu":
        room = sum(count * int(1 / settings.num_gpus + 1e-6) // ranks for count in gpus)
        replicas = settings.replicas or (1 if settings.max_replicas else max(room, 1))
        if replicas > room:
            raise StartupError(
                f"{replicas} replicas need {ranks * settings.num_gpus:g} GPUs each on one node, "
                f"and the cluster has {sum(gpus)}, with room for {room}."
            )
        return Share(replicas, settings.threads or 1, settings.num_gpus, settings.num_gpus)
    if settings.backend == "cuda":
        raise StartupError("--backend cuda needs a GPU, and no node of the Ray cluster offers one.")
    cores, replicas = [node["CPU"] for node in nodes if node.get("CPU")], settings.replicas or 1
    if not cores:
        raise StartupError("No node of the Ray cluster offers a CPU.")
    fair = min(cores) / math.ceil((settings.max_replicas or replicas) / len(cores)) / ranks
    threads = settings.threads or max(int(fair), 1)
    # Replicas may share a core. Ray takes a fraction only below one, to four places.
    return Share(replicas, threads, min(threads, int(fair)) or math.floor(fair * 1e4) / 1e4, 0)


def promised_nodes(settings: Settings, live: list[dict[str, float]]) -> list[dict[str, float]]:
    """A node for each replica, where the settings say what one needs. Under KubeRay, none may be up yet."""
    ranks, count = settings.tensor_parallel, settings.max_replicas or settings.replicas
    if settings.backend == "cuda":
        return [{"GPU": ranks}] * count if count else live
    finds_gpus = settings.backend != "cpu" and any(node.get("GPU") for node in live)
    return [{"CPU": settings.threads * ranks}] * (count or 1) if settings.threads and not finds_gpus else live


def check_free(settings: Settings, nodes: list[dict[str, float]], free: dict[str, float]) -> None:
    """Serve would wait for the resources for ever, and say nothing."""
    share = replica_share(settings, nodes)
    for name, each, flag in (("GPU", share.num_gpus, "--replicas"), ("CPU", share.num_cpus, "--threads")):
        needed, available = each * share.replicas * settings.tensor_parallel, free.get(name, 0)
        if needed > available + 1e-6:
            raise StartupError(
                f"The replicas need {needed:g} {name}s, and Ray has {available:g} free. Lower {flag}."
            )
