"""Builds engines and sequences for tests, and runs them to the end."""

import random
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from headrace.engine.engine import Engine, Output
from headrace.engine.runner import EngineConfig
from headrace.engine.sequence import Sequence
from headrace.ops.cpu import native
from headrace.protocol.spec import SamplingParams

REFERENCE = {"backend": "reference"}
CPU_KERNELS = [
    pytest.param(
        {"backend": "cpu", "cpu_variant": variant, "dtype" if name in native.DTYPES else "quantize": name},
        id=f"{variant}-{name}",
    )
    for variant in native.runnable_variants()
    for name in native.FORMATS
]


def engine_config(**settings) -> EngineConfig:
    return EngineConfig(**{"threads": 1, "kv_cache_tokens": 4096, "target_step_ms": 0} | settings)


def make_engine(folder: Path, **settings) -> Engine:
    return Engine(folder, engine_config(**settings))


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
        self.outputs: dict[str, list[Output]] = defaultdict(list)
        self.logits: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.chunks: dict[str, list[range]] = defaultdict(list)
        self.widest_step = 0

    def step(self) -> None:
        chunks = self.engine.schedule().chunks
        assert chunks, "the engine is stuck"
        self.widest_step = max(self.widest_step, len(chunks))
        for sequence, start, end in chunks:
            self.chunks[sequence.id].append(range(start, end))
        launched = self.engine.launch(chunks)
        logits = launched.logits.clone()  # sampling changes them
        for output, row in zip(self.engine.collect(launched), logits, strict=True):
            self.outputs[output.sequence.id].append(output)
            self.logits[output.sequence.id].append(row)

    def tokens(self, id: str) -> list[int | None]:
        return [output.token_id for output in self.outputs[id]]

    def finish(self) -> "Trace":
        while self.engine.sequences:
            self.step()
        assert self.engine.pool.num_free == self.engine.pool.num_blocks
        return self


def run(engine: Engine, *sequences: Sequence) -> Trace:
    for sequence in sequences:
        engine.add(sequence)
    return Trace(engine).finish()
