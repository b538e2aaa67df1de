"""The local copies of one remote source. They appear by renaming and never change, so processes share them freely."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dagserve.models.live.stores import Entry, Fetched
from dagserve.models.storage.files import FileSet, digest
from dagserve.models.storage.locations import IN_USE_SECONDS, age, temporary_folder

_KEPT_COPIES = 4
_ABANDONED_SECONDS = 24 * 3600


class Mirror:
    """`copies/<digest>` holds files, and each `notes/<name>` points to one copy."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._copies, self._notes = folder, folder / "copies", folder / "notes"

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The source may be private.
        with temporary_folder(".", self._folder) as staging:
            yield staging / "new"

    def publish(self, staged: Path, entry: Entry, name: str) -> Fetched:
        """Keep a staged folder, in which the model is `name`."""
        content = _folder_digest(staged)
        copy = self._copies / content
        self._copies.mkdir(exist_ok=True)
        if copy.exists() and _folder_digest(copy) != content:
            self._remove(copy)
        try:
            staged.rename(copy)
        except OSError:
            if not copy.is_dir():  # Or else another process has been quicker.
                raise
        os.utime(copy)
        self._prune()
        return Fetched(entry, copy / name, content)

    def write_note(self, name: str, fetched: Fetched) -> None:
        copy = self._copies / str(fetched.content)
        model = fetched.path.relative_to(copy).as_posix()
        note = {"entry": [fetched.entry.rank, fetched.entry.name], "copy": copy.name, "model": model}
        with self.staging() as staged:
            staged.write_text(json.dumps(note), encoding="ascii")
            self._notes.mkdir(exist_ok=True)
            staged.replace(self._notes / name)

    def read_note(self, name: str) -> Fetched | None:
        """A note or a copy that is missing or damaged is a miss."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            note = json.loads((self._notes / name).read_bytes())
            copy = self._copies / note["copy"]
            if _folder_digest(copy) == note["copy"]:
                with contextlib.suppress(OSError):  # A cache that cannot be written is still good to read.
                    os.utime(copy)
                return Fetched(Entry(*note["entry"]), copy / note["model"], note["copy"])
        return None

    def notes(self, prefix: str) -> list[str]:
        return sorted(path.name for path in self._notes.glob(f"{prefix}*"))

    def _prune(self) -> None:
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            pointed_to = {note: _copy_named_in(note) for note in self._notes.glob("*")}
            serving = {copy for note, copy in pointed_to.items() if note.name.startswith("served")}
            for copy in sorted(self._copies.iterdir(), key=age)[_KEPT_COPIES:]:
                if copy.name not in serving and age(copy) > IN_USE_SECONDS:
                    self._remove(copy)
            for note, name in pointed_to.items():
                if not (self._copies / name).exists():
                    note.unlink()
            for staging in self._folder.glob(".*"):
                if age(staging) > _ABANDONED_SECONDS:
                    shutil.rmtree(staging)

    def _remove(self, copy: Path) -> None:
        with self.staging() as doomed, contextlib.suppress(FileNotFoundError):
            copy.rename(doomed)


def _copy_named_in(note: Path) -> str:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(note.read_bytes())["copy"])
    return "none"


def _folder_digest(folder: Path) -> str:
    digests = {name: digest(folder / name) for name in sorted(FileSet.of(folder).stamps)}
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]
