"""Claims streams, drives the engine in its own thread, and hands each step's output to the output thread.

The async methods run on the replica's event loop. Only the engine's thread touches the engine: the others
send it commands, which it runs between steps.
"""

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
        # The prompts that it is computing for other replicas. Only the engine's thread uses this.
        self._remote_prefills: dict[str, tuple[Sequence, Future[int]]] = {}
        self._engine, self._tokenizer, self._store = engine, tokenizer, store
        self._preparation = preparation
        self._preparing: set[asyncio.Task[None]] = set()
        self._id, self._gauge = replica_id, Gauge(engine)
        self._reporter = Reporter(
            engine, replica_id, node, model, contact, lambda: preparation.num_images_encoded
        )
        self._claims: dict[str, tuple[Claim, asyncio.Future[bool]]] = {}  # by stream id, with `take`'s future
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._publisher = Publisher(
            Writer(store.keyspace), cluster_id, self._reporter, self._abort, self._apply_order
        )
        self._stopping = False
        self._step_began = math.inf
        self._crash: Future[None] = Future()
        self.crashed = asyncio.wrap_future(self._crash)
        for name, loop in (("engine", self._step_forever), ("output", self._publisher.run)):
            threading.Thread(target=self._run_or_crash, args=(loop,), name=name, daemon=True).start()

    async def take(self, stream_id: str, turn: int = 0, route: Route = LOCAL) -> asyncio.Future[bool] | None:
        """Claims a stream and starts it, unless it is running here. None if it has ended or had a later turn.

        The future resolves when this replica is done with the stream: to True if it wrote the last event.
        """
        held, over = self._claims.get(stream_id, (None, None))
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
        """Stops running a stream. It stays open in Redis, for the router to place again."""
        if held := self._claims.pop(stream_id, None):
            self._publisher.post(partial(self._publisher.drop, held[0].attempt))

    def pause_all(self) -> None:
        for stream_id in list(self._claims):
            self.pause(stream_id)

    def announce_adopted(self, context: str) -> None:
        self._reporter.adopted.append(context)
        self._publisher.report_soon()

    def announce(self, news: News, stream_id: str, turn: int) -> None:
        """Tells the router of a stream in the next report, which goes out at once if this frees a slot."""
        self._reporter.news.append((news, stream_id, turn))
        if news != "taken":
            self._publisher.report_soon()

    def report_all(self) -> None:
        self._apply_order(Order("report"))

    def describe(self, **facts: Any) -> None:
        """Sets fields of the replica's status, for all later reports."""
        if (changed := self._reporter.facts | facts) != self._reporter.facts:
            self._reporter.facts = changed
            self._publisher.report_soon()

    def post(self, function: Callable[..., None], *arguments: Any) -> None:
        """Queues a call for the engine's thread. Any thread may do so."""
        self._commands.put(partial(function, *arguments))

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a function on the engine's thread, between steps. Any error but StartupError is fatal."""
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
        """Reads weights or an adapter from `folder` while the engine keeps running. Raises StartupError."""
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
        """Fails the health check and the router's watch, so that the streams move. Any thread may call it."""
        logger.error("The replica has failed.", exc_info=error)
        self.stop()
        with suppress(InvalidStateError):
            self._crash.set_exception(error)

    def stop(self) -> None:
        self._stopping = True
        self._commands.put(lambda: None)  # wakes the engine's thread
        self._publisher.stop()

    def _can_run(self, spec: StreamSpec) -> bool:
        is_known = self.follower is not None or not (spec.weights or spec.adapter)
        return is_known and self._engine.runner.info.is_named(spec.fingerprint)

    def _begin(self, claim: Claim, route: Route) -> asyncio.Future[bool]:
        """Makes a claimed stream's `Generation` for the output thread, and its `Sequence` for the engine."""
        began = time.monotonic() - max(time.time() - claim.spec.created, 0)
        generation = Generation(claim, self._tokenizer, began, self._reporter.tally)
        sequence, over = make_sequence(generation), asyncio.wrap_future(generation.over)
        self._claims[claim.spec.id] = claim, over
        over.add_done_callback(lambda _: self._forget_claim(claim))
        self._publisher.add(generation)
        has_weights_and_adapter = self.follower is None or self.follower.hold(claim.spec, over)
        needs_preparing = claim.spec.grammar or claim.spec.images or generation.awaits_scores or any(route)
        if needs_preparing or not has_weights_and_adapter:
            preparing = asyncio.create_task(
                self._prepare(generation, sequence, route, None if has_weights_and_adapter else over)
            )
            self._preparing.add(preparing)
            preparing.add_done_callback(self._preparing.discard)
            over.add_done_callback(lambda _: preparing.cancel())
        else:
            self._commands.put(partial(self._start, generation, sequence))
        return over

    def _forget_claim(self, claim: Claim) -> None:
        current, _ = self._claims.get(claim.spec.id, (None, None))
        if current is claim:
            del self._claims[claim.spec.id]

    async def _prepare(
        self, generation: Generation, sequence: Sequence, route: Route, over: asyncio.Future[bool] | None
    ) -> None:
        """Does a stream's slow preparation, then starts it.

        `over` is given if it lacks weights or adapter.
        """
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

    def _run_or_crash(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            self.crash(error)

    def _step_forever(self) -> None:
        """The engine's thread."""
        while not self._stopping:
            if not self._engine.has_work:
                command = self._commands.get()  # sleeps until one comes
                command()
            for _ in range(self._commands.qsize()):
                command = self._commands.get()
                command()
            self._step_began = time.monotonic()
            output = self._engine.step()
            self._step_began = math.inf
            if self._remote_prefills:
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
            self._remote_prefills[sequence.id] = sequence, computed
        except InvalidRequestError as error:
            computed.set_exception(error)

    def _finish_prefills(self, output: StepOutput) -> None:
        """Pins the blocks of finished remote prefills, before the next step can reuse them."""
        for name in output.finished.keys() & self._remote_prefills:
            sequence, computed = self._remote_prefills.pop(name)
            self._engine.tiers.pin(name, self._engine.scheduler.reusable_hashes(sequence))
            computed.set_result(sequence.num_cached_tokens or 0)

    def _end_prefill(self, name: str) -> None:
        if self._remote_prefills.pop(name, None):
            self._engine.abort(name)

    def _abort(self, sequence_id: str) -> None:
        self._commands.put(partial(self._engine.abort, sequence_id))

    def _apply_order(self, order: Order) -> None:
        def apply() -> None:
            if order.kind == "release":
                self._engine.cache.contexts.release(order.context)
            elif order.kind == "report":
                self._gauge.wants_whole = True

        self._commands.put(apply)
