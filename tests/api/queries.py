"""The PromQL that deploy/ ships."""

import json
import re

import yaml

from tests.manual import ROOT

ALERTS = ROOT / "deploy/alerts.yaml"


def dashboard_queries():
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def metric_names(text):
    return set(re.findall(r"\b(?:vllm:|headrace:|http_request)\w+", text))
