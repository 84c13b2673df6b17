"""The versions of a model's weights that a runner holds. One is active at a time, and all share the cache."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from headrace.engine.loader import Loader
from headrace.engine.residence import Residence
from headrace.ops.interface import Passes
from headrace.protocol.errors import StartupError


class Weights:
    """Each version has a key. `use` gets the passes that are to run, whenever those change."""

    def __init__(
        self,
        key: str,
        residence: Residence,
        use: Callable[[Passes | None], None],
        agree: Callable[[int], int],
        tell_ranks: Callable[..., None],
    ) -> None:
        self.active: str | None = key
        self._held: dict[str, Any] = {key: residence.first}
        self._residence, self._use, self._tell_ranks = residence, use, tell_ranks
        self._agree, self._loader = agree, Loader("weights", agree)

    def __contains__(self, key: str) -> bool:
        return key in self._held

    def start_reading(self, key: str, folder: Path) -> Future[Any]:
        self._tell_ranks("weights.start_reading", key, folder)
        return self._loader.start(key, partial(self._residence.read, folder))

    def finish_reading(self, key: str) -> StartupError | None:
        self._tell_ranks("weights.finish_reading", key)
        version = self._loader.finish(key)
        if isinstance(version, StartupError):
            return version
        self._held[key] = version
        return None

    def activate(self, key: str) -> None:
        """For the steps that are launched from now on."""
        self._tell_ranks("weights.activate", key)
        passes = self._residence.activate(self._held[key])
        self.active = key
        if passes:
            self._use(passes)

    def drop(self, key: str) -> None:
        self._tell_ranks("weights.drop", key)
        self._residence.drop(self._held.pop(key))
        if self.active == key:
            self.active = None

    def sleep(self) -> None:
        """Frees the device. The versions stay in the host's memory, and the cache and adapters are lost."""
        self.active = None
        self._use(None)  # first, so that no copy of blocks reaches a rank that sleeps
        self._tell_ranks("weights.sleep")
        self._residence.sleep()

    def wake(self) -> None:
        """No version is active yet."""
        self._tell_ranks("weights.wake")
        self._use(self._residence.wake())
        self._agree(0)  # no block may be copied until every rank has its cache
