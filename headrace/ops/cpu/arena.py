"""Memory for weights, caches and activations: zeroed, on huge pages, and touched only when used."""

import ctypes
import mmap

import torch

from headrace.ops.memory import map_huge_pages

_CHUNK_BYTES = 256 << 20


class Arena:
    """Hands out addresses that stay valid for as long as it lives."""

    def __init__(self) -> None:
        self._chunks: list[mmap.mmap] = []
        self._used = 0

    def allocate(self, size: int) -> int:
        chunk, offset = self._reserve(size)
        return ctypes.addressof(ctypes.c_char.from_buffer(chunk, offset))

    def floats(self, *shape: int) -> torch.Tensor:
        return self.tensor(torch.float32, *shape)

    def tensor(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        count = torch.Size(shape).numel()
        chunk, offset = self._reserve(dtype.itemsize * count)
        return torch.frombuffer(chunk, dtype=dtype, count=count, offset=offset).view(shape)

    def view(self, address: int, size: int) -> torch.Tensor:
        """Bytes that it has handed out."""
        for chunk in self._chunks:
            whole = torch.frombuffer(chunk, dtype=torch.uint8)
            if 0 <= (offset := address - whole.data_ptr()) < len(chunk):
                return whole[offset : offset + size]
        raise ValueError("The address is not in this arena.")

    def release(self) -> None:
        """Gives the pages back to the system. The addresses stay valid, and their content is lost."""
        for chunk in self._chunks:
            chunk.madvise(mmap.MADV_DONTNEED)

    def _reserve(self, size: int) -> tuple[mmap.mmap, int]:
        size = -(-size // 64) * 64
        if not self._chunks or self._used + size > len(self._chunks[-1]):
            self._chunks.append(map_huge_pages(max(size, _CHUNK_BYTES)))
            self._used = 0
        self._used += size
        return self._chunks[-1], self._used - size
