"""`ds.convert`: a conversion that appears whole or not at all, and destroys nothing unasked."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.converters.to_tensorflow import SAVED_MODEL_FOLDERS
from dagserve.backends.formats import SAVED_MODEL_NAMES, ModelFile
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.conversion.checked import convert_file
from dagserve.models.conversion.result import Conversion
from dagserve.models.conversion.writers import SUFFIXES
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.versions import best_candidate
from dagserve.models.options import ModelOptions, Source, explained
from dagserve.models.storage.locations import absolute, temporary_folder
from dagserve.models.storage.sealing import Key, encrypt, is_sealed

_SAVED_MODEL_PARTS = {*SAVED_MODEL_NAMES, "fingerprint.pb", "keras_metadata.pb", *SAVED_MODEL_FOLDERS}


def convert(
    source: Source,
    target: str | os.PathLike[str],
    *,
    samples: Any = None,
    precision: str | None = None,
    overwrite: bool = False,
    **load: Any,
) -> Conversion:
    """Convert a model by `target`'s suffix: .pb, .pbtxt, .onnx, .tflite, .plan, or none for a SavedModel.

    The result is loaded and compared with the source before it appears: on `samples` (a dict of inputs by name, or a
    list of them), or else on made-up inputs. `precision` is "fp32", "fp16", or "int8", which needs `samples`. The other
    arguments are those of `ds.Model`. The result of a sealed source is sealed with the same `key`.
    """
    live = LiveOptions.take_from(source, load)
    options = ModelOptions(source if live.url is None else "", samples=samples, precision=precision, **load)
    path = absolute(target)
    suffix = "" if os.fspath(target).endswith("/") else path.suffix.lower()
    with explained(f"cannot convert {options.label if live.url is None else live.url.shown} to {path}"):
        if options.backend is not None:
            raise ModelError("backend= does not apply, as the target's suffix chooses the format")
        if suffix not in SUFFIXES:
            raise ModelError(
                f"the suffix must be one of {', '.join(filter(None, SUFFIXES))}; a SavedModel takes none, or a final /"
            )
        with _opened(options, live) as opened:
            file = opening.find_file(opened)
            sources = [] if file is None or live.url is not None else _source_paths(file, options.source, live)
            require_replaceable = functools.partial(
                _require_replaceable, path, sources, is_folder=not suffix and live.key is None, overwrite=overwrite
            )
            require_replaceable()
            # Beside the target, as a rename is atomic only within one file system.
            with temporary_folder(".dagserve-", next(folder for folder in path.parents if folder.exists())) as staging:
                result = _write(file, opened, staging / f"model{suffix}", live.key)
                require_replaceable()  # Converting takes a while.
                path.parent.mkdir(parents=True, exist_ok=True)
                _publish(result.target, path)
    return attrs.evolve(result, target=path)


@contextlib.contextmanager
def _opened(options: ModelOptions, live: LiveOptions) -> Iterator[ModelOptions]:
    """`options` with the source downloaded, unpacked and unsealed."""
    if isinstance(options.source, Path):
        with best_candidate(options, live).opened() as path:
            yield attrs.evolve(options, source=path)
    elif live.key is not None or live.version is not None:
        raise ModelError("version= and key= apply to files, and this is a live model")
    else:
        yield options


def _source_paths(file: ModelFile, given: Path, live: LiveOptions) -> list[Path]:
    """An opened model no longer tells which file in its folder was the sealed one."""
    return [file.path, given, *(filter(is_sealed, given.rglob("*")) if live.key is not None else ())]


def _write(file: ModelFile | None, options: ModelOptions, target: Path, key: Key | None) -> Conversion:
    if key is None:
        return convert_file(file, options, target)
    with temporary_folder() as in_memory:  # As is every temporary folder while a sealed model is open.
        result = convert_file(file, options, in_memory / target.name)
        return attrs.evolve(result, target=encrypt(result.target, target, key), sealed=True)


def _require_replaceable(path: Path, sources: list[Path], *, is_folder: bool, overwrite: bool) -> None:
    if not os.path.lexists(path) or (is_folder and path.is_dir() and not any(path.iterdir())):
        return
    if any(source.resolve().is_relative_to(path.resolve()) for source in sources):
        raise ModelError("that would replace the source; choose another target")
    if not overwrite:
        raise ModelError("the target exists; pass overwrite=True, or --overwrite in a shell, to replace it")
    if path.is_dir():
        names = set(os.listdir(path))
        if not is_folder or names - _SAVED_MODEL_PARTS or names.isdisjoint(SAVED_MODEL_NAMES):
            raise ModelError("the target is a folder that holds something other than a SavedModel; remove it yourself")


def _publish(staged: Path, path: Path) -> None:
    for written in filter(Path.is_file, [staged, *staged.rglob("*")]):
        with written.open("rb") as file:
            os.fsync(file.fileno())
    if not (staged.is_dir() and os.path.lexists(path)):
        staged.replace(path)
        return
    old = path.rename(staged.with_name("old"))  # A folder cannot be renamed onto another.
    try:
        staged.rename(path)
    except BaseException:
        old.rename(path)
        raise
