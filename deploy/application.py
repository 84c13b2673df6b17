"""Builds the Serve application: gateway, router, replicas, and whichever other actors are asked for."""

import secrets
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from headrace.actors.embedder import EmbedderActor, RerankerActor
from headrace.actors.gateway import GatewayActor
from headrace.actors.manager import ManagerActor
from headrace.deploy.launcher import Launcher
from headrace.deploy.preflight import check_redis
from headrace.deploy.replicas import ASIDE, COMMON, bind_replicas
from headrace.deploy.resources import live_nodes, plan_shares
from headrace.protocol.cluster import CONTROL_VERSION
from headrace.protocol.errors import StartupError
from headrace.router.actor import RouterActor
from headrace.router.pin import pinning
from headrace.settings import Settings, load_settings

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


def _cluster_id(settings: Settings) -> str:
    """The same after a redeploy that keeps the model, so that the new router can use the old replicas.

    A cluster with a registry gets a new one each time, and so starts again from its settings.
    """
    if settings.has_manager:
        return secrets.token_hex(8)
    facts = ray.get_runtime_context().get_session_name(), settings.model_dump_json(include=_OF_THE_MODEL)
    return blake2b(repr((version("headrace"), CONTROL_VERSION, *facts)).encode(), digest_size=8).hexdigest()


def _count_routers(num_replicas: int) -> int:
    """A second stands by where streams have another node to move to."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Labels"].get("headrace/role") != "head"]
    return max(min(2, num_replicas, len(nodes)), 1)


def app(arguments: dict[str, Any]) -> Application:
    """For a Serve config, whose `args` are settings. The node's HEADRACE_* variables add to them."""
    settings = load_settings(**arguments)
    settings.keyspace()
    if not (settings.all_keys or settings.allow_unauthenticated):
        raise StartupError(
            "Serve's proxy listens beyond loopback: set `api_key`, or `allow_unauthenticated`."
        )
    check_redis(settings, may_be_away=True)
    return build(settings, may_grow=True)


def build(
    settings: Settings, listen: bool = False, may_grow: bool = False, directory: Path | None = None
) -> Application:
    """With `listen`, the gateways run on the caller's node and listen on the settings' host and port.

    With `may_grow`, nodes are added for replicas that find none. Relative paths start at `directory`.
    """
    share, *_ = shares = plan_shares(settings, live_nodes(), may_grow)
    cluster_id = _cluster_id(settings)
    here = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}} if listen else {}

    replicas = bind_replicas(settings, share, cluster_id)
    routers = settings.routers or _count_routers(sum(each.replicas for each in shares))
    router = serve.deployment(
        RouterActor,
        name="router",
        num_replicas=routers,
        **({"max_replicas_per_node": 1, "request_router_config": pinning()} if routers > 1 else {}),
        ray_actor_options=ASIDE,
        **COMMON,
    ).bind(settings, cluster_id, replicas)
    encoding, with_threads = (
        serve.deployment(ray_actor_options=ASIDE, **COMMON),
        settings.model_copy(update={"threads": share.threads}),
    )
    embedder = (
        encoding(EmbedderActor).options(name="embedder").bind(with_threads)
        if settings.embedding_model
        else None
    )
    reranker = (
        encoding(RerankerActor).options(name="reranker").bind(with_threads) if settings.rerank_model else None
    )
    manager = None
    if settings.has_manager:  # beside the gateways, where the caller's paths are
        launcher = Launcher(settings, cluster_id, may_grow, directory or Path.cwd())
        managing = serve.deployment(ManagerActor, name="manager", ray_actor_options=ASIDE | here, **COMMON)
        manager = managing.bind(settings, cluster_id, launcher, router, replicas)
    return serve.deployment(
        GatewayActor,
        name="gateway",
        graceful_shutdown_timeout_s=600,  # an OpenAI client cannot attach again
        num_replicas=settings.gateways,
        **({"max_replicas_per_node": 1} if settings.gateways > 1 and not listen else {}),
        ray_actor_options=ASIDE | here,
        **COMMON,
    ).bind(settings, router, embedder, listen, reranker, manager, cluster_id)
