"""Tensor parallelism on the CPU, over gloo: two ranks against one."""

import multiprocessing
import os

import pytest
import torch

from headrace.engine.ranks import Ranks
from headrace.engine.runner import Runner
from headrace.models.config import read_config
from headrace.models.sharding import shard_config
from headrace.protocol.errors import StartupError
from tests.engine.driving import engine_config
from tests.models.parity import SHAPES, TOLERANCE, assert_close, forward_in_pieces, reference_results
from tests.tiny_models import save_tiny_model

CASES = [
    ({"attention_bias": True, "mlp_bias": True}, "reference"),
    (SHAPES["phi3"], "reference"),
    (SHAPES["gemma3"], "cuda"),
]


def run_rank(rank, folders, meeting):
    os.environ["TRITON_INTERPRET"] = "1"
    ranks = Ranks(rank, 2, meeting, "cpu", repeatable=False)
    for folder, (_, backend) in zip(folders, CASES, strict=True):
        runner = Runner(folder, engine_config(backend=backend), ranks)
        assert runner.backend.name == backend
        if rank:
            with pytest.raises(AttributeError):  # on the batch that is none
                ranks.follow(runner.hidden_states)
        else:
            torch.save(forward_in_pieces(runner.logits), folder / "logits.pt")
            ranks.lead(str)(None)


def test_two_ranks_give_the_logits_of_one(tmp_path):
    folders = [save_tiny_model(tmp_path / str(number), **shape) for number, (shape, _) in enumerate(CASES)]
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
        expected = {"logits": reference_results(folder)["logits"]}
        assert_close({"logits": torch.load(folder / "logits.pt")}, expected, TOLERANCE["float32"])


def test_a_model_that_cannot_be_split_is_refused(tiny_model):
    with pytest.raises(StartupError, match="4 does not divide the model's num_key_value_heads of 2"):
        shard_config(read_config(tiny_model), 4)
