import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.engine.config import EngineConfig
from headrace.engine.groups import FullGroup, WindowGroup
from headrace.engine.runner import Runner
from headrace.engine.sizing import CacheShape
from headrace.ops.table import FULL, RECURRENT, Retention
from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.fake_engine import FakeEngine

KIB, MIB, GIB = 2**10, 2**20, 2**30
GPU = EngineConfig(device="cuda", max_num_seqs=256, max_num_batched_tokens=8192)
QWEN3_5 = CacheShape(GPU, 262_144, {FULL: 320 * KIB, RECURRENT: 62 * MIB}, slot_bytes=62 * MIB)


def test_one_full_group_gets_the_given_tokens_or_the_room():
    shape = CacheShape(EngineConfig(kv_cache_tokens=1000), 64, {FULL: 10}, 0)
    assert shape.count_blocks(shape.given_bytes, num_slots=1) == {FULL: 62}
    shape = CacheShape(EngineConfig(), 64, {FULL: 10}, 0)
    assert [shape.count_blocks(room, num_slots=2)[FULL] for room in (-5, 9, 109, GIB)] == [0, 0, 10, 32]


@pytest.mark.parametrize(
    ("window", "block_bytes", "gain"),
    [(1024, (1280 * KIB, 6656 * KIB), 2.6), (128, (576 * KIB, 576 * KIB), 1.6)],
    ids=["gemma-3-27b", "gpt-oss-120b"],
)
def test_windows_leave_more_context_in_the_same_memory(window, block_bytes, gain):
    shape = CacheShape(GPU, 131_072, dict(zip((FULL, Retention(window)), block_bytes, strict=True)), 0)
    num_blocks = shape.count_blocks(16 * GIB, num_slots=256)
    assert num_blocks[FULL] >= gain * (16 * GIB // sum(block_bytes))
    assert shape.bytes_of(num_blocks) <= 16 * GIB


def test_a_model_with_only_windows_has_its_whole_context_once_a_window_fits():
    shape = CacheShape(GPU, 32_768, {Retention(4096): 1}, 0)
    assert [shape.longest_sequence(shape.count_blocks(room, 256)) for room in (257, 258)] == [4112, 32_768]


def test_a_draft_models_window_frees_nothing():
    groups = {Retention(512): 1, Retention(1024): 1}
    shape = CacheShape(GPU, 32_768, groups, 0, of_draft_model=frozenset([Retention(512)]))
    num_blocks = shape.count_blocks(1000, num_slots=4)
    assert list(map(type, shape.make_groups(num_blocks, 4))) == [FullGroup, WindowGroup]
    assert shape.longest_sequence(num_blocks) == num_blocks[Retention(512)] * BLOCK_SIZE


@pytest.mark.parametrize(
    ("room", "counts"), [(200 * GIB, (256, 1040)), (35 * GIB, (192, 97)), (100 * MIB, (1, 0))]
)
def test_recurrent_states_take_half_of_the_room_and_then_cost_slots(room, counts):
    assert QWEN3_5.count_states(room) == counts


@pytest.mark.parametrize(("weight_bytes", "share"), [(66 * GIB, 1.0), (51 * GIB, 1.0), (20 * GIB, 0.5)])
def test_on_a_gpu_states_leave_room_for_a_step_and_for_attention(monkeypatch, weight_bytes, share):
    """The first is Qwen3.5-35B-A3B on an H100."""
    total, vocab_size, runner = 79 * GIB, 248_320, Runner.__new__(Runner)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (total - weight_bytes, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: weight_bytes)
    runner.model, runner.backend = SimpleNamespace(vocab_size=vocab_size), SimpleNamespace(is_triton=True)
    num_slots, num_snapshots = QWEN3_5.count_states(runner._estimate_room(replace(GPU, num_gpus=share)))
    states = (num_slots + num_snapshots) * QWEN3_5.slot_bytes
    step = 2 * GPU.max_num_batched_tokens * vocab_size + GIB
    assert num_slots >= 8 and 0.93 * share * total - weight_bytes - step - states >= states


def test_a_sequence_of_the_longest_length_runs_alone_in_any_room():
    for seed in range(60):
        rng = random.Random(seed)
        groups = rng.sample([FULL, Retention(2), Retention(33), Retention(100)], rng.randint(1, 3))
        config = EngineConfig(max_num_seqs=rng.choice([1, 8]), max_num_batched_tokens=rng.choice([8, 200]))
        shape = CacheShape(config, 200, {group: rng.randint(1, 5) for group in groups}, 0)
        num_blocks = shape.count_blocks(room := rng.randint(15, 100), config.num_slots)
        assert shape.bytes_of(num_blocks) <= room
        length = shape.longest_sequence(num_blocks)
        engine = FakeEngine(num_blocks, config.max_num_batched_tokens, draft_seed=seed)
        num_prompt_tokens = rng.choice([1, length // 2, length - 1])
        engine.run([0] * num_prompt_tokens, length - num_prompt_tokens)
        assert not engine.scheduler.num_preemptions
