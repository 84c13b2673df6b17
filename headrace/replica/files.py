"""Gets a replica the files of an adapter or of some weights: where they were loaded from, or else a copy."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from headrace.protocol.errors import StartupError
from headrace.protocol.registry import Files

# Writes the object store's copy into a folder. Raises StartupError if there is none.
Fetch = Callable[[Files, Path], Awaitable[None]]


@asynccontextmanager
async def temporary_folder() -> AsyncIterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="headrace-files-"))
    try:
        yield folder
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


@asynccontextmanager
async def opened(files: Files, fetch: Fetch) -> AsyncIterator[Path]:
    """A folder that has them."""
    if await asyncio.to_thread(files.are_on_disk):
        yield Path(files.folder)
        if not await asyncio.to_thread(files.are_on_disk):
            raise StartupError(f"The files in {files.folder} changed while they were read.")
        return
    async with temporary_folder() as folder:
        await fetch(files, folder)
        yield folder
