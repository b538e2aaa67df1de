"""Reads the configuration and the list of weights of a Keras file, without importing Keras."""

import contextlib
import io
import json
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import attrs

from dagserve.backends.tensor_info import TensorInfo
from dagserve.errors import ModelError, import_extra

Suffix = Literal[".keras", ".h5", ".weights.h5"]
_NOT_WEIGHTS = {"optimizer", "optimizer_weights", "metrics"}


@attrs.frozen
class KerasFile:
    suffix: Suffix
    """The one that Keras expects for this content, as it goes by suffixes alone."""
    config: dict[str, Any] | None
    """`None` in a file of weights only."""
    metadata: dict[str, str]
    weights: dict[str, TensorInfo]


def read_keras(path: Path) -> KerasFile:
    h5py = import_extra("h5py", "keras", ModelError)
    try:
        if not path.is_dir() and h5py.is_hdf5(path):
            with path.open("rb") as raw, h5py.File(raw, "r") as file:
                return _read_hdf5(file)
        with _members(path) as members:
            config, metadata = (json.load(members[name]) for name in ("config.json", "metadata.json"))
            weights: dict[str, TensorInfo] = {}
            for name, member in members.items():
                if name.endswith(".weights.h5"):  # Several, where the weights are sharded.
                    with h5py.File(member, "r") as file:
                        weights |= _list_weights(file)
            return KerasFile(".keras", config, metadata, weights)
    except (OSError, KeyError, ValueError, RuntimeError, struct.error, zipfile.BadZipFile) as error:
        raise ModelError(
            f"{path.name} is a damaged or truncated Keras file ({error}); fetch or save it again"
        ) from error


def read_architecture(path: Path) -> dict[str, Any]:
    """Read what `model.to_json()` wrote."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(
            f"architecture= must be a JSON file from model.to_json(), but {path} is not: {error}"
        ) from error
    if not isinstance(config, dict) or not {"class_name", "config"} <= config.keys():
        raise ModelError(f"architecture= must be a JSON file from model.to_json(), but {path} describes no Keras model")
    return config


@contextlib.contextmanager
def _members(path: Path) -> Iterator[dict[str, Any]]:
    """Open each file of an archive, zipped or not."""
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            files = filter(Path.is_file, path.iterdir())
            yield {file.name: stack.enter_context(file.open("rb")) for file in files}
            return
        raw = stack.enter_context(path.open("rb"))
        archive = stack.enter_context(zipfile.ZipFile(raw))
        yield {
            info.filename: io.BytesIO(archive.read(info)) if info.compress_type else _StoredMember(raw, info)
            for info in archive.infolist()
        }


class _StoredMember(io.RawIOBase):
    """HDF5 jumps about in its file, and `zipfile` reads a member again from the start for each jump back."""

    def __init__(self, archive: io.BufferedReader, info: zipfile.ZipInfo) -> None:
        archive.seek(info.header_offset)
        name_size, extra_size = struct.unpack("<26xHH", archive.read(30))
        self._archive, self._start, self._size = archive, archive.tell() + name_size + extra_size, info.file_size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._archive.seek(self._start + self._position)
        count = self._archive.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


def _read_hdf5(file: Any) -> KerasFile:
    said = {key: file.attrs[key] for key in ("keras_version", "backend") if key in file.attrs}
    metadata = {key: value.decode() if isinstance(value, bytes) else str(value) for key, value in said.items()}
    config = json.loads(file.attrs["model_config"]) if "model_config" in file.attrs else None
    by_layer_name = "model_weights" in file or any(key.startswith("layer_names") for key in file.attrs)
    return KerasFile(".h5" if by_layer_name else ".weights.h5", config, metadata, _list_weights(file))


def _list_weights(file: Any) -> dict[str, TensorInfo]:
    weights = {}

    def visit(name: str, item: Any) -> None:
        if hasattr(item, "dtype") and _NOT_WEIGHTS.isdisjoint(name.split("/")):
            weights[name.removeprefix("model_weights/")] = TensorInfo(item.dtype.name, item.shape)

    file.visititems(visit)
    return weights
