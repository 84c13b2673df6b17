"""Adapters that PEFT saved give PEFT's logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.runner import Runner
from headrace.models.checkpoint import Checkpoint
from headrace.models.formats.stored import Stored
from headrace.models.lora.files import CONFIG, WEIGHTS, adapter_digest, fetch_adapter
from headrace.ops import probe
from headrace.ops.quantized import dense
from headrace.protocol.errors import StartupError
from tests.adapters import install, logits_of, save_adapter
from tests.engine.driving import CPU_KERNELS, REFERENCE, engine_config
from tests.models.mock_hub import REPO
from tests.models.parity import PROMPTS, TOLERANCE, forward_in_pieces
from tests.models.quantized import checkpoints
from tests.models.shapes import FAMILIES, SHAPES
from tests.tiny_models import load_with_transformers, save_tiny_model

LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 24}
CPU = {"backend": "cpu", "dtype": "int16", "threads": 2}
ODD = SHAPES["odd-sizes-biases"]
MODELS = [*FAMILIES, "deepseek-v3-plain-queries", "odd-sizes-biases", "phi3", "gemma2", "qwen3"]
VOCABULARY = ["embed_tokens", "lm_head", "q_proj"]


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def assert_like_peft(model, adapters, trained, settings, tolerance):
    """The two prompts share every pass, each with its adapter."""
    runner = Runner(model, engine_config(**LORA, **settings))
    for number, folder in enumerate(adapters, 2):
        install(runner, folder, number)
    expected = torch.cat(list(map(logits_of, trained, PROMPTS)))
    found = errors(forward_in_pieces(runner, adapters=(2, 3)), expected)
    assert found.quantile(0.95) < tolerance  # rounding may send a few rows to other experts
    assert errors(forward_in_pieces(runner), expected).median() > 0.05


def two_adapters(model, folder, **config):
    folders = [folder / "first", folder / "second"]
    return folders, [save_adapter(model, each, seed, **config) for seed, each in enumerate(folders)]


@pytest.mark.parametrize("name", MODELS)
def test_every_linear_layer(tmp_path, name):
    model = save_tiny_model(tmp_path / "model", **SHAPES[name])
    adapters = two_adapters(model, tmp_path)
    assert_like_peft(model, *adapters, REFERENCE, TOLERANCE["float32"])
    assert_like_peft(model, *adapters, CPU, 2 * TOLERANCE["int16"])


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        (ODD, {"use_rslora": True, "r": 17}),
        (ODD, {"rank_pattern": {"q_proj": 1, r"1\.mlp\.up_proj": 24}, "alpha_pattern": {"^model.*0.*": 3}}),
        (ODD, {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "lora_alpha": 20}),
        (ODD, {"target_modules": VOCABULARY}),
        (SHAPES["gemma2"], {"target_modules": VOCABULARY}),
        (SHAPES["qwen3"], {"target_modules": VOCABULARY}),
        (SHAPES["gpt-oss"], {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        (SHAPES["granitemoe"], {"target_modules": [], "target_parameters": ["down_proj", "router.weight"]}),
        (SHAPES["qwen3-moe"], {"use_rslora": True}),
    ],
    ids="rslora patterns few vocabulary capped tied interleaved-experts one-parameter rslora-experts".split(),  # noqa: SIM905
)
def test_pefts_options(tmp_path, shape, config):
    model = save_tiny_model(tmp_path / "model", **shape)
    adapters = two_adapters(model, tmp_path, **config)
    assert_like_peft(model, *adapters, REFERENCE, TOLERANCE["float32"])
    assert_like_peft(model, *adapters, CPU, 2 * TOLERANCE["int16"])


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    model = save_tiny_model(folder / "model", **ODD)
    return model, *two_adapters(model, folder)


@pytest.mark.parametrize("settings", CPU_KERNELS)
def test_every_instruction_set(odd, settings):
    assert_like_peft(*odd, settings, TOLERANCE[settings.get("dtype") or settings["quantize"]])


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_experts_as_transformers_4_had_them(tmp_path, name):
    """Each expert was three modules. PEFT reads that form too, so it is the judge."""
    from peft import PeftModel

    model = save_tiny_model(tmp_path / "model", **SHAPES[name])
    config = load_with_transformers(model).config
    width, hidden = getattr(config, "moe_intermediate_size", config.intermediate_size), config.hidden_size
    parent, names = ("mlp", ["gate_proj", "up_proj", "down_proj"])
    if name == "mixtral":
        parent, names = "block_sparse_moe", ["w1", "w3", "w2"]
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer in range(config.num_hidden_layers):
        for expert in range(config.num_local_experts):
            for module, (outputs, inputs) in zip(
                names, [(width, hidden)] * 2 + [(hidden, width)], strict=True
            ):
                key = f"base_model.model.model.layers.{layer}.{parent}.experts.{expert}.{module}"
                tensors[f"{key}.lora_A.weight"] = torch.randn(3, inputs, generator=generator) / inputs**0.5
                tensors[f"{key}.lora_B.weight"] = torch.randn(outputs, 3, generator=generator) / 4
    (folder := tmp_path / "adapter").mkdir()
    save_file(tensors, folder / WEIGHTS)
    stated = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": names}
    (folder / CONFIG).write_text(json.dumps(stated))
    trained = PeftModel.from_pretrained(load_with_transformers(model), folder).eval()
    assert_like_peft(model, [folder] * 2, [trained] * 2, REFERENCE, TOLERANCE["float32"])


def dequantized(source, folder):
    """As a plain model, which PEFT can adapt."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, checkpoint = AutoConfig.from_pretrained(source), Checkpoint(source)
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config, dtype="float32")
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            module = name.removeprefix("model.").removesuffix(".weight")
            parameter.data = dense(Stored(checkpoint, module, *parameter.shape).load()).float()
        else:
            parameter.data = checkpoint.read(name, *parameter.shape).float()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "name", ["awq", "gptq-act-order-head", "gptq-mixed-bits", "ct-fp8-blocks", "modelopt-nvfp4"]
)
def test_over_a_quantized_model(tmp_path, name):
    source, prompt = checkpoints.FOLDER / name, checkpoints.PROMPT
    expected = logits_of(save_adapter(dequantized(source, tmp_path / "plain"), tmp_path / "adapter"), prompt)
    for settings, tolerance in ((REFERENCE, TOLERANCE["float32"]), (CPU, 0.1)):
        runner = Runner(source, engine_config(**LORA, **settings, max_model_len=64))
        install(runner, tmp_path / "adapter", 1)
        chunk = probe.Chunk(prompt, 0, range(2), len(prompt), adapter=1)
        assert errors(probe.run(runner.logits, runner.table, [chunk]), expected).max() < tolerance
        assert (
            errors(probe.run(runner.logits, runner.table, [chunk._replace(adapter=0)]), expected).min() > 0.1
        )


