"""Where versions are found: what any such place can do, and the one that is a local path."""

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.formats import SAVED_MODEL_NAMES
from dagserve.errors import ModelError
from dagserve.models.live.options import is_number
from dagserve.models.storage.files import FileSet


class Unavailable(ModelError):
    """The cause lies outside the model's files, so trying again may help though they stay the same."""


class Outage(Unavailable):
    """A remote source could not be reached, or its files not be stored."""


@attrs.frozen(order=True)
class Entry:
    """A numbered folder, or with neither name nor number the whole source."""

    rank: int = -1
    name: str = ""

    @property
    def number(self) -> int | None:
        return self.rank if self.name else None


@attrs.frozen
class Fetched:
    """An entry on this machine. `content` is equal for two only if their files are."""

    entry: Entry
    path: Path
    content: object


def entries_among(names: Iterable[tuple[str, bool]]) -> list[Entry]:
    """The versions in a folder, highest first, given each name in it and whether that is a folder."""
    listing = dict(names)
    if any(name in listing for name in SAVED_MODEL_NAMES):
        return [Entry()]
    numbered = [Entry(int(name), name) for name, is_folder in listing.items() if is_folder and is_number(name)]
    return sorted(numbered, reverse=True) or [Entry()]


def local_entries(path: Path, among: Callable[..., list[Entry]] = entries_among) -> list[Entry]:
    with contextlib.suppress(OSError), os.scandir(path) as found:
        return among(tuple([(each.name, each.is_dir()) for each in found]))
    return [Entry()]


def choose(entries: list[Entry], pinned: int | None) -> list[Entry]:
    """The entries that may serve, best first. One without a number may be an archive of numbered ones."""
    is_free = pinned is None or not entries[0].name
    chosen = entries if is_free else [entry for entry in entries if entry.rank == pinned]
    if not chosen:
        raise ModelError(f"there is no version {pinned}; the versions are {[each.rank for each in entries[:20]][::-1]}")
    if len(chosen) > 1 and chosen[0].rank == chosen[1].rank:
        best, twin = chosen[:2]
        raise ModelError(f"the folders {best.name} and {twin.name} are both version {best.rank}; remove one")
    return chosen


class Store(abc.ABC):
    """Used by one thread at a time."""

    label: str
    """The source, as messages name it."""

    @abc.abstractmethod
    def entries(self) -> list[Entry]:
        """Highest first, and never empty."""

    @abc.abstractmethod
    def stamp(self, entry: Entry) -> object:
        """Something cheap to get, which changes when the entry's files do."""

    def fingerprint(self, entry: Entry) -> object:
        """Like `stamp`, but it changes only when the files do."""
        return self.stamp(entry)

    @abc.abstractmethod
    def fetch(self, entry: Entry) -> Fetched: ...

    @abc.abstractmethod
    def is_intact(self, fetched: Fetched) -> bool:
        """Whether its path still holds what it held when it was fetched."""

    def remember(self, fetched: Fetched) -> None:  # noqa: B027
        """Note that `fetched` serves."""

    def stand_in(self, error: ModelError) -> Fetched:
        """A copy of what last served, if there is one and `error` is an outage. Otherwise raise `error`."""
        raise error

    def label_of(self, entry: Entry) -> str:
        return f"{self.label.rstrip('/')}/{entry.name}" if entry.name else self.label


class LocalStore(Store):
    """`companions` are files elsewhere that every version reads, such as a `checkpoint=`."""

    def __init__(self, path: Path, companions: Sequence[Path]) -> None:
        self.label = str(path)
        self._path, self._companions = path, companions
        self._among = functools.lru_cache(maxsize=1)(entries_among)  # A watcher mostly finds what it found before.

    def entries(self) -> list[Entry]:
        return local_entries(self._path, self._among)

    def stamp(self, entry: Entry) -> object:
        try:
            return [FileSet.of(path).stamps for path in (self._path / entry.name, *self._companions)]
        except OSError as error:
            raise Unavailable(f"cannot load {self.label_of(entry)}: {error}") from error

    def fetch(self, entry: Entry) -> Fetched:
        return Fetched(entry, self._path / entry.name, self.stamp(entry))

    def is_intact(self, fetched: Fetched) -> bool:
        return self.stamp(fetched.entry) == fetched.content


class ObjectStore(Store):
    """A live model, which has no files and so never another version."""

    def __init__(self, model: Any, label: str) -> None:
        self._model, self.label = model, label

    def entries(self) -> list[Entry]:
        return [Entry()]

    def stamp(self, entry: Entry) -> object:
        return None

    def fetch(self, entry: Entry) -> Fetched:
        return Fetched(entry, self._model, self.label)

    def is_intact(self, fetched: Fetched) -> bool:
        return True
