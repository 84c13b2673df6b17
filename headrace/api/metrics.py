"""The whole cluster's metrics in Prometheus's text format, under vLLM's names where it has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from headrace.protocol.tally import BUCKETS_S

_COUNTERS = {
    "prompt_tokens": ("vllm:prompt_tokens", "Prompt tokens, the cached ones too."),
    "cached_tokens": ("vllm:prompt_tokens_cached", "Prompt tokens that were cached."),
    "output_tokens": ("vllm:generation_tokens", "Output tokens."),
    "preemptions": ("vllm:num_preemptions", "Streams that gave up their blocks."),
    "drafts": ("vllm:spec_decode_num_draft_tokens", "Tokens that speculation guessed."),
    "accepted": ("vllm:spec_decode_num_accepted_tokens", "Guesses that were right."),
}
_HISTOGRAMS = {
    "first_token": ("vllm:time_to_first_token_seconds", "From submission to the first token."),
    "next_token": ("vllm:inter_token_latency_seconds", "Between a stream's tokens, in the engine."),
    "whole": ("vllm:e2e_request_latency_seconds", "From submission to the end."),
}
_TIER_COUNTERS = {
    "tier_hit_tokens": ("headrace:kv_tier_hit_tokens", "Prompt tokens that the tier gave."),
    "tier_loaded_bytes": ("headrace:kv_tier_loaded_bytes", "From the tier to the device."),
    "tier_load_seconds": ("headrace:kv_tier_load_seconds", "Spent on those loads."),
    "tier_saved_bytes": ("headrace:kv_tier_saved_bytes", "Written to the tier."),
    "tier_save_seconds": ("headrace:kv_tier_save_seconds", "Spent on those saves."),
    "tier_failures": ("headrace:kv_tier_failures", "Copies that ended early, or could not begin."),
}
_TIERS = ("device", "host", "disk", "peer", "prefill")
_REASONS = ("eos", "stop", "length", "timeout", "low_confidence", "error", "abort")
_OUTCOMES = ("home", "moved", "prefix", "cold")
_ROUTER_GAUGES = {
    "queued": ("headrace:router_queued_streams", "Streams that wait for a replica."),
    "demand": ("headrace:demand_replicas", "The replicas that the present load would fill."),
}
_MODEL_GAUGES = {
    "queued": ("headrace:model_queued_streams", "The model's streams that wait for a replica."),
    "demand": ("headrace:model_demand_replicas", "The replicas that the model's load would fill."),
    "replicas": ("headrace:model_replicas", "The model's replicas that are up."),
}

Tallies = dict[str, tuple[str, dict[str, float]]]  # each replica's model and tally, and under "" the router's


@dataclass
class _Cluster:
    overview: dict[str, Any]  # the content of /v1/cluster
    tallies: Tallies

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_router(self.tallies[""][1])
        yield from self._of_the_models()
        yield from self._loads()
        yield from self._counts({name: tally for name, tally in self.tallies.items() if name})

    def _of_the_router(self, tally: dict[str, float]) -> Iterator[Metric]:
        for key, about in _ROUTER_GAUGES.items():
            yield GaugeMetricFamily(*about, float(self.overview["router"][key]))
        yield CounterMetricFamily(
            "headrace:migrations", "Streams that left a replica.", tally.get("moves", 0)
        )
        yield CounterMetricFamily(
            "headrace:fair_share_pauses", "Streams that gave way to another tenant.", tally.get("pauses", 0)
        )
        yield CounterMetricFamily(
            "headrace:unreadable_reports", "Reports that the router skipped.", tally.get("unreadable", 0)
        )
        errors = CounterMetricFamily(
            "headrace:redis_errors", "Calls to Redis that failed.", labels=["process"]
        )
        for name, (_, each) in self.tallies.items():
            errors.add_metric([name or "router"], each.get("redis_errors", 0))
        errors.add_metric(["gateways"], tally.get("gateway_redis_errors", 0))
        yield errors
        routed = CounterMetricFamily("headrace:routing_decisions", "Streams placed.", labels=["outcome"])
        for outcome in _OUTCOMES:
            routed.add_metric([outcome], tally.get(f"routed {outcome}", 0))
        yield routed

    def _of_the_models(self) -> Iterator[Metric]:
        labels = ["model_name"]
        gauges = {key: GaugeMetricFamily(*about, labels=labels) for key, about in _MODEL_GAUGES.items()}
        asleep = GaugeMetricFamily("headrace:model_asleep", "1 from /sleep to /wake_up.", labels=labels)
        adapters = GaugeMetricFamily("headrace:loaded_adapters", "The model's adapters.", labels=labels)
        version = GaugeMetricFamily(
            "headrace:weight_version_info", "1 for what new streams get.", labels=[*labels, "weight_version"]
        )
        for model in self.overview["models"]:
            for key, gauge in gauges.items():
                gauge.add_metric([model["name"]], model[key])
            asleep.add_metric([model["name"]], model["state"] == "asleep")
            adapters.add_metric([model["name"]], len(model["adapters"]))
            version.add_metric([model["name"], model["weight_version"]], 1)
        yield from (*gauges.values(), asleep, adapters, version)

    def _loads(self) -> Iterator[Metric]:
        labels = ["model_name", "replica"]
        gauges = (
            GaugeMetricFamily("vllm:num_requests_running", "Streams in the batch.", labels=labels),
            GaugeMetricFamily("vllm:num_requests_waiting", "Streams that wait for blocks.", labels=labels),
            GaugeMetricFamily("vllm:kv_cache_usage_perc", "The KV cache in use, from 0 to 1.", labels=labels),
            GaugeMetricFamily("headrace:resident_adapters", "Adapters on the device.", labels=labels),
        )
        for each in self.overview["replicas"]:
            used = each["kv_used_tokens"] / each["kv_cache_tokens"]
            values = each["running"], each["queued"], used, len(each["adapters"])
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([each["model"], each["id"]], value)
        yield from gauges

    def _counts(self, tallies: Tallies) -> Iterator[Metric]:
        labels, edges = ["model_name", "replica"], [*map(str, map(float, BUCKETS_S)), "+Inf"]
        counters = {key: CounterMetricFamily(*about, labels=labels) for key, about in _COUNTERS.items()}
        histograms = {key: HistogramMetricFamily(*about, labels=labels) for key, about in _HISTOGRAMS.items()}
        ended = CounterMetricFamily(
            "vllm:request_success", "Streams ended.", labels=[*labels, "finished_reason"]
        )
        by_tier = {
            key: CounterMetricFamily(*about, labels=[*labels, "tier"])
            for key, about in _TIER_COUNTERS.items()
        }
        for replica, (model, tally) in tallies.items():
            own = [model or self.overview["model"]["name"], replica]
            for key, counter in counters.items():
                counter.add_metric(own, tally.get(key, 0))
            for key, histogram in histograms.items():
                counts = accumulate(tally.get(f"{key} {bucket}", 0) for bucket in range(len(edges)))
                histogram.add_metric(own, list(zip(edges, counts, strict=True)), tally.get(key, 0))
            for reason in _REASONS:
                ended.add_metric([*own, reason], tally.get(f"ended {reason}", 0))
            for (key, counter), tier in product(by_tier.items(), _TIERS):
                if key == "tier_hit_tokens" or f"{key} {tier}" in tally:
                    counter.add_metric([*own, tier], tally.get(f"{key} {tier}", 0))
        yield from (ended, *counters.values(), *by_tier.values(), *histograms.values())


def render(overview: dict[str, Any], tallies: Tallies) -> bytes:
    return generate_latest(_Cluster(overview, tallies))
