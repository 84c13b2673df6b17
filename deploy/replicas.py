"""The Serve deployment of one model's replicas."""

from typing import Any

from ray import serve
from ray.serve import Application

from headrace.actors.replica import ReplicaActor
from headrace.deploy.autoscaling import autoscaling
from headrace.deploy.resources import Share
from headrace.protocol.registry import MAIN_MODEL
from headrace.router.pin import pinning
from headrace.settings import Settings

COMMON: dict[str, Any] = {
    "logging_config": {"enable_access_log": False},
    "health_check_period_s": 3,
    "graceful_shutdown_wait_loop_s": 0.5,
    "max_ongoing_requests": 100_000,  # the router's queue is the bound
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
LIGHT: dict[str, Any] = {"num_cpus": 0, "runtime_env": {"env_vars": _ENVIRONMENT}}
ASIDE = LIGHT | {"label_selector": {"headrace/role": "!head"}}
_DRAIN_S = 30  # the router gives streams 10 s to finish, and the handover then takes at most 15


def bind_replicas(settings: Settings, share: Share, cluster_id: str, model: str = MAIN_MODEL) -> Application:
    """`settings` are the model's own, and `model` is its key."""
    scales = settings.max_replicas is not None
    count = {"autoscaling_config": autoscaling(settings)} if scales else {"num_replicas": share.replicas}
    reserved = LIGHT | {"num_cpus": share.num_cpus, "num_gpus": share.num_gpus}
    common = COMMON | _placement(share, settings.tensor_parallel)
    common |= {
        "ray_actor_options": reserved if share.num_cpus else ASIDE,
        "graceful_shutdown_timeout_s": _DRAIN_S,
    }
    arguments, prefillers = (settings.model_copy(update={"threads": share.threads}), cluster_id, model), None
    if settings.prefill_replicas:
        prefilling = serve.deployment(
            ReplicaActor, name="prefill", num_replicas=settings.prefill_replicas, **common
        )
        prefillers = prefilling.bind(*arguments, is_prefiller=True)
    decoding = serve.deployment(
        ReplicaActor, name="replica", request_router_config=pinning(), **count, **common
    )
    return decoding.bind(*arguments, prefillers=prefillers)


def _placement(share: Share, num_ranks: int) -> dict[str, Any]:
    bundle = {"CPU": share.num_cpus} | ({"GPU": share.num_gpus} if share.num_gpus else {})
    group = {"placement_group_bundles": [bundle] * num_ranks, "placement_group_strategy": "STRICT_PACK"}
    return group if num_ranks > 1 else {}
