"""Each family's real config with its real template: its kind, its formats and where its replies end."""

import json

import pytest

from headrace.models.kinds import check_kind
from headrace.text.loading import load_text
from tests.models.configs import copy_configs
from tests.text.families import TEMPLATES, template_file, write_model

_HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|call|>"]
# The template, further control tokens, the end tokens in the config, and those that the template adds.
MODELS = {
    "Qwen--Qwen3-30B-A3B": ("qwen3", [], [151645], ["<|im_end|>"]),
    "Qwen--Qwen3-VL-32B-Instruct": ("qwen3-vl", [], [151645], ["<|im_end|>"]),
    "Qwen--Qwen3.5-35B-A3B": ("qwen3.5", [], [248044], ["<|im_end|>"]),
    "google--gemma-4-26B-A4B": ("gemma4", ["<|tool_response>"], [1], ["<turn|>", "<|tool_response>"]),
    "nvidia--Gemma-4-31B-IT-NVFP4": ("gemma4", [], [1, 106], ["<turn|>"]),
    "deepseek-ai--DeepSeek-V3": ("deepseek-v3", [], [1], ["<｜end▁of▁sentence｜>"]),
    "openai--gpt-oss-20b": ("gpt-oss", _HARMONY, [200002], ["<|return|>", "<|call|>"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_kind_formats_and_end_tokens(tmp_path, name):
    template, markers, stated, written = MODELS[name]
    write_model(copy_configs(name, tmp_path), template_file(template).read_text(), markers)
    check_kind("model", name, tmp_path)
    text = load_text(tmp_path)
    calls, reasoning = text.template.call_format, text.template.reasoning_format
    assert (calls.name, reasoning and reasoning.name) == TEMPLATES[template][1:]
    assert text.end_token_ids == [*stated, *map(text.tokenizer.token_to_id, ["</s>", *written])]

    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    assert load_text(tmp_path).end_token_ids[:2] == [7, 8]
