"""Tensor parallelism on the CPU, over gloo: two ranks against one."""

import multiprocessing
import os
import threading
from contextlib import contextmanager, suppress

import pytest
import torch

from headrace.engine.engine import Engine
from headrace.engine.ranks import Ranks
from headrace.engine.runner import Runner
from headrace.engine.tiers.loads import CopyError
from headrace.models.config import read_config
from headrace.models.loading import check_divisible
from headrace.protocol.errors import StartupError
from tests.adapters import install, save_adapter
from tests.engine.driving import (
    REFERENCE,
    engine_config,
    make_engine,
    make_sequence,
    random_ids,
    record_logits,
    run,
)
from tests.engine.moving import hit_tokens
from tests.engine.updating import add_weights
from tests.models.parity import TOLERANCE, assert_close
from tests.models.shapes import FAMILIES, SHAPES
from tests.tiny_models import save_tiny_model

CASES = [
    ({"attention_bias": True, "mlp_bias": True}, "reference"),
    (SHAPES["phi3"], "reference"),
    (SHAPES["gemma3"], "cuda"),
    *((shape, "reference") for shape in FAMILIES.values()),
]
WITH_CHANGES = [CASES[0][0], *(SHAPES[name] for name in ("phi3", "qwen3-next", "deepseek-v3"))]


def sequences():
    return [
        make_sequence(str(i), random_ids(20 + i, i), 4, seed=i, logprobs=2, presence_penalty=1)
        for i in range(2)
    ]


@contextmanager
def reading_blocks(engine):
    """As a peer does, which may have found them just before the cache was cleared."""

    def read():
        while not has_ended:
            with suppress(CopyError):
                engine.runner.copier.read(0, [0])

    has_ended, thread = False, threading.Thread(target=read)
    thread.start()
    yield
    has_ended = True
    thread.join()


def run_changed(engine, folder):
    """On other weights after a sleep, and one of the sequences with an adapter."""
    with pytest.raises(StartupError, match="model_type"):
        add_weights(engine, "bad", folder / "missing")
    add_weights(engine, "new", folder / "new")
    with reading_blocks(engine):
        engine.sleep()
    engine.wake()
    install(engine.runner, folder / "adapter", 1)
    changed = sequences()
    for number, sequence in enumerate(changed):
        sequence.weights, sequence.adapter = "new", number
        sequence.set_root_hash(b"new %d" % number)
    trace = run(record_logits(engine), *changed)
    return {f"changed {id}": torch.stack(rows) for id, rows in trace.logits.items()}


def all_logits(engine, folder):
    logits = {id: torch.stack(rows) for id, rows in run(engine, *sequences()).logits.items()}
    if engine.tiers.host:  # other prompts overwrite the blocks on every rank
        engine.cache.clear()
        run(engine, *(make_sequence(str(i), random_ids(50, 5 + i), 1) for i in range(2)))
    again = run(engine, *sequences()).logits
    assert not engine.tiers.host or hit_tokens(engine)["host"] >= 16
    logits |= {f"loaded {id}": torch.stack(rows) for id, rows in again.items()}
    return logits | run_changed(engine, folder) if engine.runner.adapters else logits


def lora_settings(folder):
    return {"enable_lora": (folder / "adapter").exists(), "max_loras": 1, "max_lora_rank": 6}


def run_rank(rank, folders, meeting):
    os.environ["TRITON_INTERPRET"] = "1"
    ranks = Ranks(rank, 2, meeting, "cpu", repeatable=False)
    for folder, (_, backend) in zip(folders, CASES, strict=True):
        config = engine_config(
            backend=backend,
            max_num_seqs=2,
            max_num_batched_tokens=32,
            max_model_len=64,
            kv_offloading_size=0.01,
            **lora_settings(folder),
        )
        if rank:
            with pytest.raises(TypeError):  # on the call that is none
                Runner(folder, config, ranks).follow()
            for thread in threading.enumerate():
                if thread.name == "copier":
                    thread.join()
        else:
            engine = record_logits(Engine(folder, config, ranks))
            assert engine.runner.backend.name == backend
            torch.save(all_logits(engine, folder), folder / "logits.pt")
            ranks.broadcast(None, of_copies=True), ranks.broadcast(None)
    torch.distributed.destroy_process_group()  # or gloo's threads can abort the process as it exits


def test_two_ranks_give_the_logits_of_one(tmp_path):
    folders = [save_tiny_model(tmp_path / str(number), **shape) for number, (shape, _) in enumerate(CASES)]
    for folder, (shape, _) in zip(folders, CASES, strict=True):
        if shape in WITH_CHANGES:
            save_adapter(save_tiny_model(folder / "new", seed=1, **shape), folder / "adapter")
    start = multiprocessing.get_context("spawn").Process
    ranks = [
        start(target=run_rank, args=(rank, folders, str(tmp_path / "meeting")), daemon=True)
        for rank in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    for folder in folders:
        engine = make_engine(folder, **REFERENCE, max_model_len=64, **lora_settings(folder))
        expected = all_logits(engine, folder)
        assert_close(torch.load(folder / "logits.pt"), expected, TOLERANCE["float32"])


def test_an_all_reduce_that_gives_wrong_sums_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Ranks, "total", lambda self, x: x if len(x) < 100 else x.roll(1))
    try:
        with pytest.raises(StartupError, match="wrong sums"):
            Ranks(0, 1, str(tmp_path / "meeting"), "cpu", repeatable=False)
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_that_cannot_be_split_is_refused(tiny_model):
    with pytest.raises(StartupError, match="3 does not divide the model's num_attention_heads of 4"):
        check_divisible(read_config(tiny_model), 3)
