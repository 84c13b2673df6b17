"""The benchmarks that replace a part of the engine still start one."""

from unittest.mock import patch

from benchmarks import stand_in
from benchmarks.gpu_experts import RandomCheckpoint
from tests.engine.driving import engine_config, generated, make_engine, make_sequence, run


def test_the_stand_in_device(tiny_model):
    engine = stand_in.make_engine(tiny_model, engine_config(max_model_len=64), stand_in.StandIn(0, [7]))
    engine.add(sequence := make_sequence("a", [1, 2], 3))
    while engine.has_work:
        engine.step()
    assert generated(sequence) == [7, 7, 7]


def test_the_random_checkpoint(tiny_model):
    with patch("headrace.models.loading.Checkpoint", RandomCheckpoint):
        engine = make_engine(tiny_model, backend="reference")
    assert len(run(engine, make_sequence("a", [1, 2], 3)).tokens("a")) == 3
