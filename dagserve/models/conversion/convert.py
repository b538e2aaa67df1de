"""`ds.convert`: a conversion that appears whole or not at all, and destroys nothing unasked."""

import os
import tempfile
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.converters.to_tensorflow import SAVED_MODEL_FOLDERS
from dagserve.backends.formats import ModelFile
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.conversion.checked import convert_file
from dagserve.models.conversion.result import Conversion
from dagserve.models.conversion.writers import SUFFIXES
from dagserve.models.options import ModelOptions, Source, explained

_SAVED_MODEL_PARTS = {
    "saved_model.pb",
    "saved_model.pbtxt",
    "fingerprint.pb",
    "keras_metadata.pb",
    *SAVED_MODEL_FOLDERS,
}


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
    arguments are those of `ds.Model`.
    """
    options = ModelOptions(source, samples=samples, precision=precision, **load)
    path = Path(target).expanduser().absolute()
    suffix = "" if os.fspath(target).endswith("/") else path.suffix.lower()
    with explained(f"cannot convert {options.label} to {path}"):
        if options.backend is not None:
            raise ModelError("backend= does not apply, as the target's suffix chooses the format")
        if suffix not in SUFFIXES:
            raise ModelError(
                f"the suffix must be one of {', '.join(filter(None, SUFFIXES))}; a SavedModel takes none, or a final /"
            )
        file = opening.find_file(options)
        _require_replaceable(path, file, is_folder=not suffix, overwrite=overwrite)
        # Beside the target, as a rename is atomic only within one file system.
        nearest = next(folder for folder in path.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".dagserve-", dir=nearest) as staging:
            result = convert_file(file, options, Path(staging, f"model{suffix}"))
            _require_replaceable(path, file, is_folder=not suffix, overwrite=overwrite)  # Converting takes a while.
            path.parent.mkdir(parents=True, exist_ok=True)
            _publish(result.target, path)
    return attrs.evolve(result, target=path)


def _require_replaceable(path: Path, source: ModelFile | None, *, is_folder: bool, overwrite: bool) -> None:
    if not os.path.lexists(path) or (is_folder and path.is_dir() and not any(path.iterdir())):
        return
    if source is not None and source.path.resolve().is_relative_to(path.resolve()):
        raise ModelError("that would replace the source; choose another target")
    if not overwrite:
        raise ModelError("the target exists; pass overwrite=True, or --overwrite in a shell, to replace it")
    if path.is_dir():
        names = set(os.listdir(path))
        if not is_folder or names - _SAVED_MODEL_PARTS or names.isdisjoint({"saved_model.pb", "saved_model.pbtxt"}):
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
