"""Headrace: a distributed inference cluster for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace.protocol.errors import (
    AuthenticationError,
    ForbiddenError,
    HeadraceError,
    InvalidRequestError,
    NotFoundError,
    QueueFullError,
    StartupError,
    StreamError,
    TooLargeError,
    UnavailableError,
)
from headrace.protocol.events import Result, Usage

if TYPE_CHECKING:
    from headrace.client import (
        AsyncClient,
        AsyncFanOut,
        AsyncStream,
        Client,
        FanOut,
        Job,
        JobProgress,
        Stream,
    )
    from headrace.deploy.local import local
    from headrace.text.tokenizer import Tokenizer

__all__ = [
    "AsyncClient",
    "AsyncFanOut",
    "AsyncStream",
    "AuthenticationError",
    "Client",
    "FanOut",
    "ForbiddenError",
    "HeadraceError",
    "InvalidRequestError",
    "Job",
    "JobProgress",
    "NotFoundError",
    "QueueFullError",
    "Result",
    "StartupError",
    "Stream",
    "StreamError",
    "Tokenizer",
    "TooLargeError",
    "UnavailableError",
    "Usage",
    "local",
]
_HOMES = {"local": "headrace.deploy.local", "Tokenizer": "headrace.text.tokenizer"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the engine can be imported without their dependencies.
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "headrace.client")), name)
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
