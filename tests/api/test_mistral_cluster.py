"""A checkpoint laid out as Mistral's newer ones are, served with an override of its config."""

import json

import pytest

import headrace
from tests.text.tekken.record import CHATS, HERE, save_tekken
from tests.tiny_models import save_tiny_model

RECORDED = json.loads((HERE / "ids.json").read_text())
SIDES = {"type": "object", "properties": {"side": {"enum": ["port"]}}, "required": ["side"]}
TOOL = {
    "type": "function",
    "function": {"name": "turn", "parameters": SIDES | {"additionalProperties": False}},
}


@pytest.mark.slow
def test_chat_and_calls_beyond_the_configs_context(tmp_path):
    save_tekken(save_tiny_model(tmp_path, "mistral", vocab_size=800), "v11", RECORDED["control_tokens"])
    (tmp_path / "consolidated.safetensors").write_text("never read")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    with headrace.local(tmp_path, hf_overrides={"rope_scaling": yarn}) as client:
        assert client.tokenize(**CHATS["runs"][1]) == RECORDED["v11"]["runs"]
        forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
        result = client.chat("7" * 1000, temperature=0, **forced)
    (call,) = result.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("turn", {"side": "port"})
    assert result.usage.prompt_tokens > 1000
