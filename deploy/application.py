"""Builds the Serve application: gateway, router, replicas, and an embedder and a reranker if asked for."""

from hashlib import blake2b
from importlib.metadata import version
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from headrace.actors.embedder import EmbedderActor, RerankerActor
from headrace.actors.gateway import GatewayActor
from headrace.actors.replica import ReplicaActor
from headrace.deploy.autoscaling import autoscaling
from headrace.deploy.preflight import check_redis
from headrace.deploy.resources import Share, promised_nodes, replica_share
from headrace.protocol.cluster import CONTROL_VERSION
from headrace.protocol.errors import StartupError
from headrace.router.actor import RouterActor
from headrace.router.pin import pinning
from headrace.settings import Settings, load_settings

_COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 3,
    "graceful_shutdown_wait_loop_s": 0.5,
}
# Our actors never block their event loop, so Serve's extra threads would only add hops to each call.
_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "TOKENIZERS_PARALLELISM": "false",
    # Or a call to a dead node fails only after one to two seconds, which its stream would wait.
    "RAY_timeout_ms_task_wait_for_death_info": "0",
}
_UNLIMITED = 100_000  # the router's queue is the bound

_OF_THE_MODEL = {
    "model",
    "revision",
    "hf_overrides",
    "tokenizer",
    "quantize",
    "quantization",
    "max_model_len",
    "kv_cache_tokens",
    "kv_cache_dtype",
}


def live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _cluster_id(settings: Settings) -> str:
    """The same after a redeploy that keeps the model, so that the new router can use the old replicas."""
    facts = ray.get_runtime_context().get_session_name(), settings.model_dump_json(include=_OF_THE_MODEL)
    return blake2b(repr((version("headrace"), CONTROL_VERSION, *facts)).encode(), digest_size=8).hexdigest()


def _count_routers(num_replicas: int) -> int:
    """A second stands by where streams have another node to move to."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Labels"].get("headrace/role") != "head"]
    return min(2, num_replicas, max(len(nodes), 1))


def _placement(share: Share, num_ranks: int) -> dict[str, Any]:
    bundle = {"CPU": share.num_cpus} | ({"GPU": share.num_gpus} if share.num_gpus else {})
    group = {"placement_group_bundles": [bundle] * num_ranks, "placement_group_strategy": "STRICT_PACK"}
    return group if num_ranks > 1 else {}


def app(arguments: dict[str, Any]) -> Application:
    """For a Serve config, whose `args` are settings. The node's HEADRACE_* variables add to them."""
    settings = load_settings(**arguments)
    settings.keyspace()
    if not (settings.all_keys or settings.allow_unauthenticated):
        raise StartupError(
            "Serve's proxy listens beyond loopback: set `api_key`, or `allow_unauthenticated`."
        )
    check_redis(settings, may_be_away=True)
    return build(settings, nodes=promised_nodes(settings, live_nodes()))


def build(
    settings: Settings, listen: bool = False, nodes: list[dict[str, float]] | None = None
) -> Application:
    """With `listen`, the gateways run on the caller's node and listen on the settings' host and port."""
    share = replica_share(settings, nodes or live_nodes())
    settings = settings.model_copy(update={"threads": share.threads})
    cluster_id = _cluster_id(settings)
    light: dict[str, Any] = {"num_cpus": 0, "runtime_env": {"env_vars": _ENVIRONMENT}}
    aside = light | {"label_selector": {"headrace/role": "!head"}}
    here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}} if listen else {}
    scales = settings.max_replicas is not None
    count = {"autoscaling_config": autoscaling(settings)} if scales else {"num_replicas": share.replicas}

    replicas = serve.deployment(
        ReplicaActor,
        name="replica",
        max_ongoing_requests=_UNLIMITED,
        request_router_config=pinning(),
        **count,
        ray_actor_options=light | {"num_cpus": share.num_cpus, "num_gpus": share.num_gpus},
        **_placement(share, settings.tensor_parallel),
        **_COMMON,
    ).bind(settings, cluster_id)
    routers = settings.routers or _count_routers(share.replicas)
    router = serve.deployment(
        RouterActor,
        name="router",
        max_ongoing_requests=_UNLIMITED,
        num_replicas=routers,
        **({"max_replicas_per_node": 1, "request_router_config": pinning()} if routers > 1 else {}),
        ray_actor_options=aside,
        **_COMMON,
    ).bind(settings, cluster_id, replicas)
    encoding = serve.deployment(max_ongoing_requests=_UNLIMITED, ray_actor_options=aside, **_COMMON)
    embedder = (
        encoding(EmbedderActor).options(name="embedder").bind(settings) if settings.embedding_model else None
    )
    reranker = (
        encoding(RerankerActor).options(name="reranker").bind(settings) if settings.rerank_model else None
    )
    return serve.deployment(
        GatewayActor,
        name="gateway",
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=600,  # an OpenAI client cannot attach again
        num_replicas=settings.gateways,
        **({"max_replicas_per_node": 1} if settings.gateways > 1 and not listen else {}),
        ray_actor_options=aside | here,
        **_COMMON,
    ).bind(settings, router, embedder, listen, reranker)
