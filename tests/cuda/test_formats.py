"""Quantized checkpoints on the cuda back end. On a GPU, their tensors are also read and rearranged there."""

import pytest

from headrace.engine.runner import Runner
from headrace.models import self_check
from headrace.ops import probe
from tests.engine.driving import engine_config
from tests.models.quantized.checkpoints import FOLDER, NAMES, PROMPT, expected

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("name", NAMES)
def test_the_logprobs_without_rounded_inputs(cuda, monkeypatch, name):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)  # or it would hide a fault
    monkeypatch.setattr(
        self_check, "settle_rounding", lambda model, *_: setattr(model.backend, "rounds_inputs", False)
    )
    runner = Runner(
        FOLDER / name, engine_config(**cuda, max_model_len=32, max_num_seqs=2, kv_cache_tokens=256)
    )
    logits = probe.run(runner.logits, runner.table, [probe.Chunk(PROMPT, 0, range(2), len(PROMPT))])
    assert float((logits.cpu().log_softmax(1) - expected(name)["logprobs"]).abs().max()) < 1e-3
