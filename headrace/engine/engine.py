"""The step loop. Not thread-safe; one thread drives an engine.

host     schedule N+1, launch N+1 | wait for N, update N | sample N+1 | schedule N+2 ...
device   ... forward N, sample N  | forward N+1 ..................... | sample N+1 ...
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
        assert sequence.id not in self.sequences and sequence.weights in self.runner.weights
        assert 0 <= sequence.adapter <= (self.runner.adapters.capacity if self.runner.adapters else 0)
        # The kernels index memory by these numbers, so they are checked here whoever checked before.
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
        """Its rows in the step in flight are dropped when they come back."""
        if sequence := self.sequences.pop(sequence_id, None):
            if sequence.context and sequence.slot is not None:
                self.cache.keep(sequence.slot, sequence.context)
            self.scheduler.remove(sequence)
            self.speculator.forget(sequence_id)
            sequence.drop_peer()

    def sleep(self) -> None:
        """Frees the device, once every sequence has left."""
        assert not self.sequences
        self._update(StepOutput())
        self.cache.clear()
        self.runner.weights.sleep()

    def wake(self) -> None:
        """Raises StartupError, and sleeps on, if the device has no room."""
        try:
            self.runner.weights.wake()
        except torch.OutOfMemoryError:
            if self._has_ranks:  # which wait for this one
                raise
        else:
            return
        self.runner.weights.sleep()  # outside the handler, whose traceback holds what was allocated
        raise StartupError("The GPU has no room for the model. Free the memory that the trainer holds.")

    def step(self) -> StepOutput:
        """Starts a step, and returns what the one before it gave."""
        output = StepOutput()
        if self._in_flight and not self.runner.device.is_queued:  # the next step would only delay this one's
            self._update(output)
            return output
        if self.speculator.needs_last_step:
            self._update(output)
        joined, was_idle = self._admit(output), not self._in_flight
        step = self._schedule()
        try:
            step.launch(self.runner, joined, self.cache.take_new_blocks(self.runner.table.blocks.shape[2]))
            self._update(output)
            if step.plan.has_rows.any():
                step.sample(self.runner)
                self._in_flight = step
        except torch.OutOfMemoryError:
            self._update(output)
            self._recover(step, output)
        self.tiers.start_loads()  # the step that could still write to their blocks has been read
        if was_idle and not self._in_flight and not output.finished and self.has_work:
            self.tiers.wait()
        return output

    def _admit(self, output: StepOutput) -> dict[int, sampler.SlotContent]:
        self.cache.contexts.expire()
        joined = {}
        for slot in self.scheduler.allocate():
            sequence = self.slots.sequences[slot]
            tokens = self.slots.tokens[slot, : len(sequence.token_ids)].copy()
            joined[slot] = sampler.describe(sequence, tokens, self.runner.info.vocab_size)
            sequence.drop_peer()
            if sequence.num_cached_tokens is None:
                num_cached = min(len(tokens) - int(self.slots.gap[slot]), sequence.num_prompt_tokens)
                self.tiers.meter.add("device", "hit_tokens", max(num_cached - sequence.num_loaded_tokens, 0))
                num_cached = min(num_cached, sequence.most_cached_tokens)
                output.admitted[sequence.id] = sequence.num_cached_tokens = num_cached
        return joined

    def _schedule(self) -> Step:
        counts = self.scheduler.spend(self.pacer.budget(self.slots), self._turns.choose())
        drafts = self.speculator.propose(counts, self.pacer.row_limit)
        return Step(self.slots, self.scheduler.advance(counts, drafts.counts), drafts)

    def _update(self, output: StepOutput) -> None:
        step, self._in_flight, slots = self._in_flight, None, self.slots
        if step is None:
            return
        results, *hidden = step.wait()
        began, self._last_read = max(step.began, self._last_read), time.perf_counter()
        self.pacer.observe(step.plan, self._last_read - began)
        output.num_batched_tokens = int(step.plan.runs["count"].sum())
        output.seconds = self._last_read - began
        if slots.readouts:
            step.read_prompts(output, results, *hidden)
        self.speculator.observe(step.drafts, step.take_tokens(output, results))
        is_live = step.is_live
        num_computed = np.where(
            is_live, np.where(step.plan.num_sampled, slots.num_tokens - 1, step.plan.ends), 0
        )
        self.scheduler.mark_computed(num_computed)
        for sequence_id in slots.ids[is_live & (num_computed >= slots.num_to_compute)]:
            sequence = self.sequences[sequence_id]
            if longrope.has_more_to_compute(sequence) and sequence_id not in output.finished:
                longrope.restart(sequence, self.scheduler)
            else:
                output.finished.setdefault(sequence_id, None)
        for sequence_id in output.finished:
            self.abort(sequence_id)

    def _recover(self, step: Step, output: StepOutput) -> None:
        """From a lack of memory: all start again from the cache in smaller steps, and a single row fails."""
        if self._has_ranks:
            raise RuntimeError("Out of memory within a step, which the other ranks cannot leave.")
        self.pacer.shrink(num_rows := int(step.plan.runs["count"].sum()))
        for sequence_id in self.slots.ids[step.is_live] if num_rows == 1 else ():
            output.finished[sequence_id] = StreamError("The GPU ran out of memory.", code="out_of_memory")
            self.abort(sequence_id)
        while self.slots.sequences:
            self.scheduler.preempt()
