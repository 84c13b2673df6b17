"""`headrace status`"""

import json
import time
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from headrace.cli.connecting import DEFAULT_URL, ApiKey, Url
from headrace.client import Client
from headrace.protocol.errors import UnavailableError

Json = dict[str, Any]
_SAMPLES = 10
_MOST_NAMED = 8


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print GET /v1/cluster; with --watch, a line of it every second.")
    ] = False,
) -> None:
    """Show a cluster's models, their replicas and their load."""
    with Client(url, api_key=api_key) as client:
        if as_json:
            return _print_json(client, watch)
        pasts: dict[str, list[Json]] = {}
        if not watch:
            Console().print(model_tables(client.cluster(), None))
            return
        with Live(model_tables(client.cluster(), pasts), auto_refresh=False) as live:
            while True:
                time.sleep(1)
                try:
                    live.update(model_tables(client.cluster(), pasts), refresh=True)
                except UnavailableError as error:
                    live.update(Text(error.message), refresh=True)


def _print_json(client: Client, watch: bool) -> None:
    print(json.dumps(client.cluster(), indent=None if watch else 2), flush=True)
    while watch:
        time.sleep(1)
        try:
            state = client.cluster()
        except UnavailableError as error:
            state = {"error": {"code": error.code, "message": error.message}}
        print(json.dumps(state), flush=True)


def model_tables(cluster: Json, pasts: dict[str, list[Json]] | None) -> Group:
    """With `pasts`, which it updates, each figure has its trend. Without, the hit rate is since the start."""
    if "models" not in cluster:  # of the first release
        return Group(_replica_table(cluster["model"] | cluster["router"], cluster["replicas"], pasts))
    return Group(
        *(
            _replica_table(
                model, [each for each in cluster["replicas"] if each["model"] == model["name"]], pasts
            )
            for model in cluster["models"]
        )
    )


def _describe(model: Json) -> Text:
    facts = [f"{model['queued']} waiting at the router"]
    if model.get("state", "serving") != "serving":
        facts.append(model["state"].replace("_", " "))
    if model.get("weight_version", "0") != "0":
        facts.append(f"weights {model['weight_version']}")
    if adapters := model.get("adapters"):
        facts.append(
            f"adapters {', '.join(adapters)}" if len(adapters) <= _MOST_NAMED else f"{len(adapters)} adapters"
        )
    return Text(f"{model['name']}: {'; '.join(facts)}")


def _replica_table(model: Json, replicas: list[Json], pasts: dict[str, list[Json]] | None) -> Table:
    title = _describe(model)
    table = Table("Replica", "Node", "Back end", "Streams", "KV used", "Cached", title=title, box=box.SIMPLE)
    for replica in replicas:
        past, start = [replica], {"prompt_tokens": 0, "cached_tokens": 0}
        if pasts is not None:
            past = pasts[replica["id"]] = [*pasts.get(replica["id"], ()), replica][-_SAMPLES:]
            start = past[0]
        streams = [each["running"] + each["queued"] for each in past]
        used = [each["kv_used_tokens"] / each["kv_cache_tokens"] for each in past]
        hits = [
            (each["cached_tokens"] - start["cached_tokens"])
            / max(each["prompt_tokens"] - start["prompt_tokens"], 1)
            for each in past
        ]
        figures = _trend(streams, max(4, *streams), "d"), _trend(used, 1, ".0%"), _trend(hits, 1, ".0%")
        backend = "{backend} {variant} {dtype}".format(**replica)
        if replica.get("state") == "without_weights":
            backend += ", without weights"
        if replica.get("role") == "prefill":
            backend += ", prefill"
        table.add_row(replica["id"], replica["node"][:8], backend, *figures)
    return table


def _trend(values: list[float], top: float, form: str) -> str:
    bars = "".join("▁▂▃▄▅▆▇█"[round(7 * each / top)] for each in values)
    return f"{values[-1]:{form}}" + f"\n{bars}" * (len(values) > 1)
