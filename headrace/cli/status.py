"""`headrace status`"""

import time
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from headrace.cli.connecting import DEFAULT_URL, ApiKey, Url
from headrace.client import Client
from headrace.protocol.errors import UnavailableError


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show a cluster's replicas and their load."""
    with Client(url, api_key=api_key) as client:
        if not watch:
            Console().print(_table(client.cluster()))
            return
        with Live(_table(client.cluster()), auto_refresh=False) as live:
            while True:
                time.sleep(1)
                try:
                    live.update(_table(client.cluster()), refresh=True)
                except UnavailableError as error:
                    live.update(Text(error.message), refresh=True)


def _table(cluster: dict[str, Any]) -> Table:
    title = Text(f"{cluster['model']['name']}: {cluster['router']['queued']} waiting at the router")
    table = Table("Replica", "Node", "Back end", "Running", "Queued", "KV used", title=title, box=box.SIMPLE)
    for replica in cluster["replicas"]:
        used = replica["kv_used_tokens"] / replica["kv_cache_tokens"]
        backend = "{backend} {variant} {dtype}".format(**replica)
        table.add_row(
            replica["id"],
            replica["node"][:8],
            backend,
            str(replica["running"]),
            str(replica["queued"]),
            f"{used:.0%}",
        )
    return table
