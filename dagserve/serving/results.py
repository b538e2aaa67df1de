"""A step's result as named tensors."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dagserve.backends.predictor import TensorSpec
from dagserve.graph.spec import GraphSpec
from dagserve.serving.annotations import read_annotation, resolved
from dagserve.serving.parameters import declared
from dagserve.serving.tensors import Tensor, as_tensor
from dagserve.steps.combinators import Each
from dagserve.steps.experiment import Experiment
from dagserve.steps.op import Op
from dagserve.steps.step import Options, Step

LONE_OUTPUT = "output"


def outputs_of(step: Step[..., Any]) -> dict[str, TensorSpec | None]:
    """What is known before any call, which may be nothing."""
    if specs := declared(step, "outputs"):
        return dict(specs)
    if isinstance(step, Op):
        annotation = None if step._signature is None else step._signature.return_annotation
        return _annotated(resolved(annotation, step._callee))
    if isinstance(step, Options):
        return outputs_of(step.step)
    if (graph := step._graph()) is not None:
        function = getattr(step, "function", None)
        annotation = function and resolved(inspect.signature(function).return_annotation, function)
        return _annotated(annotation) or _of_last_node(graph)
    alike = [outputs_of(part) for part in step._parts()]
    if not alike or isinstance(step, Each) or any(each != alike[0] for each in alike):
        return {}
    return {"variant": None, **alike[0]} if isinstance(step, Experiment) else alike[0]


def _annotated(annotation: Any) -> dict[str, TensorSpec | None]:
    spec, _ = read_annotation(annotation)
    return {LONE_OUTPUT: spec} if spec else {}


def _of_last_node(graph: GraphSpec) -> dict[str, TensorSpec | None]:
    index = graph.output - len(graph.parameters.names)
    step = graph.nodes[index].step if index >= 0 else None
    found = outputs_of(step) if isinstance(step, Step) else {}
    return {LONE_OUTPUT: next(iter(found.values()))} if len(found) == 1 else found  # The array has lost its name.


def tensors_of(result: Any, lone_name: str = LONE_OUTPUT) -> dict[str, Tensor]:
    """Dicts and records give their keys, a tuple `output_0` and so on, and nested names are joined by dots."""
    if type(result) is np.ndarray:
        return {lone_name: as_tensor(lone_name, result)}
    tensors: dict[str, Tensor] = {}
    for name, value in _leaves(result, None):
        name = lone_name if name is None else name
        if name in tensors:
            raise TypeError(f"the result has two parts named {name!r}")
        tensors[name] = as_tensor(name, value)
    return tensors


def _leaves(value: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    parts = None if type(value) is np.ndarray else _parts(value, name)
    if parts is None:
        if value is not None:
            yield name, value
        return
    for key, part in parts.items():
        yield from _leaves(part, str(key) if name is None else f"{name}.{key}")


def _is_row(item: Any) -> bool:
    """A list of `(x, y)` is a matrix, and a list of `(label, score)` is two columns."""
    return type(item) is tuple and len(set(map(type, item))) == 1 and np.isscalar(item[0])


def _parts(value: Any, name: str | None) -> Mapping[Any, Any] | None:
    if isinstance(value, list):  # A list of records, as from `ds.each`, gives one column for each of their parts.
        first = _parts(value[0], name) if value else None
        if first is None or _is_row(value[0]):
            return None
        rows = [_parts(row, name) for row in value]
        if any(row is None or row.keys() != first.keys() for row in rows):
            raise TypeError(f"the items of {name or 'the result'!r} must all have the same keys")
        return {key: [row[key] for row in rows if row] for key in first}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        keys = getattr(value, "_fields", None) or [
            f"{LONE_OUTPUT}_{at}" if name is None else at for at in range(len(value))
        ]
        return dict(zip(keys, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
