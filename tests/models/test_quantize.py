"""`--quantize`."""

import pytest
import torch

from headrace.models.formats.rounding import quantize
from headrace.replica.reporter import ALONE, Reporter
from tests.engine.driving import make_engine

METHODS = ("int8", "fp8", "int4")


def test_quantized_weights_are_another_model(tiny_model):
    runners = [make_engine(tiny_model, quantize=method).runner for method in (None, *METHODS)]
    assert len({each.info.fingerprint for each in runners}) == 4


@pytest.mark.parametrize("setting", ["quantize", "quantization"])
def test_a_replica_reports_its_rounding(tiny_model, setting):
    reporter = Reporter(make_engine(tiny_model, **{setting: "fp8"}), "replica", "node", "", ALONE, int)
    assert reporter.take(0).status.dtype == "fp8"


@pytest.mark.parametrize(
    ("method", "bits", "error"), [("int8", 8, 0.013), ("fp8", 8, 0.03), ("int4", 4.5, 0.1)]
)
@pytest.mark.parametrize("inputs", [2048, 2047])
def test_the_size_and_the_error_of_each_method(method, bits, error, inputs):
    weight = torch.randn(300, inputs, generator=torch.Generator().manual_seed(0))
    weight *= torch.logspace(-12, 6, 300)[:, None]
    weight[7] = 0
    rounded = quantize(weight.bfloat16(), method)
    assert 8 * rounded.nbytes / weight.numel() == pytest.approx(bits, abs=0.05)
    assert ((rounded.dequantize() - weight).norm(dim=1) <= error * weight.norm(dim=1)).all()
