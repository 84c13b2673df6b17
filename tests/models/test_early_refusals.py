"""A model that cannot run is refused by its config, before any weight is asked for."""

import asyncio
import json

import pytest

from headrace.actors import downloads
from headrace.deploy.models import locate_models
from headrace.models.blank import build_blank
from headrace.models.config import read_config
from headrace.models.files import fetch_model, read_scheme
from headrace.models.loading import check_model
from headrace.protocol.errors import StartupError
from headrace.settings import load_settings
from tests.engine.driving import engine_config
from tests.models.configs import config_names, copy_configs
from tests.models.mock_hub import MODEL, REPO
from tests.tiny_models import TINY_LLAMA

DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
HYBRID = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
FP8 = {"quantization_config": {"quant_method": "fp8"}}
ACT_ORDER = {"quantization_config": {"quant_method": "gptq", "desc_act": True}}
QUANTIZED = {
    "Qwen--Qwen3-30B-A3B-FP8": "fp8",
    "deepseek-ai--DeepSeek-V3": "fp8",
    "nvidia--Gemma-4-31B-IT-NVFP4": "modelopt",
    "nvidia--Llama-3.1-70B-Instruct-FP8": "modelopt",
    "openai--gpt-oss-20b": "mxfp4",
}
STARTS = {
    "command": lambda settings: locate_models(settings, print),
    "replica": lambda settings: asyncio.run(downloads.download_for_replica(settings)),
}


def model(**fields):
    return MODEL | {"config.json": TINY_LLAMA | {"model_type": "llama"} | fields}


def assert_refused_early(hub, start, message, **settings):
    with pytest.raises(StartupError, match=message) as caught:
        start(load_settings(**{"model": REPO} | settings))
    assert "\n" not in caught.value.message
    assert not [name for name in hub.requests if "safetensors" in name]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (model(model_type="unheard-of"), {}, "knows the model_type 'unheard-of' in config.json"),
        (model(model_type="own", auto_map={}), {}, "--trust-remote-code"),
        (model(model_type="vit"), {}, "transformers builds no causal language model of it"),
        (model(text_config={"quantization_config": {"quant_method": "hqq"}}), {}, "quantized with hqq"),
        (model(quantization={"group_size": 64, "bits": 4}), {}, "quantized with mlx"),
        (model() | {"quantize_config.json": {"bits": 3}}, {}, r"quantized with gptq \(bits 3\)"),
        (model(model_type="phi", **FP8), {}, "quantized with fp8 need the fused decoder"),
        (model(**FP8), {"backend": "transformers"}, "quantized with fp8 need the fused decoder"),
        (model(**FP8), {"quantization": "awq"}, "awq is not the checkpoint's method, fp8"),
        (model(), {"quantization": "awq"}, "this one is not quantized"),
        (model(), {"quantization": "fp8", "quantize": "int8"}, "either --quantization fp8 or --quantize"),
        (model(model_type="phi"), {"quantization": "fp8"}, "--quantize fp8 needs the fused decoder"),
        (model(model_type="mixtral", **ACT_ORDER), {"tensor_parallel": 2}, "cannot divide experts"),
        (model(model_type="bloom"), {}, "its attention cannot be replaced"),
        (model(model_type="mamba"), {}, "it has linear_attention layers"),
        (model(model_type="lfm2", layer_types=["conv", "full_attention"]), {}, "it has conv layers"),
        (model(model_type="gpt_oss"), {"backend": "transformers"}, "its attention has sinks"),
        (model(model_type="phi"), {"quantize": "int8"}, "--quantize int8 needs the fused decoder"),
        (model(model_type="phi"), {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8 needs the fused decoder"),
        (model(model_type="phi"), {"tensor_parallel": 2}, "--tensor-parallel needs the fused decoder"),
        (model(model_type="phi", **DYNAMIC), {}, "its dynamic rotary scaling"),
        (model(**DYNAMIC), {}, f"--model {REPO}: Rotary scaling 'dynamic' is not supported"),
        (model(), {"tensor_parallel": 3}, "--tensor-parallel 3 does not divide"),
        (model(), {"mtp": True}, "--mtp needs a prediction head"),
        (model(model_type="glm4_moe", num_nextn_predict_layers=0), {"mtp": True}, "predict_layers is 0"),
        (model(**HYBRID, mtp_num_hidden_layers=0), {"mtp": True}, "mtp_num_hidden_layers is 0"),
        (model(), {"max_model_len": 513}, "above the model's context of 512"),
        (model(), {"hf_overrides": DYNAMIC}, "with --hf-overrides: Rotary scaling 'dynamic'"),
    ],
)
def test_the_served_model(hub, files, settings, message):
    hub.commit(files)
    for start in STARTS.values():
        assert_refused_early(hub, start, message, **settings)


def test_the_command_refuses_for_the_nodes_of_a_cluster(hub):
    hub.commit(model(**DYNAMIC))
    assert_refused_early(hub, STARTS["command"], "Rotary scaling 'dynamic'", address="auto")


@pytest.mark.parametrize(
    ("draft", "settings", "message"),
    [
        (DYNAMIC, {}, f"--draft-model {REPO}: Rotary"),
        (HYBRID, {}, "--draft-model has recurrent layers"),
        ({}, {"mtp": True}, "Pass either --draft-model or --mtp"),
    ],
)
def test_a_draft_model_is_refused_before_the_served_models_weights(hub, draft, settings, message):
    hub.commit(model(**HYBRID), "good")
    hub.commit(model(**draft))
    for start in STARTS.values():
        assert_refused_early(hub, start, message, revision="good", draft_model=REPO, **settings)


@pytest.mark.parametrize("who", STARTS)
def test_a_draft_model_has_no_overrides_and_its_own_context(hub, who):
    hub.commit(model(**DYNAMIC), "mended")
    hub.commit(model(model_type="phi"))
    overrides = {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    settings = {"revision": "mended", "hf_overrides": overrides, "max_model_len": 1024, "draft_model": REPO}
    STARTS[who](load_settings(model=REPO, **settings))
    assert hub.requests.count("model.safetensors") >= 2


def test_an_embedding_model(hub):
    hub.commit(model(model_type="unheard-of"))
    embedder = lambda settings: asyncio.run(downloads.download_for_embedder(settings))  # noqa: E731
    assert_refused_early(hub, embedder, f"--embedding-model {REPO}: Neither", embedding_model=REPO)


@pytest.mark.parametrize("kind", ["embedding", "rerank"])
def test_a_quantized_encoder(hub, kind):
    hub.commit(model(**FP8))
    download = downloads.download_for_embedder if kind == "embedding" else downloads.download_for_reranker
    message = f"--{kind}-model {REPO} is quantized with fp8"
    assert_refused_early(hub, lambda each: asyncio.run(download(each)), message, **{f"{kind}_model": REPO})


@pytest.mark.parametrize("name", config_names())
def test_a_real_config_builds(tmp_path, name):
    copy_configs(name, tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    assert getattr(read_scheme(tmp_path), "method", None) == QUANTIZED.get(name)
    check_model(fetch_model(str(tmp_path), weights=False), engine_config(), num_ranks=2)
    decoder = build_blank(read_config(tmp_path))
    assert len(decoder.layers) == stated.get("text_config", stated)["num_hidden_layers"]
