"""Something to serve, before any of it is loaded."""

from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import attrs

from dagserve.models.live.downloads.urls import Url
from dagserve.models.live.stores import local_entries

_BEFORE_PYTHON = ("model.savedmodel", "model.graphdef", "model.plan", "model.onnx", "saved_model.pb")


@attrs.frozen
class Found:
    name: str
    source: Path | str | Callable[..., Any] = attrs.field(repr=False)
    """A model's path or URL, or a step."""
    settings: dict[str, Any] = attrs.Factory(dict)
    """What its folder asks for, by the names of the settings of `dagserve serve`."""


def has_versions(folder: Path) -> bool:
    return bool(local_entries(folder)[0].name)


def is_python_model(folder: Path) -> bool:
    """Whether Triton would take a version's model.py, rather than a file beside it which that code wraps."""
    return any(
        not any((script.parent / name).exists() for name in _BEFORE_PYTHON) for script in folder.glob("[0-9]*/model.py")
    )


def one_model(source: Path | str) -> Found:
    """Whatever may get new versions is watched."""
    if isinstance(source, str):
        return Found(_name_of_file(PurePath(Url.parse(source).name)), source, {"watch": True})
    name = source.name if source.is_dir() else _name_of_file(source)
    return Found(name or "model", source, {"watch": True} if has_versions(source) else {})


def _name_of_file(path: PurePath) -> str:
    return (path.parent.name if path.stem == "saved_model" else path.stem.removesuffix(".tar")) or "model"
