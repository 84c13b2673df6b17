"""What a model's configs say of its quantization. Needs no torch, so an unknown scheme is refused at once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from headrace.protocol.errors import StartupError

Json = dict[str, Any]
Block = tuple[int, int]  # the rows and the columns that share a scale

CONFIG_FIELDS = ("quantization_config", "compression_config", "quantization")
# Early versions of these tools left config.json as it was.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# Each of theirs has one of these. ONNX exports leave a quantize_config.json beside plain weights.
_SIDE_FILE_FIELDS = {"quant_method", "quantization", "quant_algo", "bits", "w_bit"}
# A method is also named after its kernel or its variant.
_ALIASES = {
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "gptq_marlin": "gptq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
_LEAST_GROUP = 16  # the kernels'
_USUAL_BLOCK = (128, 128)
_MODELOPT_W8A8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_MODELOPT_ALGORITHMS = (*_MODELOPT_W8A8, "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_COMPRESSIONS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


@dataclass(frozen=True, slots=True)
class Scheme:
    """Only what the tensors cannot tell. Which modules are quantized, and in how many bits, they do."""

    method: str = ""
    side_file: str | None = None  # the one that states it, where config.json does not
    blocks: frozenset[Block] = frozenset()  # beside a scale for a tensor or for a row
    rounded_inputs: frozenset[str] = frozenset()  # "float" or "int": 8-bit weights made for such activations
    is_symmetric: bool = True  # if not, every matrix of integers has zero points
    has_act_order: bool = False  # if so, every one has a g_idx
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one


class _Unsupported(Exception):
    """With the words that name the variant."""


def parse_scheme(model: str, config: Json, read_file: Callable[[str], Json]) -> Scheme | None:
    """None for a model that is not quantized. `read_file` gives a side file, or nothing."""
    if not (found := _find_fields(config, read_file)):
        return None
    method, fields, side_file = found
    try:
        if method not in FORMATS:
            raise _Unsupported
        return replace(FORMATS[method](fields), method=method, side_file=side_file)
    except _Unsupported as error:
        named = f"{method} ({error})" if error.args else method
        raise StartupError(
            f"Model {model!r} is quantized with {named}, which Headrace does not support."
        ) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(
            f"The {method} quantization in {side_file or 'config.json'} of {model!r} is not valid: {error}."
        ) from None


def _find_fields(config: Json, read_file: Callable[[str], Json]) -> tuple[str, Json, str | None] | None:
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    stated = [part.get(name) for part in parts for name in CONFIG_FIELDS]
    objects = [each for each in stated if each and isinstance(each, dict)]
    for fields in objects:
        if fields.get("quant_method"):
            return _method_name(fields["quant_method"]), fields, None
    for name, tool in SIDE_FILES.items():
        if (fields := read_file(name)).keys() & _SIDE_FILE_FIELDS:
            return _method_name(fields.get("quant_method") or tool), fields, name
    if not objects:
        return None
    if "quant_algo" in objects[0]:
        return "modelopt", objects[0], None
    return "mlx" if "group_size" in objects[0] else "an unknown method", objects[0], None


def _method_name(stated: Any) -> str:
    name = str(stated).lower().removeprefix("auto_").replace("compressed_tensors", "compressed-tensors")
    return _ALIASES.get(name, name)


def choose_rounding(scheme: Scheme | None, quantization: str | None, quantize: str | None) -> str | None:
    """The value of `--quantize`, given vLLM's `--quantization`."""
    named = _method_name(quantization)
    if named in ("none", "auto"):
        return quantize
    if scheme:
        is_alias = named == "moe_wna16" and scheme.method in ("awq", "gptq")
        if named != scheme.method and not is_alias:
            raise StartupError(
                f"--quantization {quantization} is not the checkpoint's method, {scheme.method}."
            )
        return quantize
    if named != "fp8":
        raise StartupError(
            f"--quantization {quantization} needs a checkpoint in that format, "
            "and this one is not quantized. Use --quantize int8, fp8 or int4."
        )
    if quantize not in (None, "fp8"):
        raise StartupError(f"Pass either --quantization fp8 or --quantize {quantize}.")
    return "fp8"


def _fp8(fields: Json) -> Scheme:
    _require(fields, "fmt", "e4m3", "float8_e4m3fn")
    _require(fields, "expert_dtype", "fp8")
    _require(fields, "activation_scheme", "dynamic", "static")
    blocks = _blocks([fields.get("weight_block_size") or _USUAL_BLOCK])
    return Scheme(blocks=blocks, rounded_inputs=frozenset({"float"}))


