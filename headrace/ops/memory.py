"""Host memory: how much a replica may count on, and how it takes and returns it."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return physical if limit == "max" else min(physical, int(limit))


def default_host_cache_bytes() -> int:
    return min(host_bytes() // 8, 4 << 30)


def map_huge_pages(size: int) -> mmap.mmap:
    """Zeroed private memory, whose pages are taken as they are touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only advice, and only Linux takes it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def release_free_memory() -> None:
    """glibc keeps the pages of freed tensors that lie between live ones, such as those of repacking."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
