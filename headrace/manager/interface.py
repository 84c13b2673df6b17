"""What the manager needs of Ray."""

from collections.abc import Collection
from typing import Any, Protocol

from headrace.protocol.registry import Files
from headrace.settings import Settings


class Depot(Protocol):
    """Keeps copies of files in the object store, for replicas that cannot read them where they were."""

    def copy(self, files: Files) -> None:
        """Starts to, unless it has them or they are too large."""

    async def await_copy(self, files: Files) -> None: ...

    def open_upload(self) -> str: ...

    async def add_piece(self, upload: str, shard: int, offset: int, piece: Any) -> None: ...

    def close_upload(self, upload: str, sizes: list[int]) -> Files: ...

    def keep_only(self, keys: Collection[str]) -> None:
        """And the uploads that are under way."""


class Replicas(Protocol):
    """Of each model, by its key."""

    async def await_one(self, model: str) -> None:
        """It starts one if the model has scaled to zero."""

    async def follow(self, model: str) -> list[str | None]:
        """Has each follow the registry now. For each that answered: why it cannot, or None."""

    async def check_adapter(self, model: str, files: Files) -> None:
        """Raises StartupError unless it fits the model."""

    async def start(self, model: str, settings: Settings, is_configured: bool) -> None:
        """Returns once they serve. Raises StartupError."""

    async def stop(self, model: str) -> None: ...

    async def stop_all_but(self, models: Collection[str]) -> None: ...

    async def locate(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Checks a model's files, and gives its entry with no relative path."""
