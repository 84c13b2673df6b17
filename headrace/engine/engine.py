"""The step loop. Start at `Engine.step`. Not thread-safe: one thread drives an engine.

Scheduling is asynchronous: the host launches step N+1 before it has read the tokens of step N.

host     schedule N+1, launch N+1 | wait for N, postprocess N | sample N+1 | schedule N+2 ...
device   ... forward N, sample N  | forward N+1 .......................... | sample N+1 ...
"""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from headrace.engine import longrope, sampler
from headrace.engine.cache import CacheManager
from headrace.engine.config import EngineConfig
from headrace.engine.output import StepOutput
from headrace.engine.pacer import Pacer
from headrace.engine.runner import Runner
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.slots import Slots
from headrace.engine.speculation import Speculator
from headrace.engine.step import Step
from headrace.engine.tiers.opening import open_tiers
from headrace.engine.turns import Turns
from headrace.protocol.errors import InvalidRequestError, StartupError, StreamError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks


class Engine:
    def __init__(
        self, folder: Path, config: EngineConfig | None = None, ranks: "Ranks | None" = None
    ) -> None:
        config = self.config = config or EngineConfig()
        runner = self.runner = Runner(folder, config, ranks)
        self.slots = Slots(runner.num_slots, runner.info.max_model_len, runner.info.vocab_size)
        groups = runner.cache_shape.make_groups(runner.num_blocks, runner.num_slots)
        self.pacer = Pacer(
            config.target_step_ms / 1000, runner.model.even_position, config.max_num_batched_tokens
        )
        self.tiers = open_tiers(runner, groups, config, self.pacer.seconds_to_compute)
        self.cache = CacheManager(groups, config.context_ttl_s, self.tiers)
        self.scheduler = Scheduler(self.slots, self.cache)
        self.speculator = Speculator(self.scheduler, runner, config)
        self._turns = Turns(self.slots, runner.weights)
        self.sequences: dict[str, Sequence] = {}
        self._in_flight: Step | None = None
        self._last_read, self._has_ranks = 0.0, ranks is not None

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self._in_flight or self.tiers.is_copying)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. Raises InvalidRequestError if its ids or its length do not fit the model."""
        assert sequence.id not in self.sequences and sequence.weights in self.runner.weights
        assert 0 <= sequence.adapter <= (self.runner.adapters.capacity if self.runner.adapters else 0)
        # The kernels index memory by these numbers, so they are checked again here.
        info, ids = self.runner.info, [*sequence.token_ids, *sequence.sampling.logit_bias]
        if not sequence.token_ids or min(ids) < 0 or max(ids) >= info.vocab_size:
            raise InvalidRequestError(f"A prompt needs at least one token, and ids below {info.vocab_size}.")
        if sequence.num_prompt_tokens + sequence.max_tokens > info.max_model_len:
            raise InvalidRequestError(
                f"Prompt and output do not fit the context of {info.max_model_len} tokens."
            )
        assert len(sequence.token_ids) < sequence.num_prompt_tokens + max(sequence.max_tokens, 1)
        longrope.choose_factors(sequence, info.short_context)
        self.sequences[sequence.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, sequence_id: str) -> None:
        """Removes a sequence, finished or not. Its results from the step in flight will be ignored."""
        if sequence := self.sequences.pop(sequence_id, None):
            if sequence.context and sequence.slot is not None:
                self.cache.keep(sequence.slot, sequence.context)
            self.scheduler.remove(sequence)
            self.speculator.forget(sequence_id)
            sequence.drop_peer()

    def sleep(self) -> None:
        """Frees the device's memory. Every sequence must have left."""
        assert not self.sequences
        self._postprocess(StepOutput())
        self.cache.clear()
        self.runner.weights.sleep()

    def wake(self) -> None:
        """Undoes `sleep`. Raises StartupError, and stays asleep, if the device has no room."""
        try:
            self.runner.weights.wake()
        except torch.OutOfMemoryError:
            if self._has_ranks:  # the other ranks are waiting for this one, so it cannot back out
                raise
        else:
            return
        self.runner.weights.sleep()  # outside the handler, whose traceback holds what was allocated
        raise StartupError("The GPU has no room for the model. Free the memory that the trainer holds.")

    def step(self) -> StepOutput:
        """Launches the next step, and returns the output of the previous one."""
        output = StepOutput()
        if self._in_flight and not self.runner.device.is_queued:
            # This device computes as it is called, so launching first would only delay these tokens.
            self._postprocess(output)
            return output
        if self.speculator.needs_last_step:
            self._postprocess(output)
        admitted = self._admit(output)
        was_idle = not self._in_flight
        step = self._schedule()
        try:
            new_blocks = self.cache.take_new_blocks(table_width=self.runner.table.blocks.shape[2])
            step.launch(self.runner, admitted, new_blocks)
            self._postprocess(output)  # of the previous step, while this one's forward pass runs
            if step.plan.has_rows.any():
                step.sample(self.runner)
                self._in_flight = step
        except torch.OutOfMemoryError:
            self._postprocess(output)
            self._recover_from_oom(step, output)
        self.tiers.start_loads()  # only now: the previous step could still write to the blocks they fill
        if was_idle and not self._in_flight and not output.finished and self.has_work:
            self.tiers.wait()  # nothing can run until a copy between tiers ends
        return output

    def _admit(self, output: StepOutput) -> dict[int, sampler.SlotContent]:
        """Allocates blocks and admits sequences. Returns what the device must be told of each new slot."""
        self.cache.contexts.expire()
        admitted = {}
        for slot in self.scheduler.allocate():
            sequence = self.slots.sequences[slot]
            tokens = self.slots.tokens[slot, : len(sequence.token_ids)].copy()
            admitted[slot] = sampler.describe(sequence, tokens, self.runner.info.vocab_size)
            sequence.drop_peer()
            if sequence.num_cached_tokens is None:  # its first admission, not one after preemption
                num_cached = min(len(tokens) - int(self.slots.gap[slot]), sequence.num_prompt_tokens)
                self.tiers.meter.add("device", "hit_tokens", max(num_cached - sequence.num_loaded_tokens, 0))
                num_cached = min(num_cached, sequence.most_cached_tokens)
                output.admitted[sequence.id] = sequence.num_cached_tokens = num_cached
        return admitted

    def _schedule(self) -> Step:
        """Chooses each slot's tokens and drafts for the next step."""
        budget = self.pacer.budget(self.slots)
        counts = self.scheduler.schedule_tokens(budget, may_run=self._turns.choose())
        drafts = self.speculator.propose(counts, self.pacer.row_limit)
        return Step(self.slots, self.scheduler.advance(counts, drafts.counts), drafts)

    def _postprocess(self, output: StepOutput) -> None:
        """Waits for the step in flight, adds its tokens to `output`, and removes finished sequences."""
        step, slots = self._in_flight, self.slots
        if step is None:
            return
        self._in_flight = None
        results, *hidden = step.wait()
        began = max(step.began, self._last_read)
        self._last_read = time.perf_counter()
        self.pacer.observe(step.plan, self._last_read - began)
        output.num_batched_tokens = int(step.plan.runs["count"].sum())
        output.seconds = self._last_read - began
        if slots.readouts:
            step.take_readouts(output, results, *hidden)
        num_new_tokens = step.take_tokens(output, results)
        self.speculator.observe(step.drafts, num_new_tokens)

        # A slot that sampled has computed all but its newest token. A prefill has reached its chunk's end.
        is_live = step.is_live
        ends = np.where(step.plan.num_sampled, slots.num_tokens - 1, step.plan.ends)
        num_computed = np.where(is_live, ends, 0)
        self.scheduler.mark_computed(num_computed)
        for sequence_id in slots.ids[is_live & (num_computed >= slots.num_to_compute)]:
            sequence = self.sequences[sequence_id]
            if longrope.has_more_to_compute(sequence) and sequence_id not in output.finished:
                longrope.restart(sequence, self.scheduler)
            else:
                output.finished.setdefault(sequence_id, None)
        for sequence_id in output.finished:
            self.abort(sequence_id)

    def _recover_from_oom(self, step: Step, output: StepOutput) -> None:
        """Preempts every sequence and lowers the token budget. A step of one token fails its sequence."""
        if self._has_ranks:
            raise RuntimeError("Out of memory within a step, which the other ranks cannot leave.")
        num_rows = int(step.plan.runs["count"].sum())
        self.pacer.shrink(num_rows)
        if num_rows == 1:
            error = "The GPU ran out of memory."
            for sequence_id in self.slots.ids[step.is_live]:
                output.finished[sequence_id] = StreamError(error, code="out_of_memory")
                self.abort(sequence_id)
        while self.slots.sequences:
            self.scheduler.preempt()
