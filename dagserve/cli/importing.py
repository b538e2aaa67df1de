"""Finds the object that `module:name` or `file.py:name` stands for."""

import functools
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from dagserve.errors import Error
from dagserve.steps.step import Step


def import_object(module_name: str, attribute: str, folder: Path) -> Any:
    try:
        if module_name.endswith(".py"):
            module = _import_file((folder / Path(module_name).expanduser()).resolve())
        else:
            _search_first(folder.resolve())
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as cause:
        raise Error(f"cannot import {module_name}: {describe_failure(cause)}") from cause
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        steps = [name for name, value in vars(module).items() if isinstance(value, Step)]
        raise Error(f"{module_name} has no {attribute!r}; its steps are {steps}") from None


def describe_failure(error: BaseException) -> str:
    """With the last line of the user's own code that it came through."""
    libraries = [
        Path(__file__).parents[1],
        *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    ]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_absolute() and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    notes = [*getattr(error, "__notes__", ()), *(f"{frame.filename}, line {frame.lineno}" for frame in frames[-1:])]
    return f"{type(error).__name__}: {error}" + "".join(f" ({note})" for note in notes)


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path[:1]:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    """Under its own name if that leads to it, so that its neighbours and other processes get the same module."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}")
    _search_first(path.parent)
    found = importlib.util.find_spec(path.stem) if "." not in path.stem and path.stem != "__main__" else None
    if found is not None and found.origin is not None and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    if str(path) not in sys.modules:
        spec = importlib.util.spec_from_file_location(str(path), path)
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[str(path)]
