"""Keeps the conversions that `backend=` makes, found by the content of their source."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dagserve.backends.converters.to_tensorflow import saved_model_files
from dagserve.backends.formats import Format, ModelFile, checkpoint_prefix
from dagserve.backends.onnx.file import read_onnx
from dagserve.errors import ModelError, logger
from dagserve.models import opening
from dagserve.models.conversion.checked import convert_file
from dagserve.models.conversion.result import Conversion
from dagserve.models.options import ModelOptions
from dagserve.models.storage.files import FileSet, checkpoint_files, digest
from dagserve.models.storage.in_memory import is_secret
from dagserve.models.storage.locations import IN_USE_SECONDS, age, cache_folder, temporary_folder

_LAYOUT = 1  # Raise it when the same source and options should give another result than before.
_RECORD = "conversion.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_MAX_BYTES = 16 * 2**30


@contextlib.contextmanager
def converted(file: ModelFile | None, options: ModelOptions, suffix: str) -> Iterator[Conversion]:
    """Give the model in the format of `suffix`, converting it only if the cache lacks it."""
    key = None if file is None or is_secret() or opening.depends_on_host(file, options) else _key(file, options, suffix)
    if key is not None and (found := _read(cache_folder() / key)):
        yield found
        return
    logger.info("converting %s to %s", options.label, suffix)
    with temporary_folder() as folder:
        result = convert_file(file, options, folder / f"model{suffix}")
        if file is not None and key is not None:
            if key != _key(file, options, suffix):
                raise ModelError("its files changed while it was being converted")
            try:
                _write(cache_folder() / key, result)
            except OSError as error:
                logger.warning("%s will be converted again, as the cache cannot keep it: %s", options.label, error)
            _evict(cache_folder())
        yield result


def _read(entry: Path) -> Conversion | None:
    """An entry that is missing or damaged in any way is a miss."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        with contextlib.suppress(OSError):  # A cache that cannot be written is still good to read.
            os.utime(entry)
        record = json.loads((entry / _RECORD).read_bytes())
        result = Conversion(**record["conversion"])
        if digest(entry / result.target) == record["sha256"]:
            return attrs.evolve(result, target=entry / result.target)
    return None


def _write(entry: Path, result: Conversion) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with temporary_folder(".", entry.parent) as staging:
        staged = staging / "entry"
        staged.mkdir(mode=0o700)  # The source may be readable by its owner alone.
        shutil.copyfile(result.target, staged / result.target.name)
        conversion = attrs.asdict(result) | {"target": result.target.name}
        record = {"conversion": conversion, "sha256": digest(result.target)}
        (staged / _RECORD).write_text(json.dumps(record, default=str), encoding="ascii")
        if _read(entry) is None:  # Or another process has been quicker.
            shutil.rmtree(entry, ignore_errors=True)
            staged.rename(entry)


def _evict(folder: Path) -> None:
    """Remove the entries that were used longest ago, as far as they take the cache past its limit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        entries = [each for each in folder.iterdir() if _ENTRY_NAME.fullmatch(each.name) and (each / _RECORD).exists()]
        total = 0
        for entry in sorted(entries, key=age):
            total += FileSet.of(entry).size
            if total > _MAX_BYTES and age(entry) > IN_USE_SECONDS:
                with temporary_folder(".", folder) as doomed:  # So that no reader finds half of it.
                    entry.rename(doomed / entry.name)


def _key(file: ModelFile, options: ModelOptions, suffix: str) -> str:
    chosen = ("signature", "tags", "inputs", "outputs", "precision", "shapes", "tolerance", "dequantize", "trusted")
    facts = [
        _LAYOUT,
        suffix,
        [getattr(options, name) for name in chosen],
        [digest(path) for path in _files_read(file, options)],
        [_sample_facts(sample, with_values=options.precision == "int8") for sample in options.examples],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _sample_facts(sample: Any, *, with_values: bool) -> Any:
    """A sample shapes the result by its ranks and channels, and by its values only when they set 8-bit ranges."""
    if isinstance(sample, Mapping):
        return {name: _sample_facts(value, with_values=with_values) for name, value in sorted(sample.items())}
    array = np.asarray(sample)
    if not with_values:
        return [array.ndim, array.shape[3:4]]
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return [array.dtype.str, array.shape, hashlib.sha256(content).hexdigest()]


def _files_read(file: ModelFile, options: ModelOptions) -> list[Path]:
    if file.format is Format.SAVED_MODEL:
        paths = saved_model_files(file)
    elif file.format is Format.CHECKPOINT or opening.is_checkpoint_of_keras(file):
        paths = [file.path, *checkpoint_files(file.path.with_suffix(""))]
    elif file.format is Format.ONNX:
        paths = [file.path, *read_onnx(file.path).external_paths(file.path).values()]
    else:
        paths = list(filter(Path.is_file, [file.path, *sorted(file.path.rglob("*"))]))
    if options.checkpoint is not None:
        paths += checkpoint_files(checkpoint_prefix(options.checkpoint))
    if isinstance(options.architecture, Path):
        paths.append(options.architecture)
    return [*paths, *options.op_libraries]
