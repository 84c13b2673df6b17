"""Has Serve follow the router's demand, which reaches it through the replicas' statistics."""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from headrace.settings import Settings


def follow_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    demands = (context.aggregated_metrics or {}).get("demand", {}).values()
    least = 1 if context.total_num_requests else 0  # a replica may be reading weights
    wanted = max(math.ceil(max(demands)), least) if demands else context.target_num_replicas
    return max(wanted, context.config.min_replicas), {}


def autoscaling(settings: Settings) -> AutoscalingConfig:
    return AutoscalingConfig(
        min_replicas=settings.least_replicas,
        max_replicas=settings.max_replicas,
        upscale_delay_s=settings.scale_up_delay_s,
        downscale_delay_s=settings.scale_down_delay_s,
        look_back_period_s=3,
        metrics_interval_s=1,
        policy=AutoscalingPolicy(policy_function=f"{__name__}:{follow_demand.__name__}"),
    )
