"""An embedded cluster for a Python program."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.client import Client
from headrace.deploy.cluster import run_cluster
from headrace.settings import load_settings


@contextmanager
def local(model: str | Path | None = None, **settings: Any) -> Iterator[Client]:
    """Starts a cluster on a free port and yields its client. Takes the settings of `headrace serve`."""
    with run_cluster(load_settings(model=model and str(model), **{"port": 0, **settings})) as cluster:
        yield cluster.client
