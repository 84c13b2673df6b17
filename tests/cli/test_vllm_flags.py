"""vLLM's command lines and config files, up to the settings with which the cluster would start."""

import shlex

import pytest
import typer

from headrace.cli import app
from headrace.protocol.errors import StartupError
from headrace.settings import Settings, load_settings
from headrace.vllm_settings import SWITCHES, VALUED

SERVE = typer.main.get_command(app).commands["serve"]


def parse(line):
    given = SERVE.make_context("serve", shlex.split(line)).params
    del given["detach"]
    return load_settings(**given)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "a/b_c --tensor-parallel-size 2 --dtype half",
            {"model": "a/b_c", "tensor_parallel": 2, "dtype": "float16"},
        ),
        (
            "-tp 4 -dp=2 -pp 1 a/b --dtype float",
            {"model": "a/b", "tensor_parallel": 4, "replicas": 2, "dtype": "float32"},
        ),
        ("--gpu_memory_utilization=0.9 -tp 2", {"gpu_memory_utilization": 0.9, "tensor_parallel": 2}),
        ("--enable-prefix-caching --enable-auto-tool-choice a/b", {"model": "a/b"}),
        ("--trust_remote_code --kv-cache-dtype auto --task generate", {"trust_remote_code": True}),
        ("--kv-cache-dtype fp8_e4m3 --calculate-kv-scales", {"kv_cache_dtype": "fp8"}),
        (
            "--max-model-len 4k --max-num-batched-tokens 2K",
            {"max_model_len": 4000, "max_num_batched_tokens": 2048},
        ),
        ("--max_model_len 32.3k", {"max_model_len": 32300}),
        ("--max-model-len 1M", {"max_model_len": 2**20}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--served-model-name --my_name.v1", {"served_model_name": "--my_name.v1"}),
        ("--served-model-name small a/b", {"served_model_name": "small", "model": "a/b"}),
        (
            "a/b --api-key k1 k_2 k3 --port 1",
            {"model": "a/b", "api_key": "k1", "api_keys": "k_2,k3", "port": 1},
        ),
        ("--allowed-media-domains x y --model a/b", {"model": "a/b", "allowed_media_domains": "x,y"}),
        (
            "--override-generation-config.top_k 3 --override-generation-config.top_p=0.5",
            {"override_generation_config": {"top_k": 3, "top_p": 0.5}},
        ),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("--hf-overrides.text_config.rope_theta 5", {"hf_overrides": {"text_config": {"rope_theta": 5}}}),
        (
            """--rope-scaling '{"type":"yarn"}' --rope-theta 1e6 --hf-overrides '{"sliding_window":null}'""",
            {"hf_overrides": {"sliding_window": None, "rope_scaling": {"type": "yarn"}, "rope_theta": 1e6}},
        ),
    ],
)
def test_a_command_line_means_the_same(line, expected):
    assert parse(line).model_dump() == Settings(**expected).model_dump()


def test_the_checkpoints_method_may_be_named():
    assert parse("-q awq_marlin").quantization == "awq_marlin"


def test_a_harmless_flag_is_named_in_a_warning(caplog):
    assert parse("--enforce-eager --swap-space 4 --limit-mm-per-prompt.image 2") == parse("")
    assert all(flag in caplog.text for flag in ("--enforce-eager", "--swap-space", "--limit-mm-per-prompt"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--no-enable-prefix-caching", "--no-enable-prefix-caching is not supported"),
        ("--kv-cache-dtype fp8_e5m2", "`kv_cache_dtype` must be auto, fp8 or fp8_e4m3, not fp8_e5m2"),
        ("-pp 2", "--pipeline-parallel-size"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds is not supported"),
        ("--task score", "--rerank-model"),
        ("--hf-token hunter2", "set HF_TOKEN"),
        ("--speculative-config.method ngram", "--draft-model"),
        ("a/b --model c/d", "MODEL argument and --model"),
        ("-tp 2 --tensor-parallel 4", "--tensor-parallel-size and --tensor-parallel"),
        ("a/b --served-model-name x y", "one name"),
        ("--api-key k1 hunter2", "Put the model first"),
        ("--hf-overrides {yarn}", "`hf_overrides` is not valid JSON"),
        ("--hf-overrides [1] --rope-theta 5", "hf_overrides"),
        ("--rope-scaling yarn", "--rope-scaling is not valid JSON"),
        ("--max-model-len 4q", "max_model_len"),
        ("--max-model-len 0k", "max_model_len"),
        ("--gpu-memory-utilization 90", "gpu_memory_utilization"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        parse(line)
    assert "hunter2" not in caught.value.message


def test_a_config_file_has_the_same_names(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(
        "model: a/b\ntensor-parallel-size: 2\nmax-model-len: 8K\ndtype: half\nenable-prefix-caching: true\n"
        "api-key: [k1, k2]\nserved-model-name: [small]\nuvicorn-log-level: info\n"
    )
    settings = parse(f"c/d --config {file} -tp 4")
    assert (settings.model, settings.tensor_parallel, settings.max_model_len) == ("c/d", 4, 8192)
    assert (settings.dtype, len(settings.all_keys), settings.model_name) == ("float16", 2, "small")
    assert parse(f"--config {file} --max-model-len auto").max_model_len is None
    file.write_text("enable_prefix_caching: false")
    with pytest.raises(StartupError, match="--no-enable-prefix-caching"):
        load_settings(file)


def test_no_name_of_vllms_hides_a_setting():
    assert Settings.model_fields.keys().isdisjoint([*SWITCHES, *VALUED])
