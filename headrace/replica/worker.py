"""Drives the engine in its own thread, and hands each step's output to the output thread."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.engine.adapters import Adapters
from headrace.engine.engine import Engine
from headrace.engine.output import StepOutput
from headrace.engine.sequence import Sequence
from headrace.engine.weights import Weights
from headrace.protocol.cluster import LOCAL, Order, Route
from headrace.protocol.errors import HeadraceError, InvalidRequestError, StartupError, UnavailableError
from headrace.protocol.spec import StreamSpec
from headrace.replica.generation import Generation
from headrace.replica.preparation import Preparation, make_prompt_sequence, make_sequence
from headrace.replica.publisher import Publisher
from headrace.replica.reporter import ALONE, Contact, Gauge, News, Reporter
from headrace.streams.scripts import Claim
from headrace.streams.store import Store
from headrace.streams.writer import Writer
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.replica.follower import Follower
    from headrace.replica.prefill import Prefills

logger = logging.getLogger(__name__)

_LONGEST_STEP_S = 300

Result = TypeVar("Result")


class Worker:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        preparation: Preparation,
        store: Store,
        cluster_id: str,
        replica_id: str,
        node: str,
        model: str = "",
        contact: Contact = ALONE,
    ) -> None:
        self.follower: Follower | None = None  # in a cluster with a registry
        self.prefills: Prefills | None = None  # where replicas can reach each other
        self._peers_prompts: dict[
            str, tuple[Sequence, Future[int]]
        ] = {}  # for peers; the engine's thread has it
        self._engine, self._tokenizer, self._store = engine, tokenizer, store
        self._preparation = preparation
        self._preparing: set[asyncio.Task[None]] = set()
        self._id, self._gauge = replica_id, Gauge(engine)
        self._reporter = Reporter(
            engine, replica_id, node, model, contact, lambda: preparation.num_images_encoded
        )
        self._held: dict[str, tuple[Claim, asyncio.Future[bool]]] = {}  # by stream id, with when it is over
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._publisher = Publisher(
            Writer(store.keyspace), cluster_id, self._reporter, self._abort, self._obey
        )
        self._stopping = False
        self._step_began = math.inf
        self._crash: Future[None] = Future()
        self.crashed = asyncio.wrap_future(self._crash)
        for name, loop in (("engine", self._step_forever), ("output", self._publisher.run)):
            threading.Thread(target=self._guard, args=(loop,), name=name, daemon=True).start()

    async def take(self, stream_id: str, turn: int = 0, route: Route = LOCAL) -> asyncio.Future[bool] | None:
        """Takes a stream over, unless it has it. None if it has ended, or has had a later turn.

        The result comes when it is done with the stream: True if it wrote the last event.
        """
        held, over = self._held.get(stream_id, (None, None))
        claim = await self._store.claim(stream_id, self._id, turn, held)
        if claim and not self._can_run(claim.spec):
            await self._store.fail(stream_id, "model_changed", "It was submitted to another model.")
            return None
        if claim is None:
            return None
        return over if claim is held else self._begin(claim, route)

    async def prefill(self, name: str, spec: StreamSpec, route: Route) -> int:
        """Computes a prompt for a peer, and pins its blocks under `name`. Returns its cached tokens."""
        if not self._can_run(spec):
            raise UnavailableError("This replica has another model.")
        sequence, over = make_prompt_sequence(name, spec, []), asyncio.Future[bool]()
        computed: Future[int] = Future()
        computed.set_running_or_notify_cancel()
        try:
            if self.follower and not self.follower.hold(spec, over):
                await self.follower.prepare(spec, sequence, over)
            await self._preparation.attach_images(spec, sequence)
            if self.prefills:
                await self.prefills.find_prefix(spec.id, sequence, route)
            self.post(self._start_prefill, sequence, computed)
            result: asyncio.Future[Any] = asyncio.wrap_future(computed)
            await asyncio.wait([result, self.crashed], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise UnavailableError("The prefill replica has failed.")
            return computed.result()
        finally:
            self.post(self._end_prefill, name)  # before `over` lets another adapter take its number
            over.set_result(True)

    def pause(self, stream_id: str) -> None:
        """Stops running it. It stays open, for a later turn."""
        if held := self._held.pop(stream_id, None):
            self._publisher.post(partial(self._publisher.drop, held[0].attempt))

    def pause_all(self) -> None:
        for stream_id in list(self._held):
            self.pause(stream_id)

    def announce_adopted(self, context: str) -> None:
        self._reporter.adopted.append(context)
        self._publisher.report_soon()

    def announce(self, news: News, stream_id: str, turn: int) -> None:
        """In the next report, which goes out at once if this frees a place."""
        self._reporter.news.append((news, stream_id, turn))
        if news != "taken":
            self._publisher.report_soon()

    def report_all(self) -> None:
        self._obey(Order("report"))

    def describe(self, **facts: Any) -> None:
        """Fields of its status, for its reports from now on."""
        if (changed := self._reporter.facts | facts) != self._reporter.facts:
            self._reporter.facts = changed
            self._publisher.report_soon()

    def post(self, function: Callable[..., None], *arguments: Any) -> None:
        """To the engine's thread, from any."""
        self._commands.put(partial(function, *arguments))

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """On the engine's thread, between two steps. Any error but a StartupError fails the replica."""
        result: Future[Result] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(function(*arguments))
            except StartupError as error:
                result.set_exception(error)

        self._commands.put(run)
        return await asyncio.wrap_future(result)

    async def read(self, reader: Weights | Adapters, key: str, folder: Path) -> None:
        """While the engine goes on. Raises StartupError."""
        reading = asyncio.wrap_future(await self.call(reader.start_reading, key, folder))
        await asyncio.gather(reading, return_exceptions=True)
        if error := await self.call(reader.finish_reading, key):
            raise error

    def check_health(self) -> None:
        if self._crash.done():
            self._crash.result()
        if time.monotonic() - self._step_began > _LONGEST_STEP_S:
            raise TimeoutError(f"A step has taken over {_LONGEST_STEP_S} s.")

    def crash(self, error: Exception) -> None:
        """From any thread. Fails the router's watch and the health check, so that the streams move."""
        logger.error("The replica has failed.", exc_info=error)
        self.stop()
        with suppress(InvalidStateError):
            self._crash.set_exception(error)

    def stop(self) -> None:
        self._stopping = True
        self._commands.put(lambda: None)
        self._publisher.stop()

    def _can_run(self, spec: StreamSpec) -> bool:
        is_known = self.follower is not None or not (spec.weights or spec.adapter)
        return is_known and self._engine.runner.info.is_named(spec.fingerprint)

    def _begin(self, claim: Claim, route: Route) -> asyncio.Future[bool]:
        began = time.monotonic() - max(time.time() - claim.spec.created, 0)
        generation = Generation(claim, self._tokenizer, began, self._reporter.tally)
        sequence, over = make_sequence(generation), asyncio.wrap_future(generation.over)
        self._held[claim.spec.id] = claim, over
        over.add_done_callback(lambda _: self._let_go(claim))
        self._publisher.add(generation)
        has_its_model = self.follower is None or self.follower.hold(claim.spec, over)
        needs_more = claim.spec.grammar or claim.spec.images or generation.awaits_scores or any(route)
        if needs_more or not has_its_model:
            preparing = asyncio.create_task(
                self._prepare(generation, sequence, route, None if has_its_model else over)
            )
            self._preparing.add(preparing)
            preparing.add_done_callback(self._preparing.discard)
            over.add_done_callback(lambda _: preparing.cancel())
        else:
            self._commands.put(partial(self._start, generation, sequence))
        return over

    def _let_go(self, claim: Claim) -> None:
        if self._held.get(claim.spec.id, (None,))[0] is claim:
            del self._held[claim.spec.id]

    async def _prepare(
        self, generation: Generation, sequence: Sequence, route: Route, over: asyncio.Future[bool] | None
    ) -> None:
        """With `over`, it first needs its weights or its adapter."""
        try:
            if self.follower and over:
                await self.follower.prepare(generation.spec, sequence, over)
            await self._preparation.prepare(generation, sequence)
            if self.prefills and any(route):
                await self.prefills.find_prefix(generation.spec.id, sequence, route)
        except Exception as error:
            logger.exception("Stream %s could not be prepared.", generation.spec.id)
            known = (
                error if isinstance(error, HeadraceError) else HeadraceError(f"It failed to start: {error!r}")
            )
            self._publisher.post(partial(generation.fail, known.code, known.message))
        else:
            self._commands.put(partial(self._start, generation, sequence))

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self.crash(error)

    def _step_forever(self) -> None:
        while not self._stopping:
            if not self._engine.has_work:
                self._commands.get()()
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            self._step_began = time.monotonic()
            output = self._engine.step()
            self._step_began = math.inf
            if self._peers_prompts:
                self._finish_prefills(output)
            self._publisher.post_step(output, self._gauge.read())

    def _start(self, generation: Generation, sequence: Sequence) -> None:
        if generation.is_removed:  # its abort came first
            return sequence.drop_peer()
        try:
            self._engine.add(sequence)
        except InvalidRequestError as error:
            self._publisher.post(partial(generation.fail, error.code, error.message))

    def _start_prefill(self, sequence: Sequence, computed: Future[int]) -> None:
        try:
            self._engine.add(sequence)
            self._peers_prompts[sequence.id] = sequence, computed
        except InvalidRequestError as error:
            computed.set_exception(error)

    def _finish_prefills(self, output: StepOutput) -> None:
        """Before the next step can give their blocks away."""
        for name in output.finished.keys() & self._peers_prompts:
            sequence, computed = self._peers_prompts.pop(name)
            self._engine.tiers.pin(name, self._engine.scheduler.reusable_hashes(sequence))
            computed.set_result(sequence.num_cached_tokens or 0)

    def _end_prefill(self, name: str) -> None:
        if self._peers_prompts.pop(name, None):
            self._engine.abort(name)

    def _abort(self, sequence_id: str) -> None:
        self._commands.put(partial(self._engine.abort, sequence_id))

    def _obey(self, order: Order) -> None:
        def obey() -> None:
            if order.kind == "release":
                self._engine.cache.contexts.release(order.context)
            elif order.kind == "report":
                self._gauge.wants_whole = True

        self._commands.put(obey)
