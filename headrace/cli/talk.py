"""`headrace generate` and `headrace chat`"""

import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any

import typer

from headrace.cli.starting import started
from headrace.client import Client, Stream
from headrace.client.asynchronous import DEFAULT_ADDRESS
from headrace.client.http import is_loopback
from headrace.protocol.errors import HeadraceError, InvalidRequestError, UnavailableError
from headrace.settings import load_settings

Url = Annotated[str, typer.Option(envvar="HEADRACE_URL", help="The cluster's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="HEADRACE_API_KEY", help="The cluster's API key.")]
Model = Annotated[
    str | None, typer.Option(help="The model to expect, or to load where nothing is listening.")
]
System = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens of a reply.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(help="Makes the reply repeatable.")]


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
    url: Url = DEFAULT_ADDRESS,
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
    with _connect(url, api_key, model) as client:
        unread = client.submit(**source, **fields, n=n)
        try:
            while unread:
                if n > 1:
                    print(f"--- {n - len(unread) + 1} of {n} ---")
                _show(client.attach(unread[0]))
                del unread[0]
        finally:
            with suppress(HeadraceError):
                for stream_id in unread:
                    client.cancel(stream_id)


def chat(
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    model: Model = None,
    url: Url = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
) -> None:
    """Talk with the model. Ctrl-C stops a reply, /reset forgets the conversation, Ctrl-D leaves."""
    fields = _fields(model, max_tokens, temperature, seed, secrets.token_hex(8))
    messages = _opening(system)
    with _connect(url, api_key, model) as client:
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


@contextmanager
def _connect(url: str, api_key: str | None, model: str | None) -> Iterator[Client]:
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, api_key=api_key))
        try:
            client.cluster()
        except UnavailableError as error:
            if error.code != "not_listening" or not is_loopback(url):
                raise
            print(f"Nothing listens at {url}, so this starts a cluster of its own.", file=sys.stderr)
            settings = load_settings(model=model, served_model_name=model, host="127.0.0.1", port=0)
            client = stack.enter_context(started(settings)).client
        yield client
