"""`headrace serve` and `headrace stop`"""

import math
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.flags import with_setting_flags, with_vllm_flags
from headrace.cli.starting import started
from headrace.deploy.request_log import OWN_OUTPUTS, default_request_log, locate_request_log
from headrace.protocol.errors import StartupError
from headrace.settings import Settings, load_settings

if TYPE_CHECKING:
    from headrace.deploy.cluster import Cluster

_DRIVER_PATIENCE_S = 5


@with_vllm_flags
@with_setting_flags
def serve(
    model_tag: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="The same as --model.", show_default=False)
    ] = None,
    config: Annotated[
        Path | None, typer.Option(envvar="HEADRACE_CONFIG", help="A YAML file of settings.")
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --address: leave it running there, until `headrace stop`.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve a model until Ctrl-C, or SIGTERM, which first lets open streams finish.

    Each flag is also a variable (HEADRACE_MAX_MODEL_LEN) and a key of the config file (max_model_len).
    vLLM's flags work too, or are refused by name.
    """
    settings = load_settings(config, model_tag=model_tag, **flags)
    if detach and not (settings.address and settings.redis_url):
        raise StartupError("--detach needs --address and --redis-url: embedded ones end with this command.")
    if detach and settings.request_log in OWN_OUTPUTS:
        raise StartupError(f"With --detach, --request-log needs a file: {settings.request_log} ends with it.")
    settings.request_log = settings.request_log or _default_log(settings.namespace)
    with suppress(KeyboardInterrupt), started(settings) as cluster:
        if detach:
            print(_banner(settings, cluster), flush=True)
            cluster.detach()
        else:
            _serve_until_told(settings, cluster)


def _default_log(namespace: str) -> str | None:
    """A home that cannot be written is no reason not to serve."""
    try:
        return locate_request_log(default_request_log(namespace))
    except StartupError as error:
        print(f"{error.message} Choose a file with --request-log.", file=sys.stderr)
        return None


def _serve_until_told(settings: Settings, cluster: "Cluster") -> None:
    """The first SIGTERM drains. A second signal, like Ctrl-C, raises KeyboardInterrupt."""

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGALRM, signal.default_int_handler)  # should the driver hang
        signal.alarm(math.ceil(settings.shutdown_timeout) + _DRIVER_PATIENCE_S)
        cluster.drain()
        notice = f"Draining for up to {settings.shutdown_timeout:g} s. A second signal stops at once.\n"
        with suppress(OSError):
            os.write(sys.stderr.fileno(), notice.encode())  # `print` may be what the signal interrupted

    banner = _banner(settings, cluster)
    signal.signal(signal.SIGTERM, drain)
    try:
        print(banner, flush=True)
        cluster.wait()
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def stop(
    address: Annotated[
        str,
        typer.Option(envvar="HEADRACE_ADDRESS", help="The Ray cluster: auto, HOST:PORT or ray://HOST:PORT."),
    ] = "auto",
    namespace: Annotated[str, typer.Option(envvar="HEADRACE_NAMESPACE")] = "default",
) -> None:
    """Remove Headrace from a Ray cluster. Ray and Redis keep running."""
    from headrace.deploy.removal import remove

    remove(address, namespace)
    print(f"Removed Headrace ({namespace}).")


def _describe(model: dict[str, Any], all_replicas: list[dict[str, Any]]) -> list[str]:
    replicas, engine = (
        [each for each in all_replicas if each["model"] == model["name"]],
        "until a request comes",
    )
    if replicas:
        engine = "{backend} back end ({variant}, {dtype}), threads: {threads}".format(**replicas[0])
    num_prefillers = sum(each["role"] == "prefill" for each in replicas)
    count = f"{len(replicas) - num_prefillers}" + f" and {num_prefillers} for prefill" * bool(num_prefillers)
    lines = [f"Model     {model['name']}", f"Replicas  {count}, {engine}"]
    return [*lines, f"Adapters  {', '.join(model['adapters'])}"] if model["adapters"] else lines


def _banner(settings: Settings, cluster: "Cluster") -> str:
    overview = cluster.client.cluster()
    lines = [line for model in overview["models"] for line in _describe(model, overview["replicas"])]
    if settings.embedding_model:
        lines.append(f"Embedder  {settings.embedding_model_name}")
    if settings.rerank_model:
        lines.append(f"Reranker  {settings.rerank_model_name}")
    if cluster.redis_socket:
        lines.append(f"Events    redis-cli -s {cluster.redis_socket} psubscribe 'headrace:*'")
    if settings.request_log:
        lines.append(f"Requests  {settings.request_log}")
    if not settings.address:
        lines.append(f"Logs      {cluster.folder}/ray/session_latest/logs/serve")
    key = ' -H "Authorization: Bearer $HEADRACE_API_KEY"' if settings.all_keys else ""
    body = '{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": true}'
    request = f"curl -N {cluster.url}/v1/chat/completions{key} -d '{body}'"
    return "\n".join([*lines, "", f"Headrace is ready at {cluster.url}. Try:", f"  {request}"])
