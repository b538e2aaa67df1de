"""What a Python annotation says of a tensor."""

import sys
import types
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from dagserve.backends.predictor import TensorSpec
from dagserve.steps.decorated import without_partials

SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, str: object, bytes: object}


def resolved(annotation: Any, function: Any) -> Any:
    """An annotation given as text is looked up in its function's module. One that cannot be says nothing."""
    if not isinstance(annotation, str):
        return annotation
    module = sys.modules.get(getattr(without_partials(function), "__module__", ""))
    holder = types.SimpleNamespace(__annotations__={"": annotation})
    try:
        return typing.get_type_hints(holder, vars(module) if module else {}, include_extras=True)[""]
    except Exception:
        return None


def read_annotation(annotation: Any, aliases: tuple[Any, ...] = ()) -> tuple[TensorSpec | None, type | None]:
    """The tensor that an annotation stands for, and the Python type inside it if it is made of plain values."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if type(alias := origin or annotation).__name__ == "TypeAliasType":  # As `NDArray` is, from NumPy 2.5.
        try:
            meaning = None if alias in aliases else alias.__value__[parts] if parts else alias.__value__
        except (NameError, TypeError):
            meaning = None
        return read_annotation(meaning, (*aliases, alias))
    if origin is typing.Annotated:
        spec, plain = read_annotation(parts[0], aliases)
        return next((each for each in parts[1:] if isinstance(each, TensorSpec)), spec), plain
    if (
        origin in (typing.Union, types.UnionType)
        and len(others := [each for each in parts if each is not type(None)]) == 1
    ):
        return read_annotation(others[0], aliases)
    if origin in (list, Sequence) and parts:
        spec, plain = read_annotation(parts[0], aliases)
        if spec and plain:
            return TensorSpec(spec.dtype, (None, *(spec.shape or ()))), plain
    if origin is np.ndarray and len(parts) == 2:
        for scalar in typing.get_args(parts[1]):
            if scalar in np.sctypeDict.values() and np.dtype(scalar).kind in "biuf":
                return TensorSpec(scalar), None
    if isinstance(annotation, type) and annotation in SCALARS:
        return TensorSpec(SCALARS[annotation], ()), annotation
    return None, None
