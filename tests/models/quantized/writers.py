"""Each has a reference implementation quantize the model in `plain`, and write it over its copy in `folder`.

It returns the weights that the same implementation reads back, in float32, by their plain names.
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import nn

WEIGHTS = "model.safetensors"
USUALLY_SKIPPED = r"embed|lm_head|\.gate\.|router|visual|in_proj_[ab]\."


def matrices(plain, skipped=USUALLY_SKIPPED):
    tensors = load_file(plain / WEIGHTS)
    return {
        name.removesuffix(".weight"): each
        for name, each in tensors.items()
        if name.endswith(".weight") and each.dim() == 2 and not re.search(skipped, name)
    }


def linear(weight):
    module = nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight.clone()
    return module


def replace_tensors(folder, removed, added):
    tensors = {name: each for name, each in load_file(folder / WEIGHTS).items() if name not in removed}
    save_file({name: each.contiguous().clone() for name, each in (tensors | added).items()}, folder / WEIGHTS)


def state_quantization(folder, fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fields}))


def transformers_fp8(plain, folder, block, scale_fmt="float", skipped=USUALLY_SKIPPED):
    """Its quantizer starts only on a GPU, so this calls its two conversions."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config("dynamic" if block else "static", block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    stacks = {name: each for name, each in load_file(plain / WEIGHTS).items() if name.endswith("_proj")}
    added, weights = {}, {}
    for name, weight in (
        {f"{name}.weight": each for name, each in matrices(plain, skipped).items()} | stacks
    ).items():
        tensors = Fp8Quantize(quantizer).convert({name: weight})
        if len(tensors) == 2:  # it skips a matrix that its blocks do not divide
            weights[name] = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        if not block:  # as Ministral 3 is published
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].reshape(())
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
        added |= tensors
    replace_tensors(folder, weights, added)
    state_quantization(folder, config.to_dict())
    return weights


def transformers_mxfp4(plain, folder):
    """It cannot write this format on a CPU, so the bytes are random."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    added, weights = {}, {}
    for name, stack in load_file(plain / WEIGHTS).items():
        if name.endswith("_proj"):
            count, inputs, outputs = stack.shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            added |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    replace_tensors(folder, weights, added)
    state_quantization(folder, Mxfp4Config().to_dict())
    return weights


def compressed_tensors(plain, folder, groups, skipped=USUALLY_SKIPPED):
    """`groups` has a preset's name, and changes to its weights' arguments, for each target."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors.nvfp4 import base as nvfp4

    model, originals = nn.Module(), matrices(plain, skipped)
    for name, weight in originals.items():  # transformers' own model has no module for each expert
        parent, *path, last = model, *name.split(".")
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, nn.Module())
            parent = parent._modules[part]
        parent.add_module(last, linear(weight))
    schemes = {}
    for number, (target, (preset, changes)) in enumerate(groups.items()):
        scheme = schemes[f"group_{number}"] = quantization.preset_name_to_scheme(preset, [target])
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=schemes))
    modules = [each for each in model.modules() if hasattr(each, "quantization_scheme")]
    for module in modules:
        _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    replace_tensors(folder, {f"{name}.weight" for name in originals}, model.state_dict())
    compressor.update_config(folder)
    for module in modules:  # it would round the dequantized weights to bfloat16
        if module.weight_scale.dtype == torch.bfloat16:
            module.weight_scale.data = module.weight_scale.data.float()
    with patch.object(
        nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    ):
        compressor.decompress_model(model)
    return {f"{name}.weight": model.get_submodule(name).weight.data.float() for name in originals}


