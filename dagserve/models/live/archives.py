"""Unpacks tar and zip archives, within a folder and within a limit."""

import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

from dagserve.errors import ModelError
from dagserve.models.storage.files import BLOCK_BYTES, MAX_FILES, create_file, inside

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Trained weights hardly compress, so a large archive that grows this much is no model.
_MAX_GROWTH = 100
_ALWAYS_ALLOWED_BYTES = 2**30
_ZIP = b"PK\x03\x04"
_TAR = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", re.S)

Member: TypeAlias = tuple[str, int, Callable[[], IO[bytes] | None] | None]
"""A name, a size, and how to open it unless it is a folder."""


def is_archive(path: Path) -> bool:
    """Whether a file is an archive of other files, and not a model that happens to be a zip."""
    head = _head(path)
    if not head.startswith(_ZIP):
        return _TAR.match(head) is not None
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
    except zipfile.BadZipFile:
        return False
    return not {"config.json", "metadata.json"} <= names and not any(name.endswith("data.pkl") for name in names)


def extract(path: Path, folder: Path, max_bytes: int) -> None:
    limit = min(max_bytes, max(_ALWAYS_ALLOWED_BYTES, _MAX_GROWTH * path.stat().st_size))
    members = _zip_members(path) if _head(path).startswith(_ZIP) else _tar_members(path)
    total = 0
    try:
        for count, (name, size, open_member) in enumerate(members, 1):
            target = inside(folder, name)
            total += size  # Neither library reads more of a member than it declares.
            if total > limit or count > MAX_FILES:
                raise ModelError(f"the archive expands past its limit of {limit} bytes or {MAX_FILES} files")
            if open_member is not None and (member := open_member()) is not None:
                with member, create_file(target) as file:
                    shutil.copyfileobj(member, file, BLOCK_BYTES)
    except Exception as error:  # Each compression has errors of its own.
        if isinstance(error, ModelError) or getattr(error, "errno", None):
            raise
        raise ModelError(f"{path.name} is a damaged or truncated archive: {error}") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _zip_members(path: Path) -> Iterator[Member]:
    import stat
    import zipfile

    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if stat.S_ISLNK(info.external_attr >> 16):
                raise _not_a_file(info.filename)
            yield info.filename, info.file_size, None if info.is_dir() else partial(archive.open, info)


def _tar_members(path: Path) -> Iterator[Member]:
    import tarfile

    with tarfile.open(path) as archive:
        for info in archive:
            if not (info.isfile() or info.isdir()) or info.size < 0:
                raise _not_a_file(info.name)
            yield info.name, info.size, None if info.isdir() else partial(archive.extractfile, info)
        # A compressed stream is checked only at its end, and a tar that was cut between two files has no padding.
        padding = archive.fileobj.read(2**24) if archive.fileobj else b""
        if not padding or padding.strip(b"\0"):
            raise EOFError("it does not end as a tar does")


def _not_a_file(name: str) -> ModelError:
    return ModelError(f"the archive holds {name!r}, a link or a device; only files and folders are unpacked")
