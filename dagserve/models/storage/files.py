"""Which files make up a model, whether they have changed, and packing them into one stream."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Protocol, TypeAlias

import attrs

from dagserve.backends.formats import SAVED_MODEL_NAMES, Format, checkpoint_prefix, recognise
from dagserve.errors import ModelError

MAX_FILES = 100_000
BLOCK_BYTES = 2**23
_LENGTH = struct.Struct("<I")

FileStamp: TypeAlias = tuple[int, int, int, int]
"""Size first. The rest tells a file from its successor, even one that was given the same modification time."""


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | memoryview:
        """Up to `size` bytes, and none only at the end."""


@attrs.frozen
class FileSet:
    """The files of the model `root / entry`, by their names below `root`. Equal sets have equal content."""

    root: Path
    entry: str
    stamps: dict[str, FileStamp]

    @classmethod
    def of(cls, source: Path) -> "FileSet":
        """A folder's files, or a file and those that go with it. Hidden ones do not count."""
        if source.is_dir():
            return cls(source, ".", _walk(str(source)))
        folder, name = source.parent, source.name
        if name in SAVED_MODEL_NAMES:
            return cls(folder, name, _walk(str(folder)))
        stamps = _stamps(folder, [name])
        if not stamps or source.suffix in (".meta", ".index") or ".data-" in name or name == "checkpoint":
            names = _checkpoint_names(source)
        else:
            names = _external_weights(source, stamps[name])
        return cls(folder, name, stamps | _stamps(folder, names))

    @property
    def size(self) -> int:
        return sum(stamp[0] for stamp in self.stamps.values())

    def pack(self, write: Callable[[bytes], object]) -> None:
        """Write the length of a table of contents, that table, and each file's bytes."""
        sizes = {name: stamp[0] for name, stamp in sorted(self.stamps.items())}
        table = json.dumps({"entry": self.entry, "files": list(sizes.items())}).encode()
        write(_LENGTH.pack(len(table)) + table)
        for name, size in sizes.items():
            with (self.root / name).open("rb") as file:
                for block in _blocks(file, size):
                    write(bytes(block))
        if self != FileSet.of(self.root / self.entry):
            raise ModelError("its files changed while they were being read")


def unpack(stream: Readable, root: Path, create: Callable[[Path], IO[bytes]]) -> Path:
    """Undo `FileSet.pack`, and give the path of the model."""
    (length,) = _LENGTH.unpack(_exactly(stream, _LENGTH.size))
    table = json.loads(_exactly(stream, length))
    for name, size in table["files"]:
        with create(inside(root, name)) as file:
            for block in _blocks(stream, size):
                file.write(block)
    if stream.read(1):
        raise ModelError("there is data after its last file")
    return inside(root, table["entry"])


def create_file(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


def inside(root: Path, name: str) -> Path:
    """The place for a file whose name someone else chose."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise ModelError(f"it holds {name!r}, which lies outside its own folder")
    return root / relative


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checkpoint_files(prefix: Path) -> list[Path]:
    """Those that hold its weights."""
    patterns = (glob.escape(prefix.name) + ending for ending in ("", ".index", ".data-*"))
    return [path for pattern in patterns for path in sorted(prefix.parent.glob(pattern)) if path.is_file()]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _blocks(stream: Readable, size: int) -> Iterator[bytes | memoryview]:
    while size > 0:
        block = stream.read(min(size, BLOCK_BYTES))
        if not block:
            raise ModelError("it ends too soon")
        size -= len(block)
        yield block


def _exactly(stream: Readable, size: int) -> bytes:
    return b"".join(map(bytes, _blocks(stream, size)))


def _stamp(status: os.stat_result) -> FileStamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _stamps(folder: Path, names: list[str]) -> dict[str, FileStamp]:
    stamps = {}
    for name in names:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(folder / name)).st_mode):
                stamps[name] = _stamp(status)
    return stamps


def _walk(root: str) -> dict[str, FileStamp]:
    """Links are followed, but not in circles. What vanishes or cannot be read is for the loader to miss."""
    stamps: dict[str, FileStamp] = {}
    folders: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    for prefix, parents in folders:
        if len(stamps) + len(folders) > MAX_FILES:
            raise ModelError(f"the folder holds over {MAX_FILES} files; name the model's own file or folder")
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{root}/{prefix}"):
                with contextlib.suppress(OSError):
                    if is_hidden(name):
                        continue
                    status = os.stat(f"{root}/{prefix}{name}")
                    if stat.S_ISREG(status.st_mode):
                        stamps[prefix + name] = _stamp(status)
                    elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in parents:
                        folders.append((f"{prefix}{name}/", (*parents, identity)))
    return stamps


def _checkpoint_names(source: Path) -> list[str]:
    try:
        prefix = checkpoint_prefix(source)
    except (ModelError, OSError, ValueError):
        return []
    return [f"{prefix.name}.meta", *(path.name for path in checkpoint_files(prefix))]


@functools.lru_cache(maxsize=256)  # A watcher asks at every look.
def _external_weights(path: Path, stamp: FileStamp) -> list[str]:
    with contextlib.suppress(ModelError, OSError, ValueError), path.open("rb") as file:
        if file.read(1) == b"\x08" and recognise(path).format is Format.ONNX:
            from dagserve.backends.onnx.file import read_onnx

            names = read_onnx(path).external_files
            return [inside(Path(), name).as_posix() for name in names]
    return []
