"""One matrix of a checkpoint, and its tensors, whatever their format."""

import math
from dataclasses import dataclass, field
from importlib import import_module

from torch import Tensor

from headrace.models.checkpoint import FLOATS, Checkpoint, Index
from headrace.models.formats.scheme import Scheme
from headrace.ops.quantized import Weight
from headrace.protocol.errors import StartupError

ALL = slice(None)
_PACKED_TENSORS = ("qweight", "weight_packed", "blocks")  # they stand in for `weight`
_SCALE_TENSORS = ("weight_scale", "weight_scale_inv")


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor is named by its role, such as `weight_scale`. Shapes and parts are those of one expert's."""

    checkpoint: Checkpoint
    name: str  # of a module, or of the tensor that has a stack of experts
    outputs: int = 0
    inputs: int = 0
    rows: slice = field(default_factory=lambda: ALL)  # the wanted ones
    num_experts: int = 0  # 0 for a module
    expert: int = 0
    is_transposed: bool = False  # `weight` and its scales have the inputs first

    def load(self, columns: slice = ALL) -> Weight:
        if self.is_quantized:
            reader = import_module(f"{__package__}.{self.scheme.method.replace('-', '_')}")
            weight: Weight = reader.read(self).take_inputs(columns)
            return weight
        shape, part = (self.outputs, self.inputs), (self.rows, columns)
        if self.is_transposed:
            return self._read_plain(shape[::-1], part[::-1]).T.contiguous()
        return self._read_plain(shape, part)

    @property
    def exists(self) -> bool:
        return "weight" in self or self.is_quantized

    @property
    def is_quantized(self) -> bool:
        """The tensors decide. Each tool has its own way to list the modules that it skipped."""
        if self.checkpoint.scheme is None:
            return False
        if any(role in self for role in (*_PACKED_TENSORS, *_SCALE_TENSORS)):
            return True
        return "weight" in self and self.dtype("weight") not in FLOATS

    @property
    def scheme(self) -> Scheme:
        assert self.checkpoint.scheme
        return self.checkpoint.scheme

    def __contains__(self, role: str) -> bool:
        return self.tensor_name(role) in self.checkpoint

    def tensor_name(self, role: str) -> str:
        find = self.checkpoint.find
        if not self.num_experts or self.name.endswith(".weight"):
            return find(f"{self.name.removesuffix('.weight')}.{role}")
        if role == "weight":
            return find(self.name)
        short = find(f"{self.name}_{role.removeprefix('weight_')}")
        return short if short in self.checkpoint else find(f"{self.name}_{role}")

    def dtype(self, role: str) -> str:
        return self.checkpoint.dtype(self._required(role))

    def shape(self, role: str) -> tuple[int, ...]:
        return (self.checkpoint.shape(self._required(role)) or ())[bool(self.num_experts) :]

    def length(self, role: str, axis: int = 0) -> int:
        """0 if it has no such axis."""
        return (*self.shape(role), 0, 0)[axis]

    def read(self, role: str, dtypes: tuple[str, ...], *shape: int, part: Index = ()) -> Tensor:
        """The kernels trust the dtype and `shape`, so both are checked. One-byte numbers come as uint8."""
        name = self._required(role)
        if (dtype := self.checkpoint.dtype(name)) not in dtypes:
            raise self.fault(role, f"is {dtype}, where {self.scheme.method} has {' or '.join(dtypes)}")
        whole_shape = self.checkpoint.shape(name) or ()
        if self.num_experts and math.prod(whole_shape) == math.prod(shape) == 1:  # one for all the experts
            return self.checkpoint.read_raw(name, *whole_shape).reshape(shape)
        shape, part = self._in_stack(shape, part)
        return self.checkpoint.read_raw(name, *shape, part=part)

    def read_codes(self, role: str, dtype: str, width: int) -> Tensor:
        """The wanted rows, of `width` numbers each."""
        if self.is_transposed:
            return self.read(role, (dtype,), width, self.outputs, part=(ALL, self.rows)).T.contiguous()
        return self.read(role, (dtype,), self.outputs, width, part=(self.rows,))

    def fault(self, role: str, cause: str) -> StartupError:
        return StartupError(f"Tensor {self.tensor_name(role)} {cause}.")

    def _required(self, role: str) -> str:
        if (name := self.tensor_name(role)) not in self.checkpoint:
            raise StartupError(
                f"{self.name} is quantized, but the weights have no tensor {name}, "
                f"which {self.scheme.method} needs."
            )
        return name

    def _read_plain(self, shape: tuple[int, ...], part: Index) -> Tensor:
        shape, part = self._in_stack(shape, part)
        return self.checkpoint.read(self.tensor_name("weight"), *shape, part=part)

    def _in_stack(self, shape: tuple[int, ...], part: Index) -> tuple[tuple[int, ...], Index]:
        return ((self.num_experts, *shape), (self.expert, *part)) if self.num_experts else (shape, part)
