"""Reads tensors from safetensors files, one at a time."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from headrace.models.files import read_scheme, weight_files
from headrace.models.formats.scheme import Scheme
from headrace.protocol.errors import StartupError

PREFIXES = (
    "model.",
    "",
    "model.model.",
    "model.text_model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
)
_FIRST_TENSOR = "layers.0.input_layernorm.weight"
_LEAST_MAPPED_BYTES = 64 << 20
_MOST_OPENINGS = 32  # of one file, whose header can list 100,000 tensors of quantized experts
FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}

Index = tuple[int | slice, ...]


class Checkpoint:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self._folder, self._device = folder, device
        self._files: dict[str, Path] = {}
        self._open_path: Path | None = None
        self._open_file: Any = None
        self._mappable_bytes = 0  # before the file is opened again
        for file in weight_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged: {error}") from None
            except OSError as error:
                raise StartupError(f"{file} cannot be read: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @cached_property
    def scheme(self) -> Scheme | None:
        return read_scheme(self._folder)

    def find(self, name: str) -> str:
        """The stored name of a tensor that is `name` in a bare text model, or of its `lm_head.weight`."""
        stored = (prefix + name for prefix in self._prefixes if prefix + name in self._files)
        return next(stored, name if name.startswith("lm_head.") else f"model.{name}")

    @cached_property
    def _prefixes(self) -> list[str]:
        """They depend on the class that saved the model. A draft head beside it repeats some names."""
        roots = [name.removesuffix(_FIRST_TENSOR) for name in self._files if name.endswith(_FIRST_TENSOR)]
        if not roots or not set(roots).isdisjoint(PREFIXES):
            return list(PREFIXES)
        root = min(roots, key=len)  # such as torch.compile's "_orig_mod.model."
        return [root, root.removesuffix("model."), *PREFIXES]

    def layer_names(self) -> dict[str, str]:
        """The stored name of each tensor of the text model's layers, by its name in a bare one."""
        roots = [f"{prefix}layers." for prefix in self._prefixes]
        return {
            name.removeprefix(root.removesuffix("layers.")): name
            for root in roots
            for name in self._files
            if name.startswith(root)
        }

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""
        return tuple(self._open(name).get_slice(name).get_shape()) if name in self._files else None

    def dtype(self, name: str) -> str:
        stored = str(self._open(name).get_slice(name).get_dtype())
        return _DTYPES.get(stored, stored)

    def read(self, name: str, *shape: int, part: Index = ()) -> torch.Tensor:
        """Reads no more than `part`. The kernels trust the config's sizes, so `shape` is checked."""
        if name in self and (dtype := self.dtype(name)) not in FLOATS:
            cause = "Headrace needs it plain" if self.scheme else "the config names no quantization"
            raise StartupError(f"Tensor {name} is {dtype}, but {cause}.")
        return self.read_raw(name, *shape, part=part)

    def read_raw(self, name: str, *shape: int, part: Index = ()) -> torch.Tensor:
        """Of any dtype. One-byte numbers come as uint8, since a GPU has few operations on float8."""
        if (stored_shape := self.shape(name)) is None:
            raise StartupError(f"The weights in {self._folder} have no tensor {name}.")
        if stored_shape != shape:
            raise StartupError(f"Tensor {name} has shape {stored_shape}, but config.json implies {shape}.")
        file = self._open(name)
        tensor: torch.Tensor = file.get_slice(name)[part] if part else file.get_tensor(name)
        self._mappable_bytes -= tensor.nbytes
        return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).contiguous()

    def _open(self, name: str) -> Any:
        """The tensor's file. Opening one parses its whole header, but pages stay mapped while it is open."""
        if self._files[name] != self._open_path or self._mappable_bytes < 0:
            self._open_path = self._files[name]
            self._mappable_bytes = max(self._open_path.stat().st_size // _MOST_OPENINGS, _LEAST_MAPPED_BYTES)
            self._open_file = safe_open(self._open_path, "pt", self._device)
        return self._open_file


def load_pretrained(kind: Any, folder: Path, device: str, dtype: str, **options: Any) -> Any:
    """A whole transformers model of the auto class `kind`."""
    if scheme := Checkpoint(folder).scheme:  # it also gives a plainer account of a damaged file
        raise StartupError(f"{folder} is quantized with {scheme.method}, which only the fused decoder reads.")
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            **{"trust_remote_code": False} | options,
        )
    except Exception as error:  # it raises many kinds
        cause = str(error).strip().partition("\n")[0][:300]
        raise StartupError(f"transformers cannot load {folder} with {kind.__name__}: {cause}") from None
    # transformers fills these with random numbers. An encoder's pooler is never used.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartupError(f"The weights in {folder} have no tensor {missing[0]}.")
    try:
        return model.to(device).eval()
    except torch.OutOfMemoryError:
        raise StartupError("The weights do not fit the GPU.") from None
