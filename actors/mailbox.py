"""Calls between replicas, as two messages each. Ray takes large ones through its object store.

Serve's handles do not reach a replica that is draining, which is when its blocks are wanted most. So these
go to its Ray actor by `__ray_call__`, which runs a function there but cannot await one.
"""

import asyncio
import logging
import secrets
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from headrace.protocol.errors import HeadraceError, UnavailableError

if TYPE_CHECKING:
    from headrace.replica.peers import Answer

logger = logging.getLogger("ray.serve.headrace.mailbox")  # so that it reaches Serve's log of the actor

_NAMESPACE = "serve"  # of Serve's actors
_PATIENCE_S = 3.0  # for any one message
_PROBE_S = 0.25  # between two questions whether a peer is still at work
_FAULTS = (RayError, TimeoutError, ValueError)  # the last is Ray's for a name that is gone

_mailbox: "Mailbox | None" = None  # this process's


class Mailbox:
    """Its address is its actor's name. One that is not open has none, so nobody is sent to it."""

    def __init__(self, is_open: bool) -> None:
        self.address: str = ray.get_runtime_context().get_actor_name() if is_open else ""
        self._loop = asyncio.get_running_loop()
        self._replies: dict[str, asyncio.Future[Any]] = {}  # by call, of those that it has made
        self._answering: dict[str, Future[None]] = {}

    def serve(self, answer: "Answer") -> None:
        global _mailbox
        _mailbox, self._answer = self, answer

    async def call(self, address: str, *arguments: Any) -> Any:
        reply = self._replies[call := secrets.token_hex(8)] = self._loop.create_future()
        try:
            is_at_work = await _send(address, "on_request", call, self.address, arguments)
            if is_at_work is None:
                raise UnavailableError("That peer is still starting.")
            while is_at_work and not (await asyncio.wait([reply], timeout=_PROBE_S))[0]:
                is_at_work = await _send(address, "on_probe", call)
            result = await asyncio.wait_for(reply, _PATIENCE_S)
        except _FAULTS as error:
            logger.warning("%s does not answer, so its blocks are computed here: %.200r", address, error)
            raise UnavailableError(f"A peer does not answer: {type(error).__name__}.") from None
        except asyncio.CancelledError:
            with suppress(*_FAULTS):
                await _send(address, "on_cancel", call)
            raise
        finally:
            del self._replies[call]
        if isinstance(result, HeadraceError):
            raise UnavailableError(result.message)
        return result

    async def siblings(self) -> list[str]:
        """Serve names a replica APPLICATION#DEPLOYMENT#ID."""
        if not self.address:
            return []
        deployment = self.address.rpartition("#")[0]
        actors = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        names = [each["name"] for each in actors if each["namespace"] == _NAMESPACE]
        return [name for name in names if name.rpartition("#")[0] == deployment and name != self.address]

    def on_request(self, call: str, caller: str, arguments: tuple[Any, ...]) -> bool:
        task = asyncio.run_coroutine_threadsafe(self._reply(call, caller, arguments), self._loop)
        self._answering[call] = task
        task.add_done_callback(lambda _: self._answering.pop(call))
        return True

    def on_probe(self, call: str) -> bool:
        return call in self._answering

    def on_cancel(self, call: str) -> None:
        if task := self._answering.get(call):
            task.cancel()

    def on_reply(self, call: str, result: Any) -> None:
        self._loop.call_soon_threadsafe(self._take_reply, call, result)

    def _take_reply(self, call: str, result: Any) -> None:
        if (reply := self._replies.get(call)) and not reply.done():
            reply.set_result(result)

    async def _reply(self, call: str, caller: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await self._answer(*arguments)
        except HeadraceError as error:
            result = error
        except Exception as error:
            logger.exception("A peer's call has failed.")
            result = HeadraceError(repr(error))
        with suppress(*_FAULTS):
            await _send(caller, "on_reply", call, result)


async def _send(address: str, message: str, *arguments: Any) -> Any:
    """From another thread, since finding an actor and putting an object both block."""
    async with asyncio.timeout(_PATIENCE_S):
        sent = await asyncio.to_thread(
            lambda: _actor(address).__ray_call__.remote(_receive, message, *arguments)
        )
        return await sent


@lru_cache(1024)
def _actor(name: str) -> Any:
    return ray.get_actor(name, _NAMESPACE)


def _receive(actor: object, message: str, *arguments: Any) -> Any:
    """In a thread of Ray's, and not on the replica's event loop. None from one that is still starting."""
    return getattr(_mailbox, message)(*arguments) if _mailbox else None
