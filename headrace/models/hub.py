"""One commit of a Hub repository, fetched into the Hub's cache by file name. It needs no file listing."""

import errno
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from headrace.models.retrying import DownloadError
from headrace.protocol.errors import StartupError

logger = logging.getLogger(__name__)

_PARALLEL_DOWNLOADS = 8


class Snapshot:
    """A branch or tag that is in the cache stays at its cached commit.

    The repository must have one of the files in `first`. A cache that has one of those in `last` counts
    as complete while the Hub cannot be asked, so fetch them after the rest.
    """

    def __init__(self, repo: str, revision: str | None, first: Sequence[str], last: Sequence[str]) -> None:
        self._repo, self._revision, self._last = repo, revision, last
        with self._explaining():
            self._known_file = self._find_cached(first) or self._download_one(first)
        self.folder = self._known_file.parent
        self._commit = self.folder.name

    def fetch_optional(self, names: Iterable[str]) -> None:
        """Afterwards, the folder has those that the commit has."""
        wanted = [name for name in names if not (self._is_cached(name) or self._is_absent(name))]
        if not wanted:
            return
        # Other programs leave no record of the files that they never asked for.
        if self._outage and self._listing is None and any(map(self._is_cached, self._last)):
            logger.warning(
                "The Hub cannot be asked whether %s has %s. Using the cached files only.",
                self._repo,
                ", ".join(wanted),
            )
            return
        self._download_all(wanted, is_optional=True)

    def fetch_required(self, names: Iterable[str]) -> None:
        """One that the commit lacks is left for the caller to name, and is asked for again next time."""
        if wanted := [name for name in names if not self._is_cached(name)]:
            self._download_all(wanted, is_optional=False)

    def _find_cached(self, names: Sequence[str]) -> Path | None:
        paths = (try_to_load_from_cache(self._repo, name, revision=self._revision) for name in names)
        return next((Path(path) for path in paths if isinstance(path, str)), None)

    def _download_one(self, names: Sequence[str]) -> Path:
        """The download tells the cache which commit the revision names."""
        for name in names:
            try:
                self._ping(name, self._revision)
            except HfHubHTTPError as error:
                if not _says_absent(error):
                    raise
            else:
                return Path(hf_hub_download(self._repo, name, revision=self._revision, tqdm_class=_Bar))
        raise FileNotFoundError("no such model or revision, or one with no config.json and no tokenizer.")

    def _ping(self, name: str, revision: str | None) -> None:
        """Fails at once, where a download would retry for half a minute."""
        get_hf_file_metadata(hf_hub_url(self._repo, name, revision=revision))

    @cached_property
    def _outage(self) -> Exception | None:
        """Why the Hub does not serve this commit now. If it does, its 404 can only be about one file."""
        try:
            self._ping(self._known_file.name, self._commit)
        except Exception as error:
            return error
        return None

    @cached_property
    def _listing(self) -> set[str] | None:
        """All the commit's files, where `snapshot_download` has left their names in the cache."""
        try:
            return {file.path for file in get_cached_repo_tree(self._repo, revision=self._commit)}
        except CachedRepoTreeNotFoundError:
            return None

    def _is_cached(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _is_absent(self, name: str) -> bool:
        return name not in self._listing if self._listing else self._absence_mark(name).is_file()

    def _absence_mark(self, name: str) -> Path:
        """Where the Hub's client records that the commit has no such file."""
        return self.folder.parents[1] / ".no_exist" / self._commit / name

    def _download_all(self, names: list[str], is_optional: bool) -> None:
        if self._outage:
            with self._explaining(names[0]):
                raise self._outage
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(lambda name: self._download(name, is_optional), names))

    def _download(self, name: str, is_optional: bool) -> None:
        with self._explaining(name):
            try:
                hf_hub_download(self._repo, name, revision=self._commit, tqdm_class=_Bar)
            except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
                if not _says_absent(_reason(error)):
                    raise
                if is_optional:  # the client itself does not record a mirror's 404
                    with suppress(OSError):  # the cache may be read-only
                        self._absence_mark(name).parent.mkdir(parents=True, exist_ok=True)
                        self._absence_mark(name).touch()

    @contextmanager
    def _explaining(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client raises OS, HTTP and validation errors alike
            kind = DownloadError if _may_pass(_reason(error)) else StartupError
            raise kind(self._explain(_reason(error), file)) from None

    def _explain(self, error: BaseException, file: str | None) -> str:
        model = f"Model {self._repo!r}"
        if isinstance(error, GatedRepoError):
            return f"{model} is gated: accept its terms on the Hub and set HF_TOKEN."
        if isinstance(error, RevisionNotFoundError) and file:
            return (
                f"{model} is cached in part, at a commit that the Hub no longer has. "
                f"Run `hf download {self._repo} config.json --revision {self._revision or 'main'}`."
            )
        if isinstance(error, RevisionNotFoundError):
            return f"{model} has no branch, tag or commit {self._revision or 'main'!r}."
        if self._revision:
            model += f" at revision {self._revision!r}"
        fault = f"has no {file} in the cache" if file else "is not a folder"
        if constants.is_offline_mode():
            return f"{model} {fault}, and HF_HUB_OFFLINE forbids a download."
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        return f"{model} {fault}, and {constants.ENDPOINT} did not provide it: {cause}"


def check_may_be_id(source: str) -> None:
    """For a `source` that is no folder, so that a mistyped path is not sent to the Hub."""
    if source.count("/") != 1 or source.startswith(("/", ".", "~")) or Path(source).parent.is_dir():
        raise StartupError(f"There is no folder {source:.500}.")


def _reason(error: Exception) -> BaseException:
    """The client reports most failed requests as a file that is not in the cache."""
    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _may_pass(error: BaseException) -> bool:
    """Anything but a clear no from the Hub, a bad name, or a cache that cannot be written."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code >= 500 or error.response.status_code in (408, 425, 429)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return False
    lasting = ValueError, FileNotFoundError, NotADirectoryError, PermissionError
    return not (constants.is_offline_mode() or isinstance(error, lasting))


def _says_absent(error: BaseException) -> bool:
    """The Hub says what it did not find. A mirror may send a bare 404."""
    is_bare_404 = type(error) is HfHubHTTPError and error.response.status_code == 404
    return is_bare_404 or isinstance(error, RemoteEntryNotFoundError)


class _Bar(tqdm):
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": None, "leave": False, "delay": 1})
