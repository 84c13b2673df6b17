import json
import re
import time
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.queries import alert_rules, dashboard_queries, metric_names
from tests.manual import ROOT, examples
from tests.serving import MODEL, eventually, is_idle


def scrape(http):
    """Each sample's sum, by its name, and by its name with a label's value."""
    totals = Counter()
    for family in text_string_to_metric_families(http.get("/metrics").raise_for_status().text):
        for name, labels, value, *_ in family.samples:
            totals.update(dict.fromkeys((name, *(f"{name} {each}" for each in labels.values())), value))
    return totals


def test_the_dashboard_the_alerts_and_the_manual_name_only_metrics_that_exist(http):
    """By their families, since some have no sample until something has happened."""
    endings = {"counter": [""], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    families = dict(re.findall(r"^# TYPE (\S+) (\w+)", http.get("/metrics").text, re.M))
    samples = {name + ending for name, kind in families.items() for ending in endings[kind]}
    for queries in (dashboard_queries(), [rule["expr"] for rule in alert_rules()]):
        named = metric_names(" ".join(queries))
        assert len(named) > 10 and named - samples == set()
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert metric_names(manual) == set(families)
    assert set(re.findall(r"`(Headrace\w+)`", manual)) == {rule["alert"] for rule in alert_rules()}


def test_the_metrics_count_what_happened(cluster, http):
    def settled():
        """The replicas' counts are up to a second old."""
        totals = scrape(http)
        time.sleep(2)
        return totals == scrape(http) and totals

    eventually(lambda: is_idle(cluster.client))
    before = eventually(settled)
    for _ in range(2):
        cluster.client.generate([778] * 40, max_tokens=5, ignore_eos=True, context_key="metrics")
    http.post("/v1/completions", json={"prompt": [779] * 3, "max_tokens": 1, "n": 2, "ignore_eos": True})
    http.post("/v1/completions", json={"prompt": [779] * 1000})
    http.request("PURGE", "/Zanzibar")
    expected = {
        "vllm:prompt_tokens_total": 86,
        "vllm:prompt_tokens_cached_total": 32,
        f"vllm:prefix_cache_queries_total {MODEL}": 86,
        f"vllm:prefix_cache_hits_total {MODEL}": 32,
        "vllm:generation_tokens_total": 12,
        "vllm:request_success_total length": 4,
        "vllm:time_to_first_token_seconds_count": 4,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:request_time_per_output_token_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_bucket +Inf": 4,
        "vllm:request_queue_time_seconds_count": 4,
        "vllm:request_prompt_tokens_sum": 86,
        "vllm:request_prompt_tokens_bucket 20.0": 2,
        "vllm:request_prefill_kv_computed_tokens_sum": 54,
        "vllm:request_generation_tokens_sum": 12,
        "vllm:request_params_max_tokens_sum": 12,
        "vllm:iteration_tokens_total_sum": 54 + 8,
        f"vllm:request_params_n_sum {MODEL}": 4,
        f"vllm:request_params_n_count {MODEL}": 3,
        f"vllm:request_max_num_generation_tokens_sum {MODEL}": 1,
        "headrace:routing_decisions_total home": 1,
        "http_requests_total /v1/completions": 2,
        "http_requests_total 4xx": 2,
        "http_requests_total other": 1,
        "http_request_duration_seconds_count /v1/completions": 2,
        "headrace:request_errors_total context_length_exceeded": 1,
        f"headrace:request_errors_total {MODEL}": 1,
        "headrace:request_errors_total 404": 1,
    }

    def changes(names):
        after = scrape(http)
        return {name: after[name] - before[name] for name in names}

    last = ["vllm:request_success_total length", "headrace:request_errors_total 404"]
    eventually(lambda: all(count >= expected[name] for name, count in changes(last).items()))
    assert changes(expected) == expected
    phases = [f"vllm:request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")]
    *parts, whole = changes([*phases, "vllm:e2e_request_latency_seconds_sum"]).values()
    assert sum(parts) == pytest.approx(whole, abs=1e-3)  # they share their timestamps
    assert "Zanzibar" not in (text := http.get("/metrics").text) and "PURGE" not in text


def test_a_request_logs_one_line_without_its_text(cluster, http):
    def log():
        files = (cluster.folder / "ray/session_latest/logs/serve").glob("*.log")
        return "".join(file.read_text() for file in files)

    body = {"prompt": "Zanzibar", "max_tokens": 2, "ignore_eos": True, "context_key": "Zanzibar"}
    refused = http.post("/v1/completions", json=body | {"Zanzibar": 1}).headers["x-headrace-request-id"]
    http.delete("/v1/contexts/Zanzibar")
    request_id = http.post("/v1/completions", json=body, headers={"x-request-id": "Zanzibar"}).headers[
        "x-headrace-request-id"
    ]
    (line,) = eventually(lambda: re.findall(rf'{{"id":"{request_id}".*', log()))
    line = json.loads(line)
    assert (line["route"], line["status"], line["completion_tokens"]) == ("/v1/completions", 200, 2)
    assert line.keys() == json.loads(examples("docs/monitoring.md", "json")[0]).keys()
    assert refused in log() and "Zanzibar" not in log()