def _awq(fields: Json) -> Scheme:
    fields = {"bits": fields.get("w_bit"), "group_size": fields.get("q_group_size", 128)} | fields
    _require(fields, "bits", 4)
    for name in ("version", "format"):
        _require(fields, name, "gemm")
    if fields.get("backend") == "llm-awq":
        raise _Unsupported("backend llm-awq")
    return Scheme(blocks=_groups([fields["group_size"]]), is_symmetric=not fields.get("zero_point", True))


def _gptq(fields: Json) -> Scheme:
    """`dynamic` gives some modules other settings."""
    variants = [fields, *(fields | (each or {}) for each in (fields.get("dynamic") or {}).values())]
    for each in variants:
        _require(each, "bits", 4, 8)
        _require(each, "pack_dtype", "int32")
        _forbid(each, "is_marlin_format", "rotation", "adapter")
    for name in ("checkpoint_format", "format"):
        _require(fields, name, "gptq", "gptq_v2")
    blocks = _groups(each.get("group_size", 128) for each in variants)
    return Scheme(
        blocks=blocks,
        is_symmetric=bool(fields.get("sym", True)),
        has_act_order=bool(blocks and fields.get("desc_act") and not fields.get("static_groups")),
        zero_offset=int(str(fields.get("checkpoint_format") or fields.get("format")).lower() != "gptq_v2"),
    )


def _compressed_tensors(fields: Json) -> Scheme:
    fields = fields | (fields.get("quantization_config") or {})  # early versions nest it
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"sparsity {sparsity}")
    _forbid(fields, "transform_config")
    groups = [each for each in (fields.get("config_groups") or {}).values() if each.get("weights")]
    blocks, rounded, unrounded = frozenset[Block](), set[str](), set[str]()
    for group in groups:
        weights, inputs = group["weights"], group.get("input_activations") or {}
        if (compression := group.get("format") or fields.get("format")) != "mixed-precision":
            _require({"format": compression}, "format", *_COMPRESSIONS)
        _require(weights, "type", "int", "float")
        _require(weights, "num_bits", 4, 8)
        _require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
        _forbid(weights, "sub_block_structure")
        blocks |= _groups([weights.get("group_size") or -1])
        blocks |= _blocks(filter(None, [weights.get("block_structure")]))
        if weights.get("num_bits", 8) == 8:
            kind = weights.get("type", "int")
            is_w8a8 = inputs and (inputs.get("type", "int"), inputs.get("num_bits", 8)) == (kind, 8)
            (rounded if is_w8a8 else unrounded).add(kind)
    integers = [each["weights"] for each in groups if each["weights"].get("type", "int") == "int"] or [{}]
    return Scheme(
        blocks=blocks,
        rounded_inputs=frozenset(rounded - unrounded),
        is_symmetric=any(each.get("symmetric", True) for each in integers),
        has_act_order=all(each.get("actorder") in ("group", "dynamic", True) for each in integers),
    )


def _modelopt(fields: Json) -> Scheme:
    fields = fields.get("quantization") or fields
    is_mixed = fields.get("quant_algo") == "MIXED_PRECISION"
    layers = list((fields.get("quantized_layers") or {}).values()) if is_mixed else [fields]
    algorithms = {str(each["quant_algo"]).upper() for each in layers if each.get("quant_algo")}
    if others := algorithms.difference(_MODELOPT_ALGORITHMS):
        raise _Unsupported(min(others))
    for each in layers:
        _forbid(each, "pre_quant_scale")
        if "NVFP4" in str(each.get("quant_algo")).upper():
            _require(each, "group_size", 16)
    _forbid(fields, "sparsity", "sparse_algo")
    return Scheme(
        blocks=_groups([16]) | {_USUAL_BLOCK},
        rounded_inputs=frozenset({"float"} if algorithms.intersection(_MODELOPT_W8A8) else ()),
    )


def _mxfp4(fields: Json) -> Scheme:
    return Scheme(blocks=_groups([32]))


def _require(fields: Json, name: str, *accepted: Any) -> None:
    """A field that is absent has a value that is accepted."""
    value = fields.get(name)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in accepted:
        raise _Unsupported(f"{name} {value}")


def _forbid(fields: Json, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise _Unsupported(name)


def _groups(sizes: Iterable[int]) -> frozenset[Block]:
    """-1 is a whole row."""
    return _blocks((1, size) for size in sizes if size != -1)


def _blocks(shapes: Iterable[Any]) -> frozenset[Block]:
    blocks = frozenset((height, width) for height, width in shapes)
    for height, width in blocks:
        if not all(type(each) is int and each > 0 for each in (height, width)) or width % _LEAST_GROUP:
            raise _Unsupported(
                f"groups of {width!r}" if height == 1 else f"blocks of {height!r} by {width!r}"
            )
    return blocks


# By `quant_method`. Each has a module of that name beside this one, whose `read` takes its tensors.
FORMATS: dict[str, Callable[[Json], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
