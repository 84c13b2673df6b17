"""`headrace fanout`"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from headrace.cli.connecting import DEFAULT_URL, ApiKey, MaxTokens, Model, System, Temperature, Url, connect
from headrace.client import Job, JobProgress
from headrace.protocol.errors import InvalidRequestError

SOME_ROWS_FAILED = 3


def fanout(
    input: Annotated[
        str, typer.Argument(metavar="IN", help="JSON Lines, JSON, CSV, Parquet or text; - is standard input.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", help=".csv, .tsv, .parquet, or else JSON Lines. Rows that it has are kept."
        ),
    ],
    format: Annotated[
        str | None, typer.Option(help="Of IN: jsonl, json, csv, parquet or text. Default: as IN looks.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Copy this key to the output, and send it only if it is the prompt. May be repeated.",
        ),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user message.")] = False,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Annotated[int | None, typer.Option(help="Row i gets this + i, unless it has its own.")] = None,
    fields: Annotated[
        str, typer.Option(metavar="JSON", help="Defaults for any other request fields.")
    ] = "{}",
    concurrency: Annotated[
        int | None, typer.Option(help="Rows at once. Default: as many as the replicas run at once.")
    ] = None,
    model: Model = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Answer every row of a file. Run it again to go on after an interruption, or to retry failed rows.

    The exit status is 0 if every row is answered, 3 if some failed, and 1 if the job could not run.
    """
    flags = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "model": model}
    defaults = _parse(fields) | {name: value for name, value in flags.items() if value is not None}
    with Job(input, output, format, keep=keep or ()) as job:
        if job.progress.done < job.progress.rows:
            with connect(url, api_key, model) as client, _bar(job.progress) as show:
                job.run(client, defaults, chat=chat, system=system, concurrency=concurrency, on_progress=show)
    print(f"{job.progress}", file=sys.stderr)
    raise typer.Exit(SOME_ROWS_FAILED if job.progress.failed else 0)


def _parse(text: str) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except ValueError as error:
        raise InvalidRequestError(f"--fields is not JSON: {error}") from None
    raise InvalidRequestError("--fields must be a JSON object.")


@contextmanager
def _bar(start: JobProgress) -> Iterator[Callable[[JobProgress], None]]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("rows", total=start.rows, completed=start.done)

        def show(now: JobProgress) -> None:
            text = f"rows, {now.failed} failed, {now.tokens_per_s:,.0f} tokens/s, {now.hit_rate:.0%} cached"
            bar.update(task, completed=now.done, description=text)

        yield show
