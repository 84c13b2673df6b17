"""Stands in for a ctypes library, and makes its calls in an Arm process under qemu-user (guest.cpp)."""

import ctypes
import os
import struct
import subprocess
import threading
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from headrace.ops.cpu import native

PAGE_BYTES = 4096
WANTS_PAGE, RETURNS_PAGE, RESULT = range(3)
CALL, MESSAGE = struct.Struct("32s6q"), struct.Struct("2q")
SYSROOT = "/usr/aarch64-linux-gnu"


class GuestLibrary:
    def __init__(self, program: Path, library: str, cpu: str) -> None:
        # With the legacy layout of memory, qemu's own mappings lie far from those of this process.
        command = ["setarch", "--addr-compat-layout", "--addr-no-randomize", "qemu-aarch64", "-cpu", cpu]
        command += ["-L", SYSROOT, str(program), library]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lock = threading.Lock()
        self._closed: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def headrace_open(self, dtype: int, num_threads: int, uses_amx: bool) -> int:
        """With one thread, work runs only inside `headrace_finish`, while its pages can be fetched."""
        while self._closed:
            self._call("headrace_close", self._closed.pop())
        return self._call("headrace_open", dtype, 1, uses_amx)

    def headrace_close(self, context: int) -> None:
        """Put off, since the garbage collector may ask for it in the middle of a call."""
        self._closed.append(context)

    def _call(self, name: str, *arguments: Any) -> int:
        numbers = [_as_number(each) for each in arguments]
        with self._lock:
            os.write(
                self._process.stdin.fileno(), CALL.pack(name.encode(), *numbers, *[0] * (6 - len(numbers)))
            )
            result = self._serve_pages()
        result_type, _ = native.SIGNATURES.get(name.removeprefix("headrace_"), (ctypes.c_int32, ()))
        is_int32 = result_type is ctypes.c_int32 and name != "headrace_open"
        return ctypes.c_int32(result).value if is_int32 else result

    def _serve_pages(self) -> int:
        sent = {}
        while message := self._process.stdout.read(MESSAGE.size):
            kind, value = MESSAGE.unpack(message)
            if kind == RESULT:
                return value
            page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE_BYTES).from_address(value))
            if kind == WANTS_PAGE:
                sent[value] = page.tobytes()
                os.write(self._process.stdin.fileno(), sent[value])
            elif (returned := self._process.stdout.read(PAGE_BYTES)) != sent[value]:
                # Only what the call changed: Python's own objects share these pages.
                before, after = np.frombuffer(sent[value], np.uint8), np.frombuffer(returned, np.uint8)
                np.copyto(page, after, where=before != after)
        raise RuntimeError(f"The Arm process ended with status {self._process.wait()}.")


def _as_number(argument: Any) -> int:
    if isinstance(argument, ctypes.Structure):
        return ctypes.addressof(argument)
    if isinstance(argument, bytes):
        return ctypes.cast(argument, ctypes.c_void_p).value
    return int(argument or 0)