def test_rows_without_an_adapter_keep_every_bit(odd):
    model, folders, _ = odd
    plain, runner = Runner(model, engine_config(**CPU)), Runner(model, engine_config(**CPU, **LORA))
    install(runner, folders[0], 1)
    first = len(PROMPTS[0])
    assert forward_in_pieces(runner, adapters=(0, 1))[:first].equal(forward_in_pieces(plain)[:first])


def change_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


QUERIES = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
A, B = QUERIES.format("A"), QUERIES.format("B")
FAULTS = {
    "use_dora": lambda folder: change_config(folder, use_dora=True),
    "peft_type is 'IA3'": lambda folder: change_config(folder, peft_type="IA3"),
    "began with pissa": lambda folder: change_config(folder, init_lora_weights="pissa_niter_4"),
    "alpha_pattern is not valid": lambda folder: change_config(folder, alpha_pattern={"(": 1}),
    "has no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "safetensors weights only": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "cannot be read": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    "only one of the two factors": lambda folder: change_tensors(folder, lambda all: all.pop(A)),
    "not finite": lambda folder: change_tensors(folder, lambda all: all[B].fill_(torch.nan)),
    "for another model": lambda folder: change_tensors(folder, lambda all: all.update({A: torch.ones(6, 9)})),
    "matrices of one rank": lambda folder: change_tensors(folder, lambda all: all.update({A: torch.ones(5)})),
    "lm_head.weight, which is no LoRA factor": lambda folder: change_tensors(
        folder, lambda all: all.update({"base_model.model.lm_head.weight": torch.ones(2, 2)})
    ),
    r"changes model\.layers\.7": lambda folder: change_tensors(
        folder,
        lambda all: all.update({name.replace("layers.0", "layers.7"): all.pop(name) for name in (A, B)}),
    ),
    "rank 25 .* --max-lora-rank is 24": lambda folder: change_tensors(
        folder, lambda all: all.update({A: torch.ones(25, 72), B: torch.ones(72, 25)})
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_adapter_is_refused_with_its_cause(odd, tmp_path, cause):
    model, folders, _ = odd
    for file in folders[0].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    FAULTS[cause](tmp_path)
    with pytest.raises(StartupError, match=cause):
        install(Runner(model, engine_config(**LORA, **REFERENCE)), fetch_adapter(str(tmp_path)), 1)


def test_a_config_that_windows_saved_is_the_same_adapter(odd, tmp_path):
    _, folders, _ = odd
    (tmp_path / WEIGHTS).write_bytes((folders[0] / WEIGHTS).read_bytes())
    (tmp_path / CONFIG).write_bytes((folders[0] / CONFIG).read_bytes().replace(b"\n", b"\r\n"))
    assert adapter_digest(fetch_adapter(str(tmp_path))) == adapter_digest(folders[0])
    assert adapter_digest(folders[1]) != adapter_digest(folders[0])


def test_an_adapter_comes_from_the_hub(odd, hub):
    _, folders, _ = odd
    hub.commit({name: (folders[0] / name).read_bytes() for name in (CONFIG, WEIGHTS)})
    assert adapter_digest(fetch_adapter(REPO)) == adapter_digest(folders[0])


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    with pytest.raises(StartupError, match="There is no folder"):
        fetch_adapter(str(tmp_path / "missing"))
    assert not hub.requests


def test_the_fallback_takes_no_adapters(tiny_model):
    with pytest.raises(StartupError, match="--enable-lora needs the fused decoder"):
        Runner(tiny_model, engine_config(**LORA, backend="transformers"))
