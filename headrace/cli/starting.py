"""Starts a cluster for a command, and shows its progress on standard error."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from headrace.settings import Settings

if TYPE_CHECKING:
    from headrace.deploy.cluster import Cluster


@contextmanager
def started(settings: Settings) -> Iterator["Cluster"]:
    from headrace.deploy.cluster import run_cluster

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with ExitStack() as stack:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as spinner:
            task = spinner.add_task("Starting")

            def show(step: str) -> None:
                spinner.update(task, description=step)
                if not console.is_terminal:
                    print(f"{step} ...", file=sys.stderr)

            cluster = stack.enter_context(run_cluster(settings, show))
        replicas = cluster.client.cluster()["replicas"]
        own = [
            (each["backend"], each["variant"]) for each in replicas if each["model"] == settings.model_name
        ]
        by_choice = (
            settings.backend != "auto" or settings.dtype.startswith("float") or settings.tensor_parallel > 1
        )
        if ("reference", "cpu") in own and not by_choice:
            print(
                "Running on the slow path: the C++ kernels were not built. "
                "Install a C++ compiler, then install Headrace again.",
                file=sys.stderr,
            )
        if any(each["variant"] == "cuda" for each in replicas) and settings.backend != "reference":
            print(
                "WARNING: the CUDA kernels failed their check on a GPU, so the far slower reference "
                "back end is running. The replica's log has the cause.",
                file=sys.stderr,
            )
        yield cluster
