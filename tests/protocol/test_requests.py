import json

import pytest
from pydantic import ValidationError

from headrace.protocol.requests import ChatRequest, CompletionRequest

MANY = range(3000)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionRequest, {"prompt": "a", "logit_bias": {str(i): "x" for i in MANY}}),
        (CompletionRequest, {"prompt": "a", **{f"field{i}": 1 for i in MANY}}),
        (CompletionRequest, {"prompt": [0.5 for _ in MANY]}),
        (CompletionRequest, {"prompt": "a", "stop_token_ids": ["x"] * 200}),
        (ChatRequest, {"messages": [{"role": "robot"} for _ in MANY]}),
    ],
)
def test_validation_stops_at_the_first_of_many_faults(kind, body):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate_json(json.dumps(body))
    assert refusal.value.error_count() == 1
