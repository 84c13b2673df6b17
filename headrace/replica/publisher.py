"""The output thread: turns the engine's steps into events, and sends them and the reports to Redis.

Only this thread touches a generation. The others hand it work through `post`.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from redis import RedisError

from headrace.engine.output import StepOutput
from headrace.ops.batch import read_logprobs
from headrace.protocol.cluster import Order, Report
from headrace.protocol.tally import BUCKETS_STEP_TOKENS
from headrace.replica.generation import Generation
from headrace.replica.reporter import Reading, Reporter
from headrace.streams.scripts import FENCED, Write
from headrace.streams.writer import Writer

# Each heartbeat sends a report and a write for every stream, even an empty one. Redis refuses the write of
# a stream that was cancelled or has moved (it is fenced), which is how the replica learns of that.
_HEARTBEAT_S = 0.25
_RETRY_S = 0.2
# Back pressure: how many steps the engine may run ahead of Redis, and of this thread.
MAX_STEPS_AHEAD = 256
_MAX_STEPS_UNREAD = 8  # this bounds how late a stop string ends a sequence


class Publisher:
    """Calls `abort` with each sequence id that is no longer wanted, and `on_order` with router orders."""

    def __init__(
        self,
        writer: Writer,
        cluster_id: str,
        reporter: Reporter,
        abort: Callable[[str], None],
        on_order: Callable[[Order], None],
    ) -> None:
        self._writer, self._cluster_id, self._reporter = writer, cluster_id, reporter
        self._abort, self._on_order = abort, on_order
        self._generations: dict[str, Generation] = {}  # by sequence id, which is the attempt's token
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._num_posted = self._num_read = self._num_stored = 0  # steps
        self._next_heartbeat = self._retry_at = 0.0
        self._stopping = self._awaits_redis = self._owes_report = False

    def post(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)

    def add(self, generation: Generation) -> None:
        self.post(partial(self._generations.__setitem__, generation.claim.attempt, generation))

    def post_step(self, output: StepOutput, load: Reading) -> None:
        """Takes a step's output from the engine's thread. Blocks while this thread or Redis is far behind."""
        self._num_posted += 1
        self.post(partial(self._read_step, output, load, time.monotonic()))
        if not self._has_room():
            with self._progress:
                self._progress.wait_for(self._has_room)

    def report_soon(self) -> None:
        """Asks for a report before the next heartbeat. Any thread may call it."""
        if not self._owes_report:
            self._owes_report = True
            self.post(lambda: None)

    def drop(self, attempt: str) -> None:
        """Gives a stream up, unless it has only its last events to send."""
        if (generation := self._generations.get(attempt)) and not generation.done:
            self._remove(generation, has_ended=False)

    def stop(self) -> None:
        self._stopping = True
        self.post(lambda: None)
        self._note_progress()

    def run(self) -> None:
        while not self._stopping:
            self._work_until(max(self._first_due(), self._retry_at))
            if (now := time.monotonic()) >= self._retry_at and not self._stopping:
                self._flush(now)
            self._note_progress()

    def _has_room(self) -> bool:
        is_read = self._num_posted - self._num_read < _MAX_STEPS_UNREAD or self._awaits_redis
        return (is_read and self._num_posted - self._num_stored < MAX_STEPS_AHEAD) or self._stopping

    def _note_progress(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def _first_due(self) -> float:
        first = 0.0 if self._owes_report else self._next_heartbeat
        for each in self._generations.values():
            if each.outbox.due < first or each.deadline < first:
                first = min(each.outbox.due, each.deadline)
        return first

    def _work_until(self, due: float) -> None:
        """Runs the posted work. If there is none, waits for some until the time `due`."""
        try:
            work = self._inbox.get(timeout=max(due - time.monotonic(), 0))
        except queue.Empty:
            return
        work()
        for _ in range(self._inbox.qsize()):
            work = self._inbox.get()
            work()

    def _read_step(self, output: StepOutput, load: Reading, now: float) -> None:
        """Passes a step's output to its generations.

        The engine learns of a stop late, so done ones skip it.
        """
        self._reporter.note(load)
        if output.num_batched_tokens:
            self._reporter.tally.observe("step_tokens", output.num_batched_tokens, BUCKETS_STEP_TOKENS)
            self._reporter.tally.observe("step", output.seconds)
        for sequence_id, num_cached in output.admitted.items():
            if generation := self._unfinished(sequence_id):
                generation.place(self._reporter.replica_id, num_cached, output.admitted_at)
        for sequence_id, scores in output.scores.items():
            if generation := self._unfinished(sequence_id):
                generation.score(scores)
        for sequence_id, vector in output.embeddings.items():
            if generation := self._unfinished(sequence_id):
                generation.end_with_embedding(vector, now)
        self._read_tokens(output, now)
        for sequence_id, error in output.finished.items():
            if (generation := self._unfinished(sequence_id)) and error:
                generation.fail(error.code, error.message)
            elif generation:  # it asked for no tokens
                generation.end("length", now)
        self._num_read += 1
        if self._num_read - self._num_stored > MAX_STEPS_AHEAD // 2:
            self._next_heartbeat = 0.0

    def _read_tokens(self, output: StepOutput, now: float) -> None:
        generations = map(self._generations.get, output.sequence_ids)
        token_ids = output.results[:, 0].tolist()
        for row, generation in enumerate(generations):
            if generation is None or generation.done:
                continue
            count = generation.num_logprobs
            logprobs = None if count is None else read_logprobs(output.results[row], count)
            generation.add(token_ids[row], logprobs, now)
            if generation.done and generation.claim.attempt not in output.finished:
                self._abort(generation.claim.attempt)

    def _unfinished(self, sequence_id: str) -> Generation | None:
        generation = self._generations.get(sequence_id)
        return None if generation is None or generation.done else generation

    def _flush(self, now: float) -> None:
        """Sends Redis the events that are due, and a report if one is due."""
        generations = self._generations.values()
        if is_heartbeat := now >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_S
        due = [each for each in generations if is_heartbeat or each.outbox.due <= now or each.deadline <= now]
        writes = [each.take_write(now) for each in due]
        for generation in due if is_heartbeat else ():
            generation.count_tokens()
        report = None
        if is_heartbeat or self._owes_report:
            self._owes_report, self._reporter.tally["redis_errors"] = False, self._writer.num_errors
            report = self._reporter.take(
                draining=sum(each.done and not each.outbox.ended for each in generations)
            )
        if writes or report:
            self._awaits_redis = True  # lets the engine run on while Redis is slow
            self._note_progress()
            self._send(due, writes, report)
            self._awaits_redis = False

    def _send(self, generations: list[Generation], writes: list[Write], report: Report | None) -> None:
        """Writes to Redis.

        Rewinds the streams whose events did not arrive, and removes those that are over.
        """
        try:
            last_seqs, orders = self._writer.send(writes, self._cluster_id, report)
        except RedisError:  # the router notices that a report is missing
            for generation, write in zip(generations, writes, strict=True):
                generation.rewind(write.first_seq - 1)
            self._retry_at = time.monotonic() + _RETRY_S
            return
        self._num_stored = self._num_read
        for order in orders:
            self._on_order(order)
        for generation, write, last_seq in zip(generations, writes, last_seqs, strict=True):
            if last_seq != FENCED and last_seq < write.first_seq + len(write.events) - 1:
                generation.rewind(last_seq)
            elif last_seq == FENCED or write.ends:
                self._reporter.tally.add("ended abort", not generation.done)  # cancelled, or taken over
                self._remove(generation, has_ended=last_seq != FENCED)

    def _remove(self, generation: Generation, has_ended: bool) -> None:
        del self._generations[generation.claim.attempt]
        generation.count_tokens()
        generation.trace(self._reporter.replica_id)
        # Abort first: once `over` is set, another adapter may take this sequence's adapter number.
        generation.is_removed = True
        self._abort(generation.claim.attempt)
        generation.over.set_result(has_ended)
