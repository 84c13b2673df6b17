"""Quantized checkpoints, against their reference implementations."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.runner import Runner
from headrace.models.checkpoint import Checkpoint
from headrace.models.formats.stored import Stored
from headrace.models.images.tower import Tower
from headrace.ops import probe
from headrace.ops.cpu import native
from headrace.ops.quantized import layout
from headrace.protocol.errors import StartupError
from tests.engine.driving import REFERENCE, engine_config, random_ids
from tests.models.quantized.checkpoints import (
    FOLDER,
    NAMES,
    PROMPT,
    TOWER_MATRIX,
    VOCAB_SIZE,
    changed,
    expected,
)

WHOLE_PROMPT = probe.Chunk(PROMPT, 0, range(2), len(PROMPT))
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"


def make_runner(folder, ranks=None, **settings):
    return Runner(
        folder, engine_config(max_model_len=64, max_num_seqs=2, kv_cache_tokens=256, **settings), ranks
    )


def logits(runner, *chunks):
    return probe.run(runner.logits, runner.table, chunks)


def assert_matches(runner, name):
    assert (
        float((logits(runner, WHOLE_PROMPT).log_softmax(1) - expected(name)["logprobs"]).abs().max()) < 1e-4
    )


def load(name, module=DOWN, shape=(64, 96)):
    return Stored(Checkpoint(FOLDER / name), module, *shape).load()


@pytest.mark.parametrize("name", NAMES)
def test_the_logprobs_are_those_of_the_references_dequantized_model(name):
    assert_matches(make_runner(FOLDER / name, **REFERENCE), name)


@pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")
@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_kernels_are_close_and_give_the_same_logits_in_a_batch(name):
    runner = make_runner(FOLDER / name, backend="cpu")
    alone = logits(runner, WHOLE_PROMPT)
    errors = (alone.log_softmax(1) - expected(name)["logprobs"]).abs()
    # Activations are rounded to 8 bits. Where two experts nearly tie, that can choose the other.
    assert errors.mean() < 0.08 and errors.amax(1).quantile(0.85 if "moe" in name else 1.0) < 0.4
    other = probe.Chunk(random_ids(7, 1, VOCAB_SIZE), 0, [2])
    first = logits(runner, probe.Chunk(PROMPT[:-1], 0, [3, 4], len(PROMPT) - 1), other)[:-1]
    assert torch.cat([first, logits(runner, probe.Chunk(PROMPT[-1:], len(PROMPT) - 1, [3, 4]))]).equal(alone)


@pytest.mark.parametrize("name", sorted({*NAMES} - {"gptq-act-order-moe"}))
def test_two_ranks_give_those_logprobs_together(name):
    terms, barrier = [None, None], Barrier(2, timeout=60)

    def make_rank(rank):
        def total(x):
            terms[rank] = x
            barrier.wait()
            summed = sum(terms)
            barrier.wait()
            return summed

        return make_runner(
            FOLDER / name,
            SimpleNamespace(rank=rank, size=2, total=total, least=int, broadcast=str),
            **REFERENCE,
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_matches, [make_rank(0), make_rank(1)], [name, name]))


def test_gemmas_embeddings_for_each_layer(tmp_path, image_model):
    plain, packed = (shutil.copytree(image_model("gemma4"), tmp_path / name) for name in ("plain", "packed"))
    tensors, config = load_file(plain / "model.safetensors"), json.loads((plain / "config.json").read_text())
    (name,) = (name for name in tensors if name.endswith("embed_tokens_per_layer.weight"))
    scales = tensors[name].abs().amax(1, keepdim=True) / 448 + 1e-9
    codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
    save_file(tensors | {name: codes.float() * scales}, plain / "model.safetensors")
    save_file(tensors | {name: codes, f"{name}_scale": scales}, packed / "model.safetensors")
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    chunk = probe.Chunk([*PROMPT, config["image_token_id"]], 0, range(2), len(PROMPT) + 1)
    torch.testing.assert_close(*(logits(make_runner(each, **REFERENCE), chunk) for each in (packed, plain)))


def test_a_prediction_head():
    runner = make_runner(FOLDER / "fp8-latent-mtp-moe", **REFERENCE, mtp=True)
    logits(runner, probe.Chunk(PROMPT[:-1], 0, range(2)))
    drafts = probe.run(runner.drafts, runner.table, [probe.Chunk(PROMPT[-1:], len(PROMPT) - 1, range(2))])
    assert (drafts.log_softmax(1) - expected("fp8-latent-mtp-moe")["drafts"]).abs().max() < 1e-4


def test_a_quantized_vision_tower_is_expanded():
    tower = Tower(FOLDER / "fp8-transposed-vision-moe", "cpu", torch.float32)
    module = tower.module("visual", "Qwen3VLMoeVisionModel", tower.config.vision_config)
    assert module.state_dict()[TOWER_MATRIX].equal(expected("fp8-transposed-vision-moe")["tower"])


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith(("moe", "hybrid"))])
def test_any_share_of_a_matrix_has_the_wholes_weights(name):
    shape = {"ct-w8a16-odd": (72, 102), "modelopt-fp8-blocks": (128, 256)}.get(name, (64, 96))
    shape = (192, 160) if name in ("ct-fp8-blocks", "gptq-act-order-head") else shape
    checkpoint = Checkpoint(FOLDER / name)
    whole = Stored(checkpoint, DOWN, *shape).load().dequantize()
    for rows, columns in (
        (slice(3, 21), slice(32, 64)),
        (slice(32, None), slice(48, None)),
        (slice(9), slice(7, 50)),
    ):
        assert Stored(checkpoint, DOWN, *shape, rows).load(columns).dequantize().equal(whole[rows, columns])


def test_weights_keep_the_checkpoints_size():
    symmetric = load("gptq-mixed-bits")
    assert (symmetric.codes.nbytes, symmetric.zeros, symmetric.order) == (64 * 48, None, None)
    assert symmetric.scales.dtype == torch.float16 and load("awq").zeros is not None
    assert load("modelopt-nvfp4").scales.dtype == torch.float8_e4m3fn
    assert load("fp8-tensor").scales is None


def test_only_w8a8_schemes_round_their_inputs():
    assert all(
        load(name).rounds_inputs
        for name in ("fp8-tensor", "ct-fp8-tensor", "ct-w8a8-tied", "modelopt-fp8-rows")
    )
    assert not any(load(name).rounds_inputs for name in ("gptq-8-bits-rows", "awq", "modelopt-nvfp4"))
    assert not load("ct-mixed", "model.layers.0.self_attn.k_proj", (32, 64)).rounds_inputs


@pytest.mark.parametrize("field", ["checkpoint_format", "format"])
def test_gptqs_second_format_has_no_offset(tmp_path, field):
    def as_v2(tensors):
        return {
            name: (each.view(torch.uint8) + 1).view(torch.int32)
            for name, each in tensors.items()
            if "qzeros" in name
        }

    fields = {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False, field: "gptq_v2"}
    assert_matches(
        make_runner(changed("gptq-8-bits-rows", tmp_path, as_v2, **fields), **REFERENCE), "gptq-8-bits-rows"
    )


@pytest.mark.parametrize(
    ("name", "method"), [("modelopt-fp8-side-file", "fp8"), ("ct-fp8-rows-moe", "fbgemm_fp8")]
)
def test_fp8_under_other_names(tmp_path, name, method):
    assert_matches(make_runner(changed(name, tmp_path, quant_method=method), **REFERENCE), name)


def test_a_quantized_head_beside_a_tied_embedding(tmp_path):
    file = changed("gptq-act-order-head", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    assert_matches(make_runner(tmp_path, **REFERENCE), "gptq-act-order-head")


def test_stacked_experts_with_a_scale_for_each_half(tmp_path):
    def stacked(tensors):
        def stack(role, *names):
            parts = ([tensors[f"{EXPERTS}.{number}.{name}.{role}"] for name in names] for number in range(4))
            return torch.stack([(torch.cat if each[0].dim() else torch.stack)(each) for each in parts])

        roles = {"weight": "", "weight_scale": "_weight_scale", "weight_scale_2": "_weight_scale_2"}
        return {name: None for name in tensors if name.startswith(EXPERTS)} | {
            f"{EXPERTS}.{name}{suffix}": stack(role, *names)
            for name, names in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items()
            for role, suffix in roles.items()
        }

    folder = changed("modelopt-mixed-moe", tmp_path, stacked)
    assert_matches(make_runner(folder, **REFERENCE), "modelopt-mixed-moe")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(), (3,), (3, 1, 1), (3, 24), (3, 24, 1)])
@pytest.mark.parametrize(("name", "scale"), [("up", "up_scale_inv"), ("up.weight", "up.weight_scale")])
def test_each_shape_of_a_stacks_scales(tmp_path, name, scale, shape, is_transposed):
    codes, scales = torch.randn(3, 24, 32).to(torch.float8_e4m3fn), torch.rand(shape)
    tensors = {name: codes.mT if is_transposed else codes, scale: scales}
    checkpoint = Checkpoint(changed("fp8-tensor", tmp_path, lambda _: tensors))
    whole = codes.float() * scales.view(*shape, *[1] * (3 - len(shape)))
    part = Stored(checkpoint, name, 24, 32, slice(4, 20), 3, 2, is_transposed).load()
    assert part.dequantize().equal(whole[2, 4:20])


@pytest.mark.parametrize("inputs", [96, 80])
@pytest.mark.parametrize("is_unset", [False, True])
def test_an_expert_that_calibration_never_reached_has_the_layout_of_the_others(tmp_path, inputs, is_unset):
    module, in_order = "model.layers.0.mlp.experts.{}.down_proj", torch.arange(inputs).int() // 32
    shared = {
        "weight_packed": torch.randint(1 << 31, (8, inputs // 8)).int(),
        "weight_scale": torch.rand(8, 3),
    }
    groups = in_order.flip(0), torch.full_like(in_order, -1) if is_unset else in_order
    tensors = {
        f"{module.format(number)}.{role}": each
        for number in range(2)
        for role, each in (shared | {"weight_g_idx": groups[number]}).items()
    }
    config_groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 32, "actorder": "group"}}}
    checkpoint = Checkpoint(changed("ct-act-order", tmp_path, lambda _: tensors, config_groups=config_groups))
    reached, missed = (Stored(checkpoint, module.format(number), 8, inputs).load() for number in range(2))
    assert layout(reached) == layout(missed)
    ratios = shared["weight_scale"][:, groups[0]] / shared["weight_scale"][:, in_order]
    torch.testing.assert_close(reached.dequantize(), missed.dequantize() * ratios)


def test_quantize_rounds_only_what_the_checkpoint_left_plain():
    plain, rounded = (
        make_runner(FOLDER / "awq", **REFERENCE, quantize=each).model.network for each in (None, "int8")
    )
    assert rounded.layers[0][0].out.weight.codes.equal(plain.layers[0][0].out.weight.codes)
    assert rounded.head.weight.codes.shape == plain.head.weight.shape


def test_the_fingerprint_covers_a_side_file(tmp_path):
    folder = changed("gptq-8-bits-rows", tmp_path)
    before = make_runner(folder, **REFERENCE).info.fingerprint
    (folder / "quantize_config.json").write_text(
        '{"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}'
    )
    assert make_runner(folder, **REFERENCE).info.fingerprint != before


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("quant_config.json", {"w_bit": 3}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_a_side_file_left_beside_plain_weights_changes_nothing(tiny_model, tmp_path, name, fields):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / name).write_text(json.dumps(fields))
    left, clean = (make_runner(each, **REFERENCE).info.fingerprint for each in (folder, tiny_model))
    assert left == clean


def test_vllms_flag_for_fp8(tiny_model):
    def fingerprint(folder, **settings):
        return make_runner(folder, **REFERENCE, **settings).info.fingerprint

    assert (
        fingerprint(tiny_model, quantization="fp8")
        == fingerprint(tiny_model, quantize="fp8")
        != fingerprint(tiny_model)
    )
    assert fingerprint(FOLDER / "fp8-tensor", quantization="fp8") == fingerprint(FOLDER / "fp8-tensor")


def with_one(value):
    def change(tensor):
        tensor = tensor.clone()
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "role", "change", "message"),
    [
        (
            "fp8-tensor",
            "weight_scale_inv",
            lambda _: None,
            "is quantized, but the weights have no tensor .*weight_scale",
        ),
        ("fp8-tensor", "weight_scale_inv", with_one(torch.nan), "are not all finite"),
        ("fp8-tensor", "weight_scale_inv", lambda _: torch.ones(2, 2), r"shape \(2, 2\), which does not fit"),
        ("fp8-tensor", "weight_scale_inv", lambda _: torch.ones(2, 2, 2), "which no scales have"),
        (
            "fp8-tensor",
            "weight",
            lambda each: each.view(torch.float8_e5m2),
            "is float8_e5m2, where fp8 has float8_e4m3fn",
        ),
        ("fp8-tensor", "weight", lambda each: each.bfloat16(), "is bfloat16, where fp8 has"),
        ("fp8-tensor", "weight", lambda each: each[:, :32], r"has shape \(64, 32\), but config.json implies"),
        ("awq", "qweight", lambda each: each.T, r"has shape \(8, 64\), but config.json implies \(64, 8\)"),
        ("awq", "scales", with_one(torch.inf), "are not all finite"),
        ("awq", "qzeros", lambda _: None, "have no tensor .*qzeros"),
        ("gptq-act-order-head", "g_idx", with_one(2), "names a group beyond its 2"),
        ("gptq-act-order-head", "g_idx", with_one(-1), "names a group beyond its 2"),
        ("gptq-act-order-head", "g_idx", lambda _: None, "have no tensor .*g_idx"),
        ("gptq-mixed-bits", "qweight", lambda each: each[:6], r"has shape \(6, 64\)"),
        ("ct-act-order", "weight_g_idx", with_one(9), "names a group beyond"),
        ("ct-act-order", "weight_g_idx", lambda _: None, "have no tensor .*weight_g_idx"),
        ("ct-w4a16-zeros-moe", "weight_zero_point", lambda _: None, "have no tensor .*weight_zero_point"),
        ("ct-mxfp4", "weight_scale", with_one(255), "are not all finite"),
        ("ct-nvfp4-moe", "weight_global_scale", with_one(0), "are not all finite"),
        ("modelopt-nvfp4", "weight_scale", with_one(127), "are not all finite"),
        ("modelopt-nvfp4", "weight_scale_2", lambda _: torch.ones(64, 4), "there is one scale for a matrix"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale scales the inputs"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, name, role, change, message):
    folder = changed(name, tmp_path, lambda tensors: {f"{Q}.{role}": change(tensors.get(f"{Q}.{role}"))})
    with pytest.raises(StartupError, match=message) as caught:
        make_runner(folder, **REFERENCE)
    assert "q_proj" in caught.value.message


def test_quantized_tensors_without_their_config(tmp_path):
    (changed("modelopt-fp8-side-file", tmp_path) / "hf_quant_config.json").unlink()
    with pytest.raises(StartupError, match="is float8_e4m3fn, but the config names no quantization"):
        make_runner(tmp_path, **REFERENCE)
