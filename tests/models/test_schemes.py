"""What the configs say of a model's quantization."""

import json
import subprocess
import sys

import pytest

from headrace.models.files import fetch_model, read_scheme
from headrace.models.formats.scheme import Scheme, choose_rounding
from headrace.protocol.errors import StartupError


def stated(method, **fields):
    return {"config.json": {"quantization_config": {"quant_method": method, **fields}}}


def compressed(weights=None, **fields):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int"} | (weights or {})}}
    return stated("compressed-tensors", **{"format": "pack-quantized", "config_groups": groups} | fields)


def write(folder, files):
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "method", "block"),
    [
        (stated("fp8", weight_block_size=[64, 32]), "fp8", (64, 32)),
        (
            {"config.json": {"text_config": stated("AWQ", group_size=64, version="GEMM")["config.json"]}},
            "awq",
            (1, 64),
        ),
        ({"quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}}, "awq", (1, 32)),
        ({"quantize_config.json": {"bits": 8, "group_size": 32}}, "gptq", (1, 32)),
        (
            stated("gptq", dynamic={"-:.*gate": {}, "+:.*down": {"bits": 8, "group_size": 64}}),
            "gptq",
            (1, 64),
        ),
        (stated("gptq", group_size=32) | {"quantize_config.json": {"bits": 3}}, "gptq", (1, 32)),
        (
            {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}},
            "modelopt",
            (1, 16),
        ),
        ({"config.json": {"quantization_config": {"quant_algo": "FP8_PB_WO"}}}, "modelopt", (128, 128)),
        (
            {
                "config.json": {
                    "compression_config": compressed({"group_size": 64})["config.json"]["quantization_config"]
                }
            },
            "compressed-tensors",
            (1, 64),
        ),
        (compressed({"group_size": 32}, sparsity_config={"format": "dense"}), "compressed-tensors", (1, 32)),
    ],
)
def test_each_place_where_a_scheme_is_stated(tmp_path, files, method, block):
    scheme = read_scheme(write(tmp_path, files))
    assert scheme.method == method and block in scheme.blocks


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (stated("bitsandbytes", load_in_4bit=True), "bitsandbytes"),
        (stated("quark"), "quark"),
        ({"config.json": {"quantization": {"group_size": 64, "bits": 4}}}, "mlx"),
        ({"config.json": {"quantization_config": {"load_in_8bit": True}}}, "an unknown method"),
        (stated("fp8", fmt="e5m2"), "fp8 (fmt e5m2)"),
        (stated("fp8", expert_dtype="fp4"), "fp8 (expert_dtype fp4)"),
        (stated("fp8", weight_block_size=[128, 0]), "fp8 (blocks of 128 by 0)"),
        (stated("awq", version="gemv"), "awq (version gemv)"),
        (stated("awq", version="marlin"), "awq (version marlin)"),
        (stated("awq", backend="llm-awq"), "awq (backend llm-awq)"),
        ({"quant_config.json": {"w_bit": 3}}, "awq (bits 3)"),
        (stated("gptq", bits=2), "gptq (bits 2)"),
        (stated("gptq", bits=4, dynamic={"+:.*": {"bits": 3}}), "gptq (bits 3)"),
        (stated("gptq", group_size=24), "gptq (groups of 24)"),
        (stated("gptq", group_size="128"), "gptq (groups of '128')"),
        (stated("gptq", checkpoint_format="marlin"), "gptq (checkpoint_format marlin)"),
        (stated("gptq", is_marlin_format=True), "gptq (is_marlin_format)"),
        (stated("gptq", rotation="hadamard"), "gptq (rotation)"),
        (compressed({"num_bits": 3}), "compressed-tensors (num_bits 3)"),
        (compressed(format="marlin-24"), "compressed-tensors (format marlin-24)"),
        (compressed(format="dense"), "compressed-tensors (format dense)"),
        (
            compressed(sparsity_config={"format": "sparse-24-bitmask"}),
            "compressed-tensors (sparsity sparse-24-bitmask)",
        ),
        (compressed(transform_config={"config_groups": {"u": {}}}), "compressed-tensors (transform_config)"),
        (stated("modelopt", quant_algo="W4A16_AWQ"), "modelopt (W4A16_AWQ)"),
        (stated("modelopt", quant_algo="NVFP4", pre_quant_scale=True), "modelopt (pre_quant_scale)"),
        (
            stated(
                "modelopt", quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}
            ),
            "modelopt (W4A8_AWQ)",
        ),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, files, name):
    with pytest.raises(StartupError) as caught:
        fetch_model(str(write(tmp_path, files)), weights=False)
    assert f"is quantized with {name}, which Headrace does not support." in caught.value.message


@pytest.mark.parametrize(
    "files",
    [
        stated("fp8", weight_block_size=128),
        compressed(config_groups=[1]),
        stated("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=["a"]),
    ],
)
def test_a_malformed_scheme(tmp_path, files):
    with pytest.raises(StartupError, match=r"quantization in config\.json of .* is not valid"):
        read_scheme(write(tmp_path, files))


def test_the_side_file_of_an_onnx_export_states_no_scheme(tmp_path):
    onnx = {"per_channel": True, "reduce_range": True, "per_model_config": {}}
    assert read_scheme(write(tmp_path, {"quantize_config.json": onnx})) is None


def test_a_scheme_is_read_without_torch(tmp_path):
    code = (
        "import sys; from headrace.models.files import fetch_model; "
        "fetch_model(sys.argv[1], weights=False); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, write(tmp_path, compressed())]
    assert subprocess.check_output(command, text=True) == "False\n"


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("awq", ["awq", "AWQ", "awq_marlin", "moe_wna16", "None"]),
        ("gptq", ["gptq", "gptq_marlin", "moe_wna16"]),
        ("modelopt", ["modelopt", "modelopt_fp4"]),
        ("compressed-tensors", ["compressed-tensors", "compressed_tensors"]),
        ("fp8", ["fp8"]),
    ],
)
def test_vllms_flag_may_name_the_checkpoints_method(method, flags):
    for flag in flags:
        assert [choose_rounding(Scheme(method), flag, each) for each in (None, "int8")] == [None, "int8"]
    with pytest.raises(StartupError, match=f"--quantization mxfp4 is not the checkpoint's method, {method}"):
        choose_rounding(Scheme(method), "mxfp4", None)
