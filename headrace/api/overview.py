"""The cluster as `GET /v1/cluster` gives it, with names in place of the registry's keys."""

import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from headrace.api.gateway import Gateway
from headrace.protocol.cluster import ModelLoad, ReplicaStatus
from headrace.protocol.errors import UnavailableError
from headrace.protocol.registry import MAIN_MODEL, ModelRecord

Json = dict[str, Any]


async def overview(gateway: Gateway) -> Json:
    state, main, records = await gateway.state(), gateway.settings.model_name, gateway.models.last_records
    with suppress(UnavailableError):  # an operator needs the rest all the more then
        records = await gateway.models.records()
    adapters = {key: {own: name for name, own in record.adapters.items()} for key, record in records.items()}
    replicas = [
        _replica(each, main, adapters.get(each.model, {}))
        for each in (*state.replicas, *state.prefilling, *state.resting)
    ]
    models = [_model(key or main, record, state.of(key), replicas) for key, record in records.items()]
    return {
        "router": state.router,
        "replicas": replicas,
        "model": {"name": main} | _facts(state.of(MAIN_MODEL)),
        "models": models,
        "gateway": {"pid": os.getpid()},
        "namespace": gateway.settings.namespace,
    }


def _replica(status: ReplicaStatus, main: str, names: dict[str, str]) -> Json:
    """An adapter that was unloaded may stay on the device until another needs its room."""
    loaded = [names[key] for key in status.adapters if key in names]
    return asdict(status) | {"model": status.model or main, "adapters": loaded}


def _model(name: str, record: ModelRecord, load: ModelLoad, replicas: list[Json]) -> Json:
    return {
        "name": name,
        "state": record.state,
        "replicas": sum(each["model"] == name and each["role"] == "decode" for each in replicas),
        "queued": load.queued,
        "open": load.open,
        "places": load.places,
        "demand": round(load.demand, 3),
        "weight_version": record.weight_version,
        "adapters": list(record.adapters),
    } | _facts(load)


def _facts(load: ModelLoad) -> Json:
    return asdict(load.info) if load.info else {}
