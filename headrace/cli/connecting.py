"""The options of the commands that call a cluster, and their way to it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from headrace.cli.starting import started
from headrace.client import Client
from headrace.client.asynchronous import DEFAULT_ADDRESS
from headrace.client.http import is_loopback
from headrace.protocol.errors import UnavailableError
from headrace.settings import load_settings

DEFAULT_URL = "auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else DEFAULT_ADDRESS  # in a Ray job
Url = Annotated[
    str, typer.Option(envvar="HEADRACE_URL", help="The cluster's address: http://…, ray://… or auto.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="HEADRACE_API_KEY", help="The cluster's API key.")]
Model = Annotated[
    str | None,
    typer.Option(help="The model or adapter to ask, or the model to load where nothing is listening."),
]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens of a reply.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(help="Makes the reply repeatable.")]


@contextmanager
def connect(url: str, api_key: str | None, model: str | None) -> Iterator[Client]:
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, api_key=api_key))
        try:
            client.cluster()
        except UnavailableError as error:
            if error.code == "not_listening" and is_loopback(url):
                print(f"Nothing listens at {url}, so this starts a cluster of its own.", file=sys.stderr)
                settings = load_settings(model=model, served_model_name=model, host="127.0.0.1", port=0)
                client = stack.enter_context(started(settings)).client
            elif error.__cause__:  # and not a 503, which a job waits out
                raise
        yield client
