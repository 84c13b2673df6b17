"""Builds engines and sequences for tests, and runs them to the end."""

import random
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.sequence import Sequence
from headrace.engine.speculation import Drafts
from headrace.ops.batch import read_logprobs
from headrace.ops.cpu import native
from headrace.protocol.spec import SamplingParams

REFERENCE = {"backend": "reference"}


def _covering_kernels():
    """Each variant once, and each format once. The tests in tests/ops cover the pairs."""
    variants = list(native.runnable_variants())
    fastest = variants[-1:]
    pairs = [(variant, "bfloat16" if variant == "portable" else "int16") for variant in variants]
    pairs += [(variant, name) for variant in fastest for name in (*native.DTYPES, "int8")]
    for variant, name in dict.fromkeys(pairs):
        setting = "dtype" if name in native.DTYPES else "quantize"
        yield pytest.param({"backend": "cpu", "cpu_variant": variant, setting: name}, id=f"{variant}-{name}")


CPU_KERNELS = list(_covering_kernels())


def engine_config(**settings) -> EngineConfig:
    return EngineConfig(**{"threads": 1, "kv_cache_tokens": 4096, "target_step_ms": 0} | settings)


def make_engine(folder: Path, **settings) -> Engine:
    return record_logits(Engine(folder, engine_config(**settings)))


def record_logits(engine: Engine) -> Engine:
    """Keeps a copy of each step's, for `Trace`."""
    forward, engine.last_logits = engine.runner.logits, None

    def copying(batch):
        logits = forward(batch)
        engine.last_logits = engine.runner.device.read_back(logits.float())
        return logits

    engine.runner.logits = copying
    return engine


def random_ids(count: int, seed: int = 0, vocab_size: int = 200) -> list[int]:
    return random.Random(seed).choices(range(vocab_size), k=count)


def make_sequence(id: str, prompt: list[int], max_tokens: int = 8, **sampling) -> Sequence:
    return Sequence(id, list(prompt), len(prompt), max_tokens, SamplingParams(**sampling))


def generated(sequence: Sequence) -> list[int]:
    return sequence.token_ids[sequence.num_prompt_tokens :]


class Trace:
    """Steps an engine and keeps, per sequence id, all that it did."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.outputs = defaultdict(list)  # each token with its logprobs
        self.logits: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.chunks: dict[str, list[range]] = defaultdict(list)
        self.finished, self.scores, self.embeddings = {}, {}, {}
        self.widest_step = self.num_steps = 0

    def step(self) -> None:
        engine, slots = self.engine, self.engine.slots
        wanted = {id: sequence.sampling.logprobs for id, sequence in engine.sequences.items()}
        previous, was_copying, output = engine._in_flight, engine.tiers.is_copying, engine.step()
        for id, result in zip(output.sequence_ids, output.results, strict=True):
            logprobs = None if wanted[id] is None else read_logprobs(result, wanted[id])
            self.outputs[id].append((int(result[0]), logprobs))
            self.logits[id].append(previous.rows[id].pop(0))
        self.finished |= output.finished
        self.scores |= output.scores
        self.embeddings |= output.embeddings
        step = engine._in_flight
        assert (
            step
            or previous
            or output.finished
            or was_copying
            or engine.tiers.is_copying
            or engine.pacer.row_limit < engine.config.max_num_batched_tokens
        )
        if step:
            self.num_steps += 1
            self.widest_step = max(self.widest_step, int(step.is_live.sum()))
            # This waits for the device, which `Engine.step` does not.
            logits, step.rows = engine.last_logits and torch.from_numpy(engine.last_logits()[0]), {}
            for slot in step.is_live.nonzero()[0]:
                end, last = step.plan.ends[slot], step._logits_ends[slot]
                self.chunks[slots.ids[slot]].append(range(end - step.plan.runs["count"][slot], end))
                step.rows[slots.ids[slot]] = [
                    logits[row] for row in range(last - step.plan.num_sampled[slot], last)
                ]

    def tokens(self, id: str) -> list[int]:
        return [token_id for token_id, _ in self.outputs[id]]

    def finish(self) -> "Trace":
        while self.engine.has_work:
            self.step()
        assert self.engine.cache.is_idle
        return self


def run(engine: Engine, *sequences: Sequence) -> Trace:
    for sequence in sequences:
        engine.add(sequence)
    return Trace(engine).finish()


def assert_same(trace, alone, skip=0, name="request"):
    actual, expected = torch.stack(trace.logits[name]), torch.stack(alone.logits[name][skip:])
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))
    assert trace.outputs[name] == alone.outputs[name][skip:]


def was_preempted(trace):
    """Whether the request had to compute a position again."""
    return any(after.start < before.stop for before, after in pairwise(trace.chunks["request"]))


def with_planted_drafts(engine, prompt, output):
    """Right and wrong ones for the first slot, planned before the verdict on the last is known."""
    slots, expected = engine.slots, [*prompt, *output]

    def propose(counts, row_limit):
        drafts = Drafts(counts * 0, {}, {}, [])
        if counts[0] == 1 and (length := int(slots.starts[0]) + 1) > len(prompt):
            guess = [*expected[length : length + length % 7], *[5, 6] * (length % 3 == 0)]
            drafts.counts[0] = engine.scheduler.reserve_drafts(0, min(len(guess), len(expected) - length - 1))
            drafts.guesses[0] = guess[: drafts.counts[0]]
        return drafts

    engine.speculator.propose = propose
    return engine
