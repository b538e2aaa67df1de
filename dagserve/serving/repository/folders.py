"""Tells one model from a folder of models."""

import contextlib
import re
from pathlib import Path

from dagserve.backends.formats import SAVED_MODEL_NAMES, decode_text, recognise
from dagserve.errors import ModelError, logger
from dagserve.models.live import archives
from dagserve.models.storage.files import is_hidden
from dagserve.models.storage.sealing import is_sealed
from dagserve.serving.repository.found import Found, has_versions, is_python_model, one_model

TRITON_CONFIG = "config.pbtxt"
_MODEL_SUFFIXES = (".onnx", ".tflite", ".plan", ".engine", ".keras", ".h5", ".hdf5", ".pb")
_OWN_PARTS = (*SAVED_MODEL_NAMES, "model.savedmodel", "model.weights.h5")
_SERVING_CONFIG = re.compile(r"(?:\s|#[^\n]*+)*+model_config_list\b")
_HEAD_BYTES = 2**16


def find_models(path: Path) -> list[Found]:
    """What is neither a folder of models nor a list of them is one model, which says what is wrong when it loads."""
    try:
        if path.is_file() and _lists_models(path):
            from dagserve.serving.repository.tensorflow_serving import read_models_config

            return read_models_config(path)
        if path.name == TRITON_CONFIG and path.is_file():
            return [_model_at(path.parent)]
        return (path.is_dir() and not _is_one_model(path) and _models_in(path)) or [_model_at(path)]
    except OSError as cause:
        raise ModelError(f"cannot read {cause.filename or path}: {cause.strerror}") from None


def _lists_models(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_SERVING_CONFIG.match(decode_text(file.read(_HEAD_BYTES))))


def _is_one_model(folder: Path) -> bool:
    has_parts = any((folder / name).exists() for name in (TRITON_CONFIG, *_OWN_PARTS))
    return has_parts or has_versions(folder) or any(folder.glob("*.meta"))


def _is_model_file(path: Path) -> bool:
    """By its suffix where that tells, so that a damaged model stops the start rather than goes missing."""
    if not path.is_file() or is_hidden(path.name):
        return False
    if path.suffix.lower() == ".pbtxt":  # As often a map of labels as a graph.
        with contextlib.suppress(ModelError):
            return bool(recognise(path))
    return path.suffix.lower() in _MODEL_SUFFIXES or is_sealed(path)


def _models_in(folder: Path) -> list[Found]:
    contents = sorted(each for each in folder.iterdir() if not is_hidden(each.name))
    models = [
        each
        for each in contents
        if _is_model_file(each) or (each.is_dir() and (_is_one_model(each) or any(map(_is_model_file, each.iterdir()))))
    ]
    if len(models) < 2 and not any(each.is_dir() for each in models):
        return []
    for each in contents:
        if each.is_dir() and each not in models:
            logger.warning("%s is not served, as it holds no model's file and no numbered versions", each)
        elif each.name.endswith(archives.SUFFIXES) and each not in models:
            logger.warning("%s is not served, as an archive is opened only if it is a target", each)
        elif each.name == "models.config":
            logger.warning("%s is read only if it is the target", each)
    return [_model_at(each) for each in models]


def _model_at(path: Path) -> Found:
    if not (path / TRITON_CONFIG).exists() and not is_python_model(path):
        return one_model(path)
    from dagserve.serving.repository.triton import read_triton_model

    return read_triton_model(path / TRITON_CONFIG)
