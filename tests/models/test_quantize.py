import pytest

from headrace.protocol.errors import StartupError
from tests.engine.driving import make_engine


def test_quantized_weights_are_another_model(tiny_model):
    plain, quantized = make_engine(tiny_model).runner, make_engine(tiny_model, quantize="int8").runner
    assert quantized.backend.dtype == "int8"
    assert quantized.info.fingerprint != plain.info.fingerprint


@pytest.mark.parametrize("settings", [{"backend": "reference"}, {"dtype": "bfloat16"}, {"dtype": "float32"}])
def test_a_setting_that_cannot_be_quantized_is_refused(tiny_model, settings):
    with pytest.raises(StartupError, match="--quantize int8 needs"):
        make_engine(tiny_model, quantize="int8", **settings)
