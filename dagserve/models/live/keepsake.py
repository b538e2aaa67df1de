"""A private copy of a model whose own files will be written over, for `rollback`."""

import contextlib
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from dagserve.models.storage.files import FileSet, create_file, unpack
from dagserve.models.storage.locations import temporary_folder


class Keepsake:
    """The copy has no name, so it goes when this does, or the process. A sealed model stays sealed in it."""

    def __init__(self, files: FileSet) -> None:
        self._file = tempfile.TemporaryFile(prefix="dagserve-")  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close).atexit = False  # A reload may still be writing at exit.
        files.pack(self._file.write)
        self._file.flush()

    @contextlib.contextmanager
    def restored(self) -> Iterator[Path]:
        with temporary_folder() as folder:
            self._file.seek(0)
            yield unpack(self._file, folder, create_file)
