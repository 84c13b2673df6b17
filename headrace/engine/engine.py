"""The step loop: schedule, run, sample. Not thread-safe; one thread drives an engine."""

import time
from pathlib import Path
from typing import NamedTuple

import torch

from headrace.engine import sampler
from headrace.engine.block_pool import BlockPool
from headrace.engine.pacer import Pacer
from headrace.engine.runner import EngineConfig, Runner
from headrace.engine.scheduler import Chunk, Schedule, Scheduler
from headrace.engine.sequence import Sequence
from headrace.ops.batch import Batch
from headrace.ops.sampling import INVALID_LOGITS
from headrace.protocol.errors import InvalidRequestError


class Launched(NamedTuple):
    chunks: list[Chunk]
    logits: torch.Tensor  # a row for each chunk that closes its sequence's gap
    began: float = 0.0


class Output(NamedTuple):
    sequence: Sequence
    token_id: int | None  # None where the model's logits were not numbers; that ends the sequence
    logprobs: sampler.Logprobs | None
    finished: bool


class Engine:
    def __init__(self, folder: Path, config: EngineConfig | None = None) -> None:
        self.config = config or EngineConfig()
        self.runner = Runner(folder, self.config)
        self.pool = BlockPool(self.runner.num_blocks)
        self.scheduler = Scheduler(
            self.pool, min(self.config.max_num_seqs, self.config.max_num_batched_tokens)
        )
        self.pacer = Pacer(self.config.target_step_ms / 1000, self.runner.even_position)
        self.sequences: dict[str, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        assert sequence.id not in self.sequences and not sequence.is_finished
        # The kernels index memory by these numbers, so they are checked here whoever checked before.
        info, ids = self.runner.info, [*sequence.token_ids, *sequence.sampling.logit_bias]
        if not sequence.token_ids or min(ids) < 0 or max(ids) >= info.vocab_size:
            raise InvalidRequestError(f"A prompt needs at least one token, and ids below {info.vocab_size}.")
        if sequence.num_prompt_tokens + sequence.max_tokens > info.max_model_len:
            raise InvalidRequestError(
                f"Prompt and output do not fit the context of {info.max_model_len} tokens."
            )
        self.sequences[sequence.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, sequence_id: str) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> list[Output]:
        return self.collect(self.launch(self.schedule().chunks))

    def schedule(self) -> Schedule:
        scheduler, most = self.scheduler, self.config.max_num_batched_tokens
        return scheduler.schedule(self.pacer.budget(scheduler.running, scheduler.waiting, most))

    def launch(self, chunks: list[Chunk]) -> Launched:
        """On a GPU this returns before the logits are computed. Abort nothing until `collect`."""
        if not chunks:
            return Launched(chunks, torch.empty(0, self.runner.info.vocab_size))
        began, batch = time.perf_counter(), Batch()
        for sequence, start, end in chunks:
            closes_gap = end == len(sequence.token_ids)
            batch.add(sequence.token_ids[start:end], start, sequence.blocks, closes_gap, sequence.num_shared)
        return Launched(chunks, self.runner.logits(batch), began)

    def collect(self, launched: Launched) -> list[Output]:
        for chunk in launched.chunks:
            self.scheduler.mark_computed(chunk)
        ready = [chunk.sequence for chunk in launched.chunks if chunk.sequence.gap == 0]
        samples = sampler.sample(self.runner.backend, launched.logits, ready)
        self.pacer.observe(launched.chunks, time.perf_counter() - launched.began)
        outputs = []
        for sequence, (token_id, logprobs) in zip(ready, samples, strict=True):
            if token_id == INVALID_LOGITS:
                outputs.append(Output(sequence, None, None, True))
            else:
                sequence.token_ids.append(token_id)
                outputs.append(Output(sequence, token_id, logprobs, sequence.is_finished))
            if outputs[-1].finished:
                self.abort(sequence.id)
        return outputs
