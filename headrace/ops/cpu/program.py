"""A recorded pass: its operations, and the few buffers that hold their rows."""

import ctypes
from collections import defaultdict
from ctypes import Structure
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from headrace.ops.cpu import native
from headrace.ops.cpu.arena import Arena
from headrace.ops.cpu.native import OpKind, padded


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """Rows of float32 that an operation makes. They get a buffer once the whole pass is known."""

    size: int


@dataclass(frozen=True, slots=True)
class Rows:
    """Some columns of a value."""

    value: Value
    start: int
    size: int


def new_rows(size: int) -> Rows:
    """For a result, or for scratch that an operation's threads share. They start out as anything."""
    return Rows(Value(size), 0, size)


class Buffers:
    """The buffers of all of a back end's passes, which run one after another."""

    def __init__(self, arena: Arena, max_rows: int) -> None:
        self._arena, self._max_rows = arena, max_rows
        # By stride. With one stride, a row lies over no other row, so deferred operations need no barrier.
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def take(self, stride: int) -> Tensor:
        """The one that was used last, since it is the likeliest to be in the CPU's cache."""
        return self._free[stride].pop() if self._free[stride] else self.allocate(stride, self._arena)

    def give_back(self, buffer: Tensor) -> None:
        self._free[buffer.shape[1]].append(buffer)

    def allocate(self, stride: int, arena: Arena) -> Tensor:
        # Kernels read whole vectors, so they may read past the last row.
        return arena.floats(self._max_rows + 1, stride)[:-1]


class _Recorded(NamedTuple):
    kind: OpKind
    struct: type[Structure]
    arguments: dict[str, Any]

    def values(self) -> list[Value]:
        return list(dict.fromkeys(each.value for each in self.arguments.values() if isinstance(each, Rows)))


class Recording:
    def __init__(self) -> None:
        self._ops: list[_Recorded] = []

    def add(self, kind: OpKind, struct: type[Structure], **arguments: Any) -> None:
        """`arguments` are the struct's fields. A tensor stands for its address, and None for zeros."""
        assert arguments.keys() <= {field[0] for field in struct._fields_}
        self._ops.append(_Recorded(kind, struct, arguments))

    def link(self, result: Rows, buffers: Buffers, arena: Arena) -> tuple[native.Program, Tensor]:
        """A value has a buffer from the first operation that names it to the last. `arena` has the result."""
        last_uses = {value: op for op in self._ops for value in op.values()}
        # A little wider, or the rows of a vocabulary such as 49,152 would all fall into one cache set.
        output = buffers.allocate(padded(result.value.size) + native.PADDING, arena)
        assigned, structs = {result.value: output}, []
        for op in self._ops:
            for value in op.values():
                if value not in assigned:
                    assigned[value] = buffers.take(padded(value.size))
            given = {
                name: _resolve(each, assigned) for name, each in op.arguments.items() if each is not None
            }
            structs.append(op.struct(**given))
            for value in op.values():
                if last_uses[value] is op and value is not result.value:
                    buffers.give_back(assigned[value])

        ops = [
            native.Op(op.kind, ctypes.addressof(each)) for op, each in zip(self._ops, structs, strict=True)
        ]
        program = native.Program((native.Op * len(ops))(*ops), len(ops), self._encoded_size())
        program.structs = structs  # which must live as long as it does
        return program, output[:, result.start : result.start + result.size]

    def _encoded_size(self) -> int:
        arguments = (each for op in self._ops for each in op.arguments.values())
        return max((each.encoded_size for each in arguments if isinstance(each, native.Matrix)), default=0)


def _resolve(argument: Any, assigned: dict[Value, Tensor]) -> Any:
    if isinstance(argument, Rows):
        buffer = assigned[argument.value]
        return native.Rows(buffer.data_ptr() + 4 * argument.start, buffer.stride(0), argument.size)
    return argument.data_ptr() if isinstance(argument, Tensor) else argument
