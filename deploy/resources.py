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


def live_nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def plan_shares(settings: Settings, live: list[dict[str, float]], may_grow: bool = False) -> list[Share]:
    """Of each model that the settings name, the main one first."""
    models = settings.all_models()
    return [share_of(own, [each for each in models if each is not own], live, may_grow) for own in models]


def share_of(
    settings: Settings, others: list[Settings], live: list[dict[str, float]], may_grow: bool
) -> Share:
    """Of one model. With `may_grow`, nodes are added for replicas that find none."""
    if may_grow and (nodes := promised_nodes(settings, live)) is not live:
        return replica_share(settings, nodes)
    return replica_share(settings, live, sum(_most_replicas(each) * each.tensor_parallel for each in others))


def _most_replicas(settings: Settings) -> int:
    return (settings.max_replicas or settings.least_replicas) + settings.prefill_replicas


def replica_share(settings: Settings, nodes: list[dict[str, float]], num_others: int = 0) -> Share:
    """`nodes` has the resources of each Ray node. A replica's ranks share a node.

    `num_others` is the most ranks that other models' replicas have.
    """
    ranks, gpus = settings.tensor_parallel, [int(node.get("GPU", 0)) for node in nodes]
    if ranks > 1 and settings.num_gpus < 1:
        raise StartupError("--tensor-parallel needs a whole GPU for each rank, so --num-gpus must be 1.")
    if any(gpus) and settings.backend != "cpu":
        room = sum(count * int(1 / settings.num_gpus + 1e-6) // ranks for count in gpus)
        takes_all = settings.replicas is None and not (settings.max_replicas or settings.models)
        replicas = max(room - settings.prefill_replicas, 1) if takes_all else settings.least_replicas
        if (count := max(replicas, 1) + settings.prefill_replicas) > room:
            raise StartupError(
                f"{count} replicas need {ranks * settings.num_gpus:g} GPUs each on one node, "
                f"and the cluster has {sum(gpus)}, with room for {room}."
            )
        return Share(replicas, settings.threads or 1, settings.num_gpus, settings.num_gpus)
    if settings.backend == "cuda":
        raise StartupError("--backend cuda needs a GPU, and no node of the Ray cluster offers one.")
    cores, replicas = [node["CPU"] for node in nodes if node.get("CPU")], settings.least_replicas
    if not cores:
        raise StartupError("No node of the Ray cluster offers a CPU.")
    fair = min(cores) / math.ceil((_most_replicas(settings) + num_others / ranks) / len(cores)) / ranks
    threads = settings.threads or max(int(fair), 1)
    # Replicas may share a core. Ray takes a fraction only below one, to four places.
    return Share(replicas, threads, min(threads, int(fair)) or math.floor(fair * 1e4) / 1e4, 0)


def promised_nodes(settings: Settings, live: list[dict[str, float]]) -> list[dict[str, float]]:
    """A node for each replica, where the settings say what one needs. Under KubeRay, none may be up yet."""
    ranks, count = (
        settings.tensor_parallel,
        settings.max_replicas or settings.replicas or int(bool(settings.models)),
    )
    if settings.prefill_replicas and (count or settings.backend != "cuda"):
        count = (count or 1) + settings.prefill_replicas
    if settings.backend == "cuda":
        return [{"GPU": ranks}] * count if count else live
    finds_gpus = settings.backend != "cpu" and any(node.get("GPU") for node in live)
    return [{"CPU": settings.threads * ranks}] * (count or 1) if settings.threads and not finds_gpus else live


def check_free(settings: Settings, nodes: list[dict[str, float]], free: dict[str, float]) -> None:
    check_room(list(zip(settings.all_models(), plan_shares(settings, nodes), strict=True)), free)


def check_room(models: list[tuple[Settings, Share]], free: dict[str, float]) -> None:
    """Serve would wait for the resources for ever, and say nothing."""
    gpus, cpus = 0.0, 0.0
    for settings, share in models:
        num_ranks = (share.replicas + settings.prefill_replicas) * settings.tensor_parallel
        gpus, cpus = gpus + num_ranks * share.num_gpus, cpus + num_ranks * share.num_cpus
    for name, needed, flag in (("GPU", gpus, "--replicas"), ("CPU", cpus, "--threads")):
        available = free.get(name, 0)
        if needed > available + 1e-6:
            raise StartupError(
                f"The replicas need {needed:g} {name}s, and Ray has {available:g} free. Lower {flag}."
            )