def _observe(module):
    """llm-compressor's part: the scales, from the least and the greatest weights."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = module.weight.data, module.quantization_scheme.weights
    outputs, inputs = weight.shape
    by_row = (outputs if arguments.strategy == "tensor" else 1, arguments.group_size or inputs)
    block = arguments.block_structure or by_row
    low, high = (
        sign * nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_("scale" in name)
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(low, high, arguments, getattr(module, "weight_global_scale", None))
    module.weight_scale.data = scales.view(module.weight_scale.shape).to(module.weight_scale.dtype)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zeros.view(module.weight_scale.shape)


def compressed_tensors_act_order(plain, folder):
    """Needs compressed-tensors 0.12, since later ones dropped `weight_g_idx`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    compressor, added, weights = PackedQuantizationCompressor(), {}, {}
    for name, weight in matrices(plain).items():
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        grouped, groups = weight[:, order].unflatten(1, (-1, 32)), (order.argsort() // 32).int()
        scales, _ = calculate_qparams(grouped.amin(2), grouped.amax(2), arguments)
        tensors = compressor.compress_weight(weight, scales, arguments, g_idx=groups)
        tensors |= {"weight_scale": scales, "weight_g_idx": groups}
        added |= {f"{name}.{role}": each for role, each in tensors.items()}
        weights[f"{name}.weight"] = compressor.decompress_weight(
            tensors | {"weight_scale": scales.float()}, arguments
        )
    replace_tensors(folder, weights, added)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    state_quantization(folder, config.model_dump(mode="json"))
    return weights


def auto_gptq(plain, folder, bits, group_size, desc_act, sym, skipped=USUALLY_SKIPPED):
    """Its algorithm and its packing, on random inputs. As early versions did, it leaves config.json alone."""
    # The package's own __init__ files need transformers 4.
    root = Path(util.find_spec("auto_gptq").origin).parent if "auto_gptq" not in sys.modules else None
    for package in ("", "nn_modules", "nn_modules.qlinear") if root else ():
        name = f"auto_gptq.{package}".rstrip(".")
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = [str(root / package.replace(".", "/"))]
    packed_linear = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    added, weights = {}, {}
    for name, weight in matrices(plain, skipped).items():
        outputs, inputs = weight.shape
        gptq = import_module("auto_gptq.quantization").GPTQ(module := linear(weight.float()))
        gptq.quantizer.configure(bits, perchannel=True, sym=sym)
        # Matrices of one input get one order. The last expert keeps its own, like one that no token reached.
        seed = torch.Generator().manual_seed(
            len(name.rpartition("experts.")[0]) + sum(map(int, re.findall(r"\d", name)))
        )
        gptq.add_batch(torch.randn(1, 512, inputs, generator=seed), None)
        with patch("torch.cuda.synchronize"):
            found = gptq.fasterquant(group_size=group_size, actorder=desc_act and "experts.3" not in name)
        packed = packed_linear(bits, group_size, inputs, outputs, bias=False)
        packed.pack(module.half(), *found)
        added |= {f"{name}.{role}": each for role, each in packed.state_dict().items()}
        packed.scales = packed.scales.float()
        weights[f"{name}.weight"] = packed(torch.eye(inputs)).T
    replace_tensors(folder, weights, added)
    fields = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    (folder / "quantize_config.json").write_text(json.dumps(fields))
    return weights


def auto_round(plain, folder, format, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    tokenizer.save_pretrained(plain)
    with tempfile.TemporaryDirectory() as scratch:
        AutoRound(str(plain), iters=0, disable_opt_rtn=True, **options).quantize_and_save(
            scratch, format=format
        )
        _take_files(scratch, folder)
    tensors, weights = load_file(folder / WEIGHTS), {}
    for name, weight in matrices(plain).items():
        words, zeros, scales = (tensors[f"{name}.{role}"] for role in ("qweight", "qzeros", "scales"))
        outputs, inputs = weight.shape
        if format == "auto_awq":
            weights[f"{name}.weight"] = dequantize_gemm(
                words, zeros, scales.float(), 4, options["group_size"]
            ).T
            continue
        module = QuantLinear(32 * len(words) // inputs, inputs // len(scales), inputs, outputs, bias=False)
        module.qweight, module.qzeros, module.scales = words, zeros, scales.float()
        weights[f"{name}.weight"] = module(torch.eye(inputs)).T
    return weights


def modelopt(plain, folder, preset, attention=None, side_file=False):
    """`attention` is another preset, for those matrices. `side_file`: as early versions stated it."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(getattr(mtq, preset))
    for rule in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": "*self_attn" + rule["quantizer_name"]})
    if side_file:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = AutoModelForCausalLM.from_pretrained(plain)
    mtq.quantize(model, config, lambda model: model(torch.randint(model.config.vocab_size, (4, 64))))
    with tempfile.TemporaryDirectory() as scratch:
        export_hf_checkpoint(model, export_dir=scratch)
        _take_files(scratch, folder, *["hf_quant_config.json"] * side_file)
    if side_file:
        shutil.copy(plain / "config.json", folder)

    tensors, weights = load_file(folder / WEIGHTS), {}
    for name, weight in matrices(plain).items():
        codes, scales = tensors[f"{name}.weight"], tensors.get(f"{name}.weight_scale")
        if codes.dtype == torch.uint8:
            more = {"double_scale": tensors[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
            weights[f"{name}.weight"] = NVFP4QTensor(weight.shape, torch.float32, codes).dequantize(
                scale=scales, **more
            )
        elif scales is not None:
            blocks = {-1: 128, -2: 128} if scales.dim() == 4 else None
            scales = scales[:, 0, :, 0] if blocks else scales.reshape(-1, 1)
            weights[f"{name}.weight"] = FP8QTensor(weight.shape, torch.float32, codes).dequantize(
                scale=scales, block_sizes=blocks
            )
    return weights


def _take_files(scratch, folder, *others):
    for name in ("config.json", WEIGHTS, *others):
        shutil.copy(next(Path(scratch).rglob(name)), folder)
