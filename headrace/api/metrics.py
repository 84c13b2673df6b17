"""The whole cluster's metrics in Prometheus's text format, under vLLM's names where it has them."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from headrace.api.gateway import Gateway
from headrace.api.overview import overview
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.registry import MAIN_MODEL
from headrace.protocol.tally import BUCKETS_CHOICES, BUCKETS_S, BUCKETS_STEP_TOKENS, BUCKETS_TOKENS, Buckets

Counts = dict[str, float]
Tallies = dict[str, tuple[str, Counts]]  # each replica's model and tally, and under "" the router's


class _Series(NamedTuple):
    key: str  # in a tally, or in the overview
    name: str
    about: str
    buckets: Buckets = BUCKETS_S  # if it is a histogram


# From each replica's tally.
_COUNTERS = (
    _Series("prompt_tokens", "vllm:prompt_tokens", "Prompt tokens, the cached ones too."),
    _Series("cached_tokens", "vllm:prompt_tokens_cached", "Prompt tokens that were cached."),
    _Series("prompt_tokens", "vllm:prefix_cache_queries", "Tokens looked up in the prefix cache."),
    _Series("cached_tokens", "vllm:prefix_cache_hits", "Tokens found there, in any tier."),
    _Series("output_tokens", "vllm:generation_tokens", "Output tokens."),
    _Series("preemptions", "vllm:num_preemptions", "Streams that gave up their blocks."),
    _Series("drafts", "vllm:spec_decode_num_draft_tokens", "Tokens that speculation guessed."),
    _Series("accepted", "vllm:spec_decode_num_accepted_tokens", "Guesses that were right."),
)
_HISTOGRAMS = (
    _Series("first_token", "vllm:time_to_first_token_seconds", "From submission to the first token."),
    _Series("next_token", "vllm:inter_token_latency_seconds", "Between a stream's tokens, in the engine."),
    _Series("per_token", "vllm:request_time_per_output_token_seconds", "A stream's mean of those."),
    _Series("whole", "vllm:e2e_request_latency_seconds", "From submission to the end."),
    _Series("queue", "vllm:request_queue_time_seconds", "From submission to a slot in the batch."),
    _Series("router_queue", "headrace:router_queue_time_seconds", "From submission to a replica."),
    _Series("prefill", "vllm:request_prefill_time_seconds", "From the slot to the first token."),
    _Series("decode", "vllm:request_decode_time_seconds", "From the first token to the end."),
    _Series("inference", "vllm:request_inference_time_seconds", "From the slot to the end."),
    _Series("prompt_length", "vllm:request_prompt_tokens", "A stream's prompt.", BUCKETS_TOKENS),
    _Series(
        "computed_length", "vllm:request_prefill_kv_computed_tokens", "Its uncached part.", BUCKETS_TOKENS
    ),
    _Series("output_length", "vllm:request_generation_tokens", "A stream's output.", BUCKETS_TOKENS),
    _Series("max_tokens", "vllm:request_params_max_tokens", "The limit on it.", BUCKETS_TOKENS),
    _Series("step_tokens", "vllm:iteration_tokens_total", "Tokens computed in a step.", BUCKETS_STEP_TOKENS),
    _Series("step", "headrace:step_time_seconds", "The length of a step."),
)
_TIER_COUNTERS = (
    _Series("tier_hit_tokens", "headrace:kv_tier_hit_tokens", "Prompt tokens that the tier gave."),
    _Series("tier_loaded_bytes", "headrace:kv_tier_loaded_bytes", "From the tier to the device."),
    _Series("tier_load_seconds", "headrace:kv_tier_load_seconds", "Spent on those loads."),
    _Series("tier_saved_bytes", "headrace:kv_tier_saved_bytes", "Written to the tier."),
    _Series("tier_save_seconds", "headrace:kv_tier_save_seconds", "Spent on those saves."),
    _Series("tier_failures", "headrace:kv_tier_failures", "Copies that ended early, or could not begin."),
)
# From the router's tally, which includes the gateways'.
_CLUSTER_COUNTERS = (
    _Series("moves", "headrace:migrations", "Streams that left a replica."),
    _Series("pauses", "headrace:fair_share_pauses", "Streams that gave way to another tenant."),
    _Series("unreadable", "headrace:unreadable_reports", "Reports that the router skipped."),
    _Series("dropped_log_lines", "headrace:request_log_dropped_lines", "Lines that its file did not take."),
)
_REQUEST_HISTOGRAMS = (
    _Series("choices", "vllm:request_params_n", "The streams of a request.", BUCKETS_CHOICES),
    _Series("longest_choice", "vllm:request_max_num_generation_tokens", "Its longest.", BUCKETS_TOKENS),
)
# From the overview.
_ROUTER_GAUGES = (
    _Series("queued", "headrace:router_queued_streams", "Streams that wait for a replica."),
    _Series("demand", "headrace:demand_replicas", "The replicas that the present load would fill."),
)
_MODEL_GAUGES = (
    _Series("queued", "headrace:model_queued_streams", "The model's streams that wait for a replica."),
    _Series("demand", "headrace:model_demand_replicas", "The replicas that the model's load would fill."),
    _Series("replicas", "headrace:model_replicas", "Its replicas that are up, but not for prefill."),
    _Series("min_replicas", "headrace:model_min_replicas", "Those that it should have when idle."),
    _Series("places", "headrace:model_max_num_seqs", "The streams that they can run at once."),
)
_TIERS = ("device", "host", "disk", "peer", "prefill")
_REASONS = ("eos", "stop", "length", "timeout", "low_confidence", "error", "abort")
_OUTCOMES = ("home", "moved", "prefix", "cold")
_OF_A_MODEL, _OF_A_REPLICA = ["model_name"], ["model_name", "replica"]


@dataclass
class _Cluster:
    overview: dict[str, Any]  # the content of /v1/cluster
    tallies: Tallies

    def collect(self) -> Iterator[Metric]:
        _, of_the_router = self.tallies[""]
        yield from self._of_the_router(of_the_router)
        yield from self._of_the_gateways(of_the_router)
        yield from self._of_the_models()
        yield from self._loads()
        yield from self._counts()

    def _of_the_router(self, tally: Counts) -> Iterator[Metric]:
        for each in _ROUTER_GAUGES:
            yield GaugeMetricFamily(each.name, each.about, float(self.overview["router"][each.key]))
        for each in _CLUSTER_COUNTERS:
            yield CounterMetricFamily(each.name, each.about, tally.get(each.key, 0))
        errors = CounterMetricFamily(
            "headrace:redis_errors", "Calls to Redis that failed.", labels=["process"]
        )
        for name, (_, own) in self.tallies.items():
            errors.add_metric([name or "router"], own.get("redis_errors", 0))
        errors.add_metric(["gateways"], tally.get("gateway_redis_errors", 0))
        yield errors
        routed = CounterMetricFamily("headrace:routing_decisions", "Streams placed.", labels=["outcome"])
        for outcome in _OUTCOMES:
            routed.add_metric([outcome], tally.get(f"routed {outcome}", 0))
        yield routed

    def _of_the_gateways(self, tally: Counts) -> Iterator[Metric]:
        """The keys are those of observer.py and gateway.py."""
        requests = CounterMetricFamily("http_requests", "Requests.", labels=["handler", "method", "status"])
        durations = HistogramMetricFamily(
            "http_request_duration_seconds", "Until the reply's last byte.", labels=["handler", "method"]
        )
        errors = CounterMetricFamily(
            "headrace:request_errors",
            "Requests that were refused or failed, also after their reply began.",
            labels=["handler", "status", "code", "model_name"],
        )
        for key, count in tally.items():
            match key.split(" ", 4):  # only a model's name, which comes last, may have spaces
                case ["http_requests", *labels]:
                    requests.add_metric(labels, count)
                case ["http_errors", *labels]:
                    errors.add_metric(labels, count)
                case ["http_seconds", handler, method]:
                    durations.add_metric([handler, method], *_histogram(tally, key, BUCKETS_S))
        yield from (requests, durations, errors)
        for each in _REQUEST_HISTOGRAMS:
            histogram = HistogramMetricFamily(each.name, each.about, labels=_OF_A_MODEL)
            for name in (model["name"] for model in self.overview["models"]):
                model_key = MAIN_MODEL if name == self.overview["model"]["name"] else name
                histogram.add_metric([name], *_histogram(tally, f"{each.key}[{model_key}]", each.buckets))
            yield histogram

    def _of_the_models(self) -> Iterator[Metric]:
        gauges = {
            each.key: GaugeMetricFamily(each.name, each.about, labels=_OF_A_MODEL) for each in _MODEL_GAUGES
        }
        asleep = GaugeMetricFamily("headrace:model_asleep", "1 from /sleep to /wake_up.", labels=_OF_A_MODEL)
        adapters = GaugeMetricFamily("headrace:loaded_adapters", "The model's adapters.", labels=_OF_A_MODEL)
        version = GaugeMetricFamily(
            "headrace:weight_version_info",
            "1 for what new streams get.",
            labels=[*_OF_A_MODEL, "weight_version"],
        )
        for model in self.overview["models"]:
            for key, gauge in gauges.items():
                gauge.add_metric([model["name"]], model[key])
            asleep.add_metric([model["name"]], model["state"] == "asleep")
            adapters.add_metric([model["name"]], len(model["adapters"]))
            version.add_metric([model["name"], model["weight_version"]], 1)
        yield from (*gauges.values(), asleep, adapters, version)

    def _loads(self) -> Iterator[Metric]:
        labels = _OF_A_REPLICA
        gauges = (
            GaugeMetricFamily("vllm:num_requests_running", "Streams in the batch.", labels=labels),
            GaugeMetricFamily("vllm:num_requests_waiting", "Streams that wait for blocks.", labels=labels),
            GaugeMetricFamily("vllm:kv_cache_usage_perc", "The KV cache in use, from 0 to 1.", labels=labels),
            GaugeMetricFamily("headrace:resident_adapters", "Adapters on the device.", labels=labels),
        )
        cache = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV cache's size.", labels=[*labels, "block_size", "num_gpu_blocks"]
        )
        for each in self.overview["replicas"]:
            own, capacity = [each["model"], each["id"]], each["kv_cache_tokens"]
            values = each["running"], each["queued"], each["kv_used_tokens"] / capacity, len(each["adapters"])
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric(own, value)
            cache.add_metric([*own, str(BLOCK_SIZE), str(capacity // BLOCK_SIZE)], 1)
        yield from (*gauges, cache)

    def _counts(self) -> Iterator[Metric]:
        main = self.overview["model"]["name"]
        replicas = [([model or main, name], tally) for name, (model, tally) in self.tallies.items() if name]
        ended = CounterMetricFamily(
            "vllm:request_success", "Streams ended.", labels=[*_OF_A_REPLICA, "finished_reason"]
        )
        for (own, tally), reason in product(replicas, _REASONS):
            ended.add_metric([*own, reason], tally.get(f"ended {reason}", 0))
        yield ended
        for each in _COUNTERS:
            counter = CounterMetricFamily(each.name, each.about, labels=_OF_A_REPLICA)
            for own, tally in replicas:
                counter.add_metric(own, tally.get(each.key, 0))
            yield counter
        for each in _TIER_COUNTERS:
            counter = CounterMetricFamily(each.name, each.about, labels=[*_OF_A_REPLICA, "tier"])
            for (own, tally), tier in product(replicas, _TIERS):
                if each.key == "tier_hit_tokens" or f"{each.key} {tier}" in tally:
                    counter.add_metric([*own, tier], tally.get(f"{each.key} {tier}", 0))
            yield counter
        for each in _HISTOGRAMS:
            histogram = HistogramMetricFamily(each.name, each.about, labels=_OF_A_REPLICA)
            for own, tally in replicas:
                histogram.add_metric(own, *_histogram(tally, each.key, each.buckets))
            yield histogram


def _histogram(tally: Counts, key: str, buckets: Buckets) -> tuple[list[tuple[str, float]], float]:
    """Each bucket's bound and cumulative count, and the sum."""
    bounds = [*map(str, map(float, buckets)), "+Inf"]
    counts = accumulate(tally.get(f"{key} {index}", 0) for index in range(len(bounds)))
    return list(zip(bounds, counts, strict=True)), tally.get(key, 0)


async def scrape(gateway: Gateway) -> bytes:
    state, tallies = await overview(gateway), await gateway.tallies()
    for model in state["models"]:
        model["min_replicas"] = gateway.models.last_known(model["name"]).settings.least_replicas
    return await asyncio.to_thread(generate_latest, _Cluster(state, tallies))
