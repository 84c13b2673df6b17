"""The step loop: schedule, run, sample. Not thread-safe; one thread drives an engine."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from headrace.engine import sampler
from headrace.engine.block_pool import BlockPool
from headrace.engine.contexts import Contexts
from headrace.engine.drafter import Drafter
from headrace.engine.headroom import Headroom
from headrace.engine.lookahead import Lookahead
from headrace.engine.pacer import Pacer
from headrace.engine.packing import is_plain, pack, wants_hidden_states
from headrace.engine.runner import EngineConfig, Runner
from headrace.engine.scheduler import Chunk, Schedule, Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.speculation import Speculator
from headrace.ops.interface import Forward
from headrace.ops.sampling import INVALID_LOGITS
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.errors import InvalidRequestError, StreamError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks


class Launched(NamedTuple):
    chunks: list[Chunk]  # the plain ones in the order of `logits`
    logits: torch.Tensor  # a row for each plain chunk that closes its sequence's gap
    others: list[tuple[Chunk, torch.Tensor]]  # the chunks with drafts or a readout, and their rows
    began: float
    is_out_of_memory: bool = False


class Output(NamedTuple):
    sequence: Sequence
    token_id: int | None  # None for a sequence that ends with an error, or that asked for no tokens
    logprobs: sampler.Logprobs | None
    finished: bool
    error: StreamError | None = None


class Engine:
    def __init__(
        self, folder: Path, config: EngineConfig | None = None, ranks: "Ranks | None" = None
    ) -> None:
        config = self.config = config or EngineConfig()
        drafter = Drafter(config) if config.draft_model else None  # first, so the KV cache gets what is left
        self.runner = Runner(folder, config, ranks)
        self.pool = BlockPool(self.runner.num_blocks)
        self.contexts = Contexts(self.pool, config.context_ttl_s)
        self.scheduler = Scheduler(self.pool, min(config.max_num_seqs, config.max_num_batched_tokens))
        self.pacer = Pacer(config.target_step_ms / 1000, self.runner.even_position)
        self.speculator = Speculator(self.scheduler, self.runner, config, drafter)
        self.lookahead = Lookahead(self.scheduler, self.runner.logits)
        self.headroom = Headroom(config.max_num_batched_tokens)
        self._step_rows = 0
        self.sequences: dict[str, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        assert sequence.id not in self.sequences and not (sequence.num_generated and sequence.is_finished)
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
            if sequence.context and sequence.blocks:
                computed = sequence.block_hashes()[: sequence.num_computed // BLOCK_SIZE]
                self.contexts.keep(sequence.context, computed)
            self.scheduler.remove(sequence)
            self.speculator.forget(sequence)

    def step(self) -> list[Output]:
        return self.collect(self.launch(self.schedule().chunks))

    def schedule(self) -> Schedule:
        self.contexts.expire()
        scheduler, most = self.scheduler, self.headroom.next_limit()
        return scheduler.schedule(self.pacer.budget(scheduler.running, scheduler.waiting, most))

    def launch(self, chunks: list[Chunk]) -> Launched:
        """On a GPU this returns before the logits are computed. Abort nothing until `collect`."""
        began = time.perf_counter()
        self._step_rows = sum(end - start for _, start, end in chunks)
        try:
            ahead, logits = self.lookahead.take(chunks)
            taken = set(ahead)
            rest = [chunk for chunk in chunks if chunk not in taken]
            if not self.headroom.is_short:
                self.speculator.propose(rest)
                self._step_rows += sum(len(chunk.sequence.drafts) for chunk in rest)
            new, others = _run(self.runner.logits, [each for each in rest if not wants_hidden_states(each)])
            _, pooled = _run(self.runner.hidden_states, list(filter(wants_hidden_states, rest)))
            logits = new if not ahead else torch.cat([logits, new]) if len(new) else logits
        except torch.OutOfMemoryError:
            return Launched(chunks, torch.empty(0, 0), [], began, is_out_of_memory=True)
        return Launched(ahead + rest, logits, others + pooled, began)

    def collect(self, launched: Launched) -> list[Output]:
        outputs = self._give_way(launched.chunks) if launched.is_out_of_memory else self._read(launched)
        for output in outputs:
            if output.finished:
                self.abort(output.sequence.id)
        return outputs

    def _read(self, launched: Launched) -> list[Output]:
        for chunk in launched.chunks:
            self.scheduler.mark_computed(chunk)
        ready = [each.sequence for each in launched.chunks if is_plain(each) and each.sequence.gap == 0]
        outputs = self._sample(launched.logits, ready, self.runner.looks_ahead)
        for (sequence, _, end), rows in launched.others:
            if sequence.readout and not sequence.readout.is_done:
                sequence.readout.read(rows, end)
            if sequence.gap == 0 and sequence.max_tokens == 0:
                outputs.append(Output(sequence, None, None, True))
            elif sequence.gap == 0:
                outputs += self._verify(rows[-1 - len(sequence.drafts) :], sequence)
        if launched.logits.is_cuda and not ready:  # or the next step would be charged for this one
            torch.cuda.synchronize()
        self.pacer.observe(launched.chunks, time.perf_counter() - launched.began)
        return outputs

    def _give_way(self, chunks: list[Chunk]) -> list[Output]:
        """Out of memory: the chunks are computed again in smaller steps, and a single row fails."""
        for sequence, start, _ in chunks:
            sequence.num_computed, sequence.drafts = start, []
        if self.headroom.shrink(self._step_rows):
            return []
        error = StreamError("The GPU ran out of memory.", code="out_of_memory")
        return [Output(chunk.sequence, None, None, True, error) for chunk in chunks]

    def _verify(self, logits: torch.Tensor, sequence: Sequence) -> list[Output]:
        """Samples as if a step at a time, for as long as the drafts are what it would have sampled."""
        drafts, sequence.drafts = sequence.drafts, []
        outputs = self._sample(logits[:1], [sequence])
        for row, draft in enumerate(drafts, 1):
            if len(outputs) < row or outputs[-1].finished or outputs[-1].token_id != draft:
                break
            self.speculator.num_accepted += 1
            self.scheduler.mark_computed(Chunk(sequence, sequence.num_computed, sequence.num_computed + 1))
            outputs += self._sample(logits[row : row + 1], [sequence])
        return outputs

    def _sample(self, logits: torch.Tensor, sequences: list[Sequence], ahead: bool = False) -> list[Output]:
        try:
            samples = self._draw(logits, sequences, ahead)
        except torch.OutOfMemoryError:
            return self._give_way(
                [Chunk(each, each.num_computed - 1, each.num_computed) for each in sequences]
            )
        outputs = []
        for sequence, (token_id, logprobs) in zip(sequences, samples, strict=True):
            error = sequence.constraint.advance(token_id) if sequence.constraint else None
            if token_id == INVALID_LOGITS and not error:
                error = StreamError("The model's logits were not numbers.", code="invalid_logits")
            if error:
                outputs.append(Output(sequence, None, None, True, error))
            else:
                sequence.token_ids.append(token_id)
                outputs.append(Output(sequence, token_id, logprobs, sequence.is_finished))
        return outputs

    def _draw(self, logits: torch.Tensor, sequences: list[Sequence], ahead: bool) -> list[sampler.Sampled]:
        if not (self.runner.backend.is_triton and sequences):
            return sampler.sample(self.runner.backend, logits, sequences)
        from headrace.engine.device_sampler import Sampling

        sampling = Sampling(logits, sequences)
        if ahead:
            self.lookahead.start(sequences, sampling.token_ids)
        return sampling.read()


def _run(forward: Forward, chunks: list[Chunk]) -> tuple[torch.Tensor, list[tuple[Chunk, torch.Tensor]]]:
    """The plain chunks' rows, which are sampled together, and each other chunk's."""
    if not chunks:
        return torch.empty(0, 0), []
    others = [chunk for chunk in chunks if not is_plain(chunk)]
    batch, counts = pack([*filter(is_plain, chunks), *others])
    num_plain = len(chunks) - len(others)
    plain, *rest = forward(batch).split([sum(counts[:num_plain]), *counts[num_plain:]])
    return plain, list(zip(others, rest, strict=True))
