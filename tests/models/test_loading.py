"""A model or a setting that cannot work is refused at start, in one line that names the fault."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Mistral3Config, Mistral3ForConditionalGeneration

from headrace.models.files import fetch_model, fingerprint
from headrace.ops.cpu import native
from headrace.protocol.errors import StartupError
from tests.engine.driving import make_engine
from tests.models.parity import PROMPTS, TOLERANCE, assert_close, forward_in_pieces
from tests.tiny_models import TINY_LLAMA, save_tiny_model

needs_kernels = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, changes):
    """A change of None removes the tensor."""
    file = folder / "model.safetensors"
    tensors = load_file(file) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, file)


def assert_refused(folder, message, **settings):
    with pytest.raises(StartupError, match=message) as caught:
        make_engine(fetch_model(str(folder)), **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"\xff\xfe\xfd", "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json must hold a JSON object"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"", "model.safetensors is damaged"),
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1\n",
            "model.safetensors is damaged",
        ),
    ],
)
def test_a_broken_file(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("shards", "message"), [({"a": "part-2.safetensors"}, "has no part-2"), ([], "weight_map")]
)
def test_a_broken_index(folder, shards, message):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_unreadable_file(folder, name):
    (folder / name).unlink()
    (folder / name).mkdir()
    assert_refused(folder, f"{name} cannot be read")


def test_a_lora_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    assert_refused(folder, "is a LoRA adapter")


@pytest.mark.parametrize(("kind", "config"), [("bloom", {}), ("mamba", {}), ("bert", {})])
def test_a_model_that_fits_neither_path(tmp_path, kind, config):
    assert_refused(save_tiny_model(tmp_path, kind, **config), f"cannot run this model of type '{kind}'")


MEASURE_LOADING = """
import re, sys
from pathlib import Path
from tests.engine.driving import make_engine

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

make_engine(Path(sys.argv[1]))  # for its imports
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = status("VmRSS")
engine = make_engine(Path(sys.argv[2]))
print(engine.runner.model.weight_bytes, status("VmHWM") - before)
"""


@needs_kernels
def test_shards_load_without_holding_the_weights_twice(tmp_path, tiny_model):
    """In a new process, as a replica is. Here, the heap that other tests left would sway the peak."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    save_tiny_model(tmp_path, dtype="float16", max_shard_size="30MB", **sizes)
    weights = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    command = [sys.executable, "-c", MEASURE_LOADING, tiny_model, tmp_path]
    weight_bytes, peak = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[2]).split())
    assert weight_bytes == weights and peak < 1.5 * weights


def test_a_download_that_was_cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(folder, "model.safetensors is damaged")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "have no tensor"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"model_type": "t5", "is_encoder_decoder": True}, r"encoder-decoder \(t5\)"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        (
            {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "dynamic rotary",
        ),
        ({"is_causal": False}, "attends both ways"),
        ({"transformers_weights": "../model.safetensors"}, "must name a file in that folder"),
        ({"hidden_size": "wide"}, "config.json is not usable"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be positive"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be positive"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        (
            {"vocab_size": 400},
            r"embed_tokens.weight has shape \(300, 64\), but config.json implies \(400, 64\)",
        ),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "Rotary scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "config.json is not usable"),
    ],
)
def test_a_config_that_cannot_run(folder, changes, message):
    edit_config(folder, **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({"model.layers.1.mlp.up_proj.bias": None}, "no tensor model.layers.1.mlp.up_proj.bias"),
        ({"model.layers.0.self_attn.k_proj.bias": None}, "no tensor model.layers.0.self_attn.k_proj.bias"),
        ({"lm_head.weight": torch.ones(300, 64, dtype=torch.int8)}, "lm_head.weight is int8"),
        ({"lm_head.weight": torch.ones(300, 64).to(torch.float8_e4m3fn)}, "lm_head.weight is float8"),
    ],
)
def test_weights_that_cannot_run(tmp_path, changes, message):
    edit_weights(save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True), changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 513}, "above the model's context of 512"),
        ({"kv_cache_tokens": 15}, "--kv-cache-tokens"),
        ({"backend": "reference", "dtype": "int16"}, "reference back end cannot run int16"),
        pytest.param({"backend": "cpu", "dtype": "float32"}, "cannot run float32", marks=needs_kernels),
        pytest.param({"cpu_variant": "sse"}, "cannot run the sse kernels", marks=needs_kernels),
    ],
)
def test_a_setting_that_cannot_work(tiny_model, settings, message):
    assert_refused(tiny_model, message, **settings)


@needs_kernels
def test_the_default_is_the_fastest_kernels(tiny_model):
    backend = make_engine(tiny_model).runner.backend
    assert (backend.name, backend.variant) == ("cpu", list(native.runnable_variants())[-1])
    assert make_engine(tiny_model, dtype="float32").runner.backend.name == "reference"


def test_without_kernels_the_default_is_the_reference(tiny_model, monkeypatch):
    monkeypatch.setattr(native, "runnable_variants", dict)
    assert make_engine(tiny_model).runner.backend.name == "reference"
    assert_refused(tiny_model, "was not built", backend="cpu")


def test_the_fingerprint_covers_weights_config_and_tokenizer(tiny_model, folder):
    seen = [fingerprint(folder)]
    assert seen == [fingerprint(tiny_model)]
    edit_weights(folder, {"model.norm.weight": torch.ones(64)})
    seen.append(fingerprint(folder))
    edit_config(folder, rms_norm_eps=0.1)
    seen.append(fingerprint(folder))
    (folder / "tokenizer.json").write_text("{}")
    assert len({*seen, fingerprint(folder)}) == 4


@pytest.mark.parametrize(("kind", "backend"), [("mistral", "reference"), ("ministral3", "auto")])
@torch.no_grad()
def test_the_text_of_mistrals_multimodal_checkpoints(tmp_path, kind, backend):
    text = TINY_LLAMA | {"model_type": kind, "head_dim": 16, "initializer_range": 0.2}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Mistral3ForConditionalGeneration(Mistral3Config(text_config=text, vision_config=tower))
    model.eval().save_pretrained(tmp_path)
    expected = torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS])
    actual = forward_in_pieces(make_engine(tmp_path, backend=backend).runner)
    assert_close({"logits": actual}, {"logits": expected}, TOLERANCE["float32"])
