"""How a client reaches a cluster, and where its events come from."""

from collections.abc import AsyncGenerator, Callable

from headrace.client.http import HttpTransport
from headrace.client.polling import Poller
from headrace.protocol.events import Event

Events = Callable[[str, int], AsyncGenerator[Event, None]]


def is_ray(address: str) -> bool:
    return address == "auto" or address.startswith("ray://")


class Connection:
    """`events` is the quickest source for one stream, and `shared_events` takes no connection for each."""

    events: Events
    shared_events: Events

    def __init__(
        self,
        address: str,
        api_key: str | None,
        redis_url: str | None,
        namespace: str,
        admin_key: str | None = None,
    ) -> None:
        carrier = None
        if is_ray(address):  # Ray and Redis are slow to import
            from headrace.client.over_ray import RayCarrier

            carrier = RayCarrier(address, namespace)
        self.transport = HttpTransport(address, api_key, carrier, admin_key)
        if redis_url:
            from headrace.client.subscribing import RedisEvents
        self._source = RedisEvents(self.transport, redis_url) if redis_url else Poller(self.transport)
        self.shared_events = self._source.events
        self.events = self.shared_events if carrier or redis_url else self.transport.events

    async def close(self) -> None:
        await self._source.close()
        await self.transport.close()
