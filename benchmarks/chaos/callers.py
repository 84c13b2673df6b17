"""Submits requests as a user's program would, and notes all that comes back."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from headrace import AsyncClient, HeadraceError, Result, UnavailableError

Json = dict[str, Any]
LONGEST_S = 240  # after which a stream counts as hung


@dataclass
class Seen:
    """One stream."""

    request: int
    index: int
    began: float
    result: Result
    ended: float = 0.0
    types: list[str] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)
    placed_times: list[float] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)
    refusals: int = 0  # before it was admitted
    failure: str = ""

    @property
    def output(self) -> tuple[list[int], str, str | None]:
        return self.result.token_ids, self.result.text, self.result.finish_reason


async def call(client: AsyncClient, number: int, request: Json) -> list[Seen]:
    """A refusal with 503 is no stream yet, so it tries again."""
    began, refusals = time.monotonic(), 0
    while True:
        try:
            ids = await client.submit(**request)
            break
        except UnavailableError:
            if time.monotonic() > began + LONGEST_S:
                raise
            refusals += 1
            await asyncio.sleep(0.5)
    streams = [Seen(number, index, began, Result(each), refusals=refusals) for index, each in enumerate(ids)]
    await asyncio.gather(*(_read(client, each) for each in streams))
    return streams


async def _read(client: AsyncClient, seen: Seen) -> None:
    try:
        async with asyncio.timeout(LONGEST_S), client.attach(seen.result.id) as stream:
            async for event in stream.events():
                seen.result.add(event)
                seen.types.append(event["type"])
                seen.seqs.append(event["seq"])
                if event["type"] == "placed":
                    seen.placed_times.append(time.monotonic())
                elif event["type"] == "tokens":
                    seen.token_times.append(time.monotonic())
        seen.failure = seen.result.error["code"] if seen.result.error else ""
    except TimeoutError:
        seen.failure = "hung"
    except HeadraceError as error:
        seen.failure = error.code
    seen.ended = time.monotonic()
