"""--hf-overrides, and the YaRN of Qwen's model cards."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig

from headrace.actors.checks import check_configs
from headrace.engine.runner import Runner
from headrace.models.config import choose_context, read_config
from headrace.models.files import fingerprint
from headrace.models.overrides import overridden, with_overrides
from headrace.protocol.errors import StartupError
from headrace.settings import load_settings
from tests.engine.driving import engine_config
from tests.models.configs import copy_configs
from tests.models.parity import PROMPTS, TOLERANCE, assert_close, forward_in_pieces
from tests.models.shapes import SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model


@pytest.fixture(autouse=True)
def assets(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder := tmp_path_factory.mktemp("assets")))
    return folder


def yarn(factor, original, spelling="rope_type", **more):
    return {spelling: "yarn", "factor": factor, "original_max_position_embeddings": original, **more}


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


YARN = yarn(4.0, 256)
QWEN3 = SHAPES["qwen3"] | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
QWEN35_ROTARY = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
VL_ROTARY = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}


@pytest.mark.parametrize(
    ("shape", "overrides", "backend"),
    [
        (QWEN3, {"rope_scaling": YARN}, "reference"),
        (QWEN3, {"rope_scaling": yarn(4.0, 256, "type")}, "transformers"),
        (QWEN3, None, "reference"),  # by an edit of the file
        (SHAPES["qwen3.5-moe"], {"text_config": {"rope_parameters": YARN}}, "reference"),
        (SHAPES["qwen3-vl"], {"rope_scaling": YARN}, "reference"),
    ],
)
@torch.no_grad()
def test_logits_are_those_of_transformers_with_yarn(tmp_path, shape, overrides, backend):
    unscaled = load_with_transformers(save_tiny_model(tmp_path, **shape))
    config = AutoConfig.from_pretrained(tmp_path)
    config.get_text_config().rope_parameters |= YARN
    scaled = type(unscaled).from_pretrained(tmp_path, config=config)
    expected = torch.cat([scaled(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])
    assert not torch.allclose(unscaled(torch.tensor(PROMPTS[:1])).logits[0, -1], expected[289], atol=0.01)
    if overrides is None:
        edit_config(tmp_path, rope_scaling=YARN)
    runner = Runner(with_overrides(tmp_path, overrides or {}), engine_config(backend=backend))
    assert runner.info.max_model_len == 1024
    assert_close({"logits": forward_in_pieces(runner)}, {"logits": expected}, TOLERANCE["float32"])


@pytest.mark.parametrize(
    ("name", "flags", "context", "theta"),
    [
        ("Qwen--Qwen3-30B-A3B", {"rope_scaling": yarn(4.0, 32768), "max_model_len": 131072}, 131072, 1e6),
        ("Qwen--Qwen3-30B-A3B", {"hf_overrides": {"rope_parameters": yarn(2, 32768, "type")}}, 65536, 1e6),
        (
            "Qwen--Qwen3.5-27B",
            {
                "hf_overrides": {
                    "text_config": {
                        "rope_parameters": yarn(4.0, 262144, rope_theta=10000000, **QWEN35_ROTARY)
                    }
                },
                "max_model_len": 1010000,
            },
            1048576,
            1e7,
        ),
        (
            "Qwen--Qwen3-VL-32B-Instruct",
            {"rope_scaling": yarn(3.0, 262144, **VL_ROTARY), "max_model_len": 1000000},
            786432,
            5e6,
        ),
    ],
)
def test_the_model_cards_flags_on_the_real_configs(tmp_path, name, flags, context, theta):
    settings = load_settings(model=str(copy_configs(name, tmp_path)), **flags)
    check_configs(settings, {"model": tmp_path})
    config = read_config(with_overrides(tmp_path, settings.hf_overrides))
    assert (config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]) == ("yarn", theta)
    assert choose_context(config, None) == context
    assert choose_context(config, settings.max_model_len) == (settings.max_model_len or context)
    with pytest.raises(StartupError, match=f"above the model's context of {context}"):
        choose_context(config, 2 * context + 1)


def test_a_real_config_that_was_edited_as_the_card_says(tmp_path):
    edit_config(copy_configs("Qwen--Qwen3-30B-A3B", tmp_path), rope_scaling=yarn(4.0, 32768, "type"))
    assert with_overrides(tmp_path, {}) == tmp_path
    assert choose_context(read_config(tmp_path), None) == 131072
    with pytest.raises(StartupError, match="above the model's context of 131072"):
        choose_context(read_config(tmp_path), 131073)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
PLAIN = {"rope_type": "default", "rope_theta": 5.0}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"rope_scaling": LLAMA3}, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_scaling": YARN}, {"rope_parameters": {"factor": 2}}, {"rope_scaling": yarn(2, 256)}),
        ({"rope_parameters": PLAIN | YARN}, {"rope_scaling": None}, {"rope_parameters": PLAIN}),
        ({"rope_parameters": PLAIN}, {"rope_theta": 7}, {"rope_parameters": PLAIN | {"rope_theta": 7}}),
        ({"rope_theta": 5}, {"rope_theta": 7}, {"rope_theta": 7, "rope_scaling": None}),
        (
            {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PLAIN}},
            {"rope_scaling": YARN},
            {"rope_parameters": {"full_attention": PLAIN | YARN, "sliding_attention": PLAIN}},
        ),
        (
            {"a": 1, "text_config": {"a": 1, "b": 1}, "vision_config": {"a": 1, "b": 1}},
            {"a": 2, "b": 3, "vision_config": {"b": 4}},
            {"a": 2, "text_config": {"a": 1, "b": 3}, "vision_config": {"a": 1, "b": 4}},
        ),
    ],
)
def test_how_overrides_are_merged(config, overrides, expected):
    assert overridden(config, overrides) == expected


def test_processes_that_start_together_share_one_folder(tiny_model, assets):
    with ThreadPoolExecutor(8) as pool:
        (view,) = set(pool.map(with_overrides, [tiny_model] * 8, [{"rope_theta": 5}] * 8))
    assert list(view.parent.iterdir()) == [view] and (view / "model.safetensors").is_file()
    shutil.rmtree(assets)
    assets.touch()
    with pytest.raises(StartupError, match="HF_ASSETS_CACHE must be a writable folder"):
        with_overrides(tiny_model, {"rope_theta": 5})


def test_the_fingerprint_changes_with_them_alone(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    folders = [with_overrides(tiny_model, {}), *(with_overrides(copy, {"rope_theta": n}) for n in (5, 6))]
    assert folders[0] == tiny_model and len(set(map(fingerprint, folders))) == 3
    assert fingerprint(with_overrides(tiny_model, {"rope_theta": 5})) == fingerprint(folders[1])
    assert fingerprint(copy) == fingerprint(tiny_model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalling": YARN}, "A llama config has no field 'rope_scalling'"),
        ({"text_config": {"rope_parameters": YARN}}, "no field 'text_config'"),
        ({"hidden_size": "wide"}, "config.json is not usable"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be positive"),
        ({"rope_scaling": "yarn"}, "must be objects"),
        ({"rope_scaling": {"factor": 4.0}}, "needs a rope_type"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ({"rope_scaling": {"rope_type": "yam"}}, "'yam' is not supported"),
        ({"rope_scaling": {"rope_type": ["yarn"]}}, "rope_type cannot be"),
        ({"rope_scaling": yarn("4", 256)}, 'factor cannot be "4"'),
        ({"rope_scaling": yarn(4, 256, beta_fast="x")}, 'beta_fast cannot be "x"'),
        ({"rope_scaling": yarn(0.5, 256)}, "at least 1"),
        ({"rope_scaling": yarn(1e9, 256)}, "at most 16,777,216"),
        ({"rope_theta": None}, "rope_theta cannot be null"),
        ({"quantization_config": None}, "quantization_config describes the checkpoint's files"),
    ],
)
def test_a_bad_override_is_refused_by_name(tiny_model, overrides, message):
    with pytest.raises(StartupError, match=f"--hf-overrides.*{message}"):
        check_configs(load_settings(model=str(tiny_model), hf_overrides=overrides), {"model": tiny_model})
