"""`headrace generate` and `headrace chat`"""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from headrace.cli.columns import show_side_by_side
from headrace.cli.connecting import (
    DEFAULT_URL,
    ApiKey,
    MaxTokens,
    Model,
    Seed,
    System,
    Temperature,
    Url,
    connect,
)
from headrace.client import Stream
from headrace.protocol.errors import HeadraceError, InvalidRequestError


def generate(
    prompt: Annotated[str, typer.Argument(help="A user message; - reads standard input.")],
    n: Annotated[int, typer.Option("-n", help="How many answers.")] = 1,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    context_key: Annotated[str | None, typer.Option(help="Keeps related prompts on one replica.")] = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    model: Model = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Stream an answer. Where nothing listens on a local URL, this starts an embedded cluster."""
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"Standard input is not UTF-8: {error}") from None
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    if raw and system:
        raise InvalidRequestError("--system needs the chat template, which --raw leaves out.")
    source: dict[str, Any] = {"prompt": prompt} if raw else {"messages": [*_opening(system), _user(prompt)]}
    fields = _fields(model, max_tokens, temperature, seed, context_key)
    with connect(url, api_key, model) as client:
        if n == 1:
            with client.stream(**source, **fields) as stream:
                return _show(stream)
        with client.fan_out(**source, **fields, n=n) as streams:
            if sys.stdout.isatty():
                return show_side_by_side(streams)
            for number, stream in enumerate(streams, 1):
                print(f"--- {number} of {n} ---")
                _show(stream)


def chat(
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    model: Model = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Talk with the model. Ctrl-C stops a reply, /reset forgets the conversation, Ctrl-D leaves."""
    fields = _fields(model, max_tokens, temperature, seed, secrets.token_hex(8))
    messages = _opening(system)
    with connect(url, api_key, model) as client:
        for line in _lines():
            if line == "/reset":
                messages = _opening(system)
                continue
            try:
                with client.stream(messages=[*messages, _user(line)], **fields) as stream:
                    with suppress(KeyboardInterrupt):
                        _show(stream)
                    messages += [_user(line), {"role": "assistant", "content": stream.text}]
            except HeadraceError as error:
                if error.status in (400, 401, 404) and error.param != "messages":
                    raise  # no other message would fare better
                print(error.message + " /reset starts over." * (error.param == "messages"), file=sys.stderr)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives input() editing and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _fields(
    model: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    context_key: str | None,
) -> dict[str, Any]:
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    return {"model": model, "context_key": context_key, "stream_partial_tokens": True, **sampling}


def _show(stream: Stream) -> None:
    try:
        for piece in stream:
            print(piece, end="", flush=True)
    finally:
        print()
