"""The Python clients."""

from headrace.client.asynchronous import AsyncClient, AsyncStream
from headrace.client.blocking import Client, Stream

__all__ = ["AsyncClient", "AsyncStream", "Client", "Stream"]
