"""A URL as a store of versions, each mirrored into the cache before it loads."""

import functools
import hashlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dagserve.errors import ModelError, logger
from dagserve.models.live.downloads.file_system import FileSystem, RemoteFile
from dagserve.models.live.downloads.mirror import Mirror
from dagserve.models.live.downloads.urls import Url
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.stores import Entry, Fetched, Outage, Store, Unavailable, entries_among
from dagserve.models.storage.files import inside, is_hidden
from dagserve.models.storage.locations import cache_folder

T = TypeVar("T")

_BLIND_SECONDS = 300  # How often a watcher downloads a file of which the server gives neither date nor tag.
_TRY_LATER = (408, 429)


class RemoteStore(Store):
    def __init__(self, url: Url, live: LiveOptions, stopping: threading.Event) -> None:
        self._url, self._live, self._stopping = url, live, stopping
        self.label = self._url.shown
        self._mirror = Mirror(cache_folder() / "remote" / self._url.identity(live.storage_options))
        self._file_name = "model" if is_hidden(self._url.name) or "/" in self._url.name else self._url.name
        self._is_folder = False

    def entries(self) -> list[Entry]:
        return self._guarded(self._list_entries, "")

    def stamp(self, entry: Entry) -> object:
        files = self._guarded(lambda: self._files(entry), f"cannot load {self.label_of(entry)}: ")
        return files, None if all(file.validators for file in files.values()) else time.monotonic() // _BLIND_SECONDS

    def fingerprint(self, entry: Entry) -> object:
        return self._guarded(lambda: _facts(self._files(entry)), f"cannot load {self.label_of(entry)}: ")

    def fetch(self, entry: Entry) -> Fetched:
        return self._guarded(lambda: self._fetch(entry), f"cannot load {self.label_of(entry)}: ")

    def is_intact(self, fetched: Fetched) -> bool:
        return fetched.path.exists()

    def remember(self, fetched: Fetched) -> None:
        try:
            self._mirror.write_note(self._serving_note, fetched)
        except OSError as error:
            logger.warning("the cache cannot note which version of %s serves: %s", self.label, error)

    def stand_in(self, error: ModelError) -> Fetched:
        if not isinstance(error, Outage) and not isinstance(error.__cause__, Outage):
            raise error
        pinned = self._live.pinned
        for note in [self._serving_note, *(() if pinned is None else self._mirror.notes("served"))]:
            fetched = self._mirror.read_note(note)
            if fetched is not None and (pinned is None or fetched.entry.number in (None, pinned)):
                return fetched
        raise error

    @property
    def _serving_note(self) -> str:
        return "served" if self._live.pinned is None else f"served-{self._live.pinned}"

    @functools.cached_property
    def _remote(self) -> FileSystem:
        return FileSystem(self._url, self._live.storage_options)

    def _list_entries(self) -> list[Entry]:
        remote = self._remote
        remote.forget()
        self._is_folder = remote.is_folder(remote.root)
        children = remote.children(remote.root) if self._is_folder else {}
        return entries_among((name, info["type"] == "directory") for name, info in children.items())

    def _files(self, entry: Entry) -> dict[str, RemoteFile]:
        remote = self._remote
        if not self._is_folder:
            return {self._file_name: remote.file(remote.root)}
        return remote.files_below(remote.child(remote.root, entry.name) if entry.name else remote.root)

    def _fetch(self, entry: Entry) -> Fetched:
        files = self._files(entry)
        if not files:
            raise ModelError("it is an empty folder, or a web page that links to no files below it")
        note = "listed-" + hashlib.sha256(repr((entry, _facts(files))).encode()).hexdigest()[:32]
        is_sure = all(file.is_sure for file in files.values())
        if is_sure and (known := self._mirror.read_note(note)):
            return known
        with self._mirror.staging() as staged:
            self._download(files, staged)
            self._remote.forget()
            if _facts(self._files(entry)) != _facts(files):
                raise Unavailable("its files changed while they were being downloaded")
            fetched = self._mirror.publish(staged, entry, "." if self._is_folder else self._file_name)
        # An exit clears temporary folders while a watcher may still download. A noted copy is trusted for good.
        if self._is_folder and not all(inside(fetched.path, name).is_file() for name in files):
            raise Unavailable("some of its files were removed from the cache while it was being downloaded")
        if is_sure:
            self._mirror.write_note(note, fetched)
        return fetched

    def _download(self, files: dict[str, RemoteFile], folder: Path) -> None:
        done = 0

        def check(more: int) -> None:
            if self._stopping.is_set():
                raise Unavailable("the model was closed")
            if done + more > self._live.max_bytes:
                raise ModelError(f"it is larger than max_bytes={self._live.max_bytes}")

        check(sum(file.size or 0 for file in files.values()))
        for name, file in files.items():
            target = inside(folder, name)
            self._remote.download(file, target, check)
            size = target.stat().st_size
            if file.size not in (None, size):
                raise Unavailable(f"{name} came with {size} bytes, not the {file.size} that were listed")
            check(size)
            done += size

    def _guarded(self, action: Callable[[], T], failure: str) -> T:
        """The error that leaves here has no credentials in it, and no other error behind it that might."""
        try:
            return action()
        except Exception as error:
            kind, reason = _explain(error)
        raise kind(failure + self._url.redact(reason, self._live.storage_options))


def _facts(files: dict[str, RemoteFile]) -> list[object]:
    return [(name, file.size, file.validators) for name, file in files.items()]


def _explain(error: Exception) -> tuple[type[ModelError], str]:
    """A remote that answers "no" is not down, so its copy in the cache must not stand in for it."""
    if isinstance(error, ModelError):
        return type(error), str(error)
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return Unavailable, "there is no such file or folder"
    reason = f"{type(error).__name__}: {error}"
    is_denied = isinstance(status, int) and 400 <= status < 500 and status not in _TRY_LATER
    return Unavailable if is_denied or isinstance(error, PermissionError) else Outage, reason
