"""Every family on the cuda back end, and what happens when its kernels are wrong."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.runner import Runner
from headrace.models import self_check
from headrace.models.loading import load_model
from headrace.ops import probe
from headrace.ops.cuda import matmul, routing
from headrace.ops.cuda.attention import Attention
from headrace.ops.cuda.device import CudaDevice
from headrace.ops.cuda.ties import Ties
from tests.engine.driving import REFERENCE, engine_config
from tests.models.parity import TOLERANCE, assert_close, forward_in_pieces, random_embeddings
from tests.models.prediction_heads import save_with_head
from tests.models.shapes import FAMILIES, ON_THE_FALLBACK, SHAPES, VARIANTS
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The interpreter is slow. Between them, these have every kind of layer.
FEW = ("gpt-oss", "qwen3.5-moe", "deepseek-v3", "gemma4-shared-caches")
CASES = [(name, "float32") for name in (*SHAPES, "gpt2", "phimoe")] + [("qwen3", "float16")]
if torch.cuda.is_available():
    CASES.append(("llama3-head-128", "bfloat16"))


@pytest.fixture(autouse=True)
def few_programs(monkeypatch, device):
    """The interpreter's time goes by programs, whatever their width. `test_delta_net.py` has the real one."""
    if device == "cpu":
        monkeypatch.setattr("headrace.ops.cuda.delta_net._COLUMNS", 32)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in FEW else pytest.mark.slow) for name in FAMILIES | VARIANTS],
)
def test_a_family_passes_a_stricter_check_at_start(tmp_path, cuda, monkeypatch, name):
    monkeypatch.setitem(self_check._TOLERANCES, "float32", TOLERANCE["float32"])
    folder = save_tiny_model(tmp_path, **SHAPES[name])
    assert load_model(folder, engine_config(**cuda, max_model_len=18)).network.backend.is_triton


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_parity_with_the_reference(tmp_path, cuda, name, dtype):
    folder = save_tiny_model(tmp_path, **(SHAPES | ON_THE_FALLBACK)[name])
    runner = Runner(folder, engine_config(**cuda | {"dtype": dtype}, max_num_seqs=2))
    assert runner.backend.is_triton
    reference = Runner(folder, engine_config(**REFERENCE if name in SHAPES else {}))
    embeddings = random_embeddings(64) if name in ("gemma3", "gemma4-shared-caches") else None
    kind = "hidden_states" if name == "phi3" else "logits"
    actual, expected = (forward_in_pieces(each, kind, embeddings) for each in (runner, reference))
    assert_close({kind: actual}, {kind: expected}, TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["deepseek-v3", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_a_prediction_head_drafts_from_what_the_model_saved(tmp_path, cuda, monkeypatch, name):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    folder, results = save_with_head(tmp_path, name), []
    for settings in (cuda, REFERENCE):
        runner = Runner(folder, engine_config(**settings, mtp=True, max_model_len=24))
        prompts = [probe.Chunk(range(15), 0, [2, 1]), probe.Chunk([7], 0, [0])]
        rows = [probe.run(runner.logits, runner.table, prompts)]
        for ahead in range(2):  # the first sequence's drafts cross the edge of a block
            chunks = [probe.Chunk([9], len(each.token_ids) + ahead, each.blocks) for each in prompts]
            rows.append(probe.run(runner.drafts, runner.table, chunks))
        results.append({"": torch.cat(rows).cpu()})
    assert_close(*results, TOLERANCE["float32"])


def test_the_fallback_runs_on_the_kernels(tmp_path, cuda):
    folder, chunk = (
        save_tiny_model(tmp_path, **ON_THE_FALLBACK["gpt2"]),
        probe.Chunk(range(20), 0, [2, 1], 20),
    )
    runners = [Runner(folder, engine_config(**settings, max_model_len=24)) for settings in (cuda, {})]
    assert [runner.backend.is_triton for runner in runners] == [True, False]
    actual, expected = ({"": probe.run(each.logits, each.table, [chunk]).cpu()} for each in runners)
    assert_close(actual, expected, TOLERANCE["float32"])


@pytest.mark.parametrize("fault", ["wrong", "raises", "fallback"])
def test_kernels_that_fail_their_check_are_not_used(tmp_path, cuda, monkeypatch, caplog, fault):
    def attend(self, queries, *rest):
        return queries.clone() if fault != "raises" else 1 / 0

    monkeypatch.setattr(Attention, "attend", attend)
    folder = save_tiny_model(tmp_path, **ON_THE_FALLBACK["gpt2"] if fault == "fallback" else {})
    runner = Runner(folder, engine_config(**cuda))
    assert not runner.backend.is_triton and "IS WRONG" in caplog.text.replace("ARE", "IS")
    expected = forward_in_pieces(Runner(folder, engine_config(dtype="float32")))
    assert_close({"": forward_in_pieces(runner)}, {"": expected}, TOLERANCE["float32"])


@pytest.mark.usefixtures("even_dot")
def test_the_check_at_start_finds_logits_that_depend_on_the_batch(tmp_path, cuda, monkeypatch, caplog):
    monkeypatch.setattr(self_check, "_has_true_bits", lambda logits: True)
    settings = cuda | {"dtype": "float16", "repeatable": True}
    decoder = load_model(save_tiny_model(tmp_path, num_hidden_layers=1), engine_config(**settings)).network
    assert decoder.backend.variant == "repeatable"
    linear = matmul.linear
    monkeypatch.setattr(matmul, "linear", lambda x, *rest: linear(x, *rest).mul_(1 + (len(x) < 9) / 500))
    assert not self_check.passes(decoder, 24)
    assert "depend on the batch" in caplog.text


def test_a_sampler_that_fails_its_check_is_not_used(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(CudaDevice, "sample", lambda self, logits, *rest: logits.argmax(1, keepdim=True))
    assert (
        Runner(save_tiny_model(tmp_path), engine_config(**cuda, max_model_len=24)).backend.name == "reference"
    )


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **SHAPES["qwen3-moe"], num_hidden_layers=1)


def load_mixture(folder, cuda, spread):
    """In half precision. The router's rows are alike but for `spread`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check, "passes", lambda *_: True)
        decoder = load_model(folder, engine_config(**cuda | {"dtype": "float16"})).network
    rows = decoder.layers[0][1].router.matrix.view(8, -1)
    rows[1:] = rows[0] + spread * rows[1:]
    return decoder


def test_a_near_tie_between_experts_does_not_fail_the_check(mixture, cuda, monkeypatch):
    decoder = load_mixture(mixture, cuda, spread=1e-7)
    assert self_check.passes(decoder, 24)
    monkeypatch.setattr(Ties, "following", lambda self, ops: ops)
    assert not self_check.passes(decoder, 24)


@pytest.mark.parametrize("fault", ["one row's choice", "weights"])
def test_a_wrong_router_fails_the_check(mixture, cuda, monkeypatch, caplog, fault):
    def route(x, router, *rest, right=routing.route):
        if fault == "weights":
            return right(x, replace(router, renormalize=False), *rest)
        return right(torch.cat([-x[:1], x[1:]]), router, *rest)

    monkeypatch.setattr(routing, "route", route)
    assert not self_check.passes(load_mixture(mixture, cuda, spread=1), 24)
    assert "logits are off" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("max_model_len", [1, 2, 16, 255])
def test_the_check_fits_any_context(tmp_path, cuda, max_model_len):
    folder = save_tiny_model(tmp_path, **SHAPES["qwen3.5"])
    assert load_model(folder, engine_config(**cuda, max_model_len=max_model_len)).network.backend.is_triton
