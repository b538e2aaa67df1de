"""Predict in JSON: the row format (`instances`, `predictions`) and the column format (`inputs`, `outputs`)."""

import base64
import contextlib
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from dagserve.serving.endpoint import Endpoint
from dagserve.serving.faults import Fault
from dagserve.serving.tensors import STRINGS, Tensor
from dagserve_ext.json_writer import dump, texts_of, to_json
from dagserve_ext.wire_arrays import from_json


def read_inputs(content: dict[str, Any], endpoint: Endpoint) -> dict[str, Tensor]:
    if ("instances" in content) == ("inputs" in content):
        raise Fault("the body needs either 'instances' or 'inputs', and not both")
    columns = _columns_of(content["instances"]) if "instances" in content else content["inputs"]
    if not _has_names(columns):
        columns = {_lone_input(endpoint): columns}
    return {name: from_json(name, values, endpoint.dtype_of(name)) for name, values in columns.items()}


def _has_names(value: Any) -> bool:
    return type(value) is dict and not (len(value) == 1 and type(value.get("b64")) is str)


def _lone_input(endpoint: Endpoint) -> str:
    names = endpoint.required or list(endpoint.inputs)[:1]
    if len(names) != 1:
        raise Fault(f"values need the names of their inputs, in an object; the inputs are {list(endpoint.inputs)}")
    return names[0]


def _columns_of(instances: Any) -> Any:
    if type(instances) is np.ndarray:
        return instances
    if type(instances) is not list or not instances:
        raise Fault("'instances' must be a list that is not empty")
    first = instances[0]
    if not _has_names(first):
        return instances
    if set(map(type, instances)) == {dict} and set(map(len, instances)) == {len(first)}:
        with contextlib.suppress(KeyError):
            return {name: list(map(operator.itemgetter(name), instances)) for name in first}
    index = next(at for at, each in enumerate(instances) if type(each) is not dict or each.keys() != first.keys())
    raise Fault(f"instance {index} must be an object with the same keys as the first, {list(first)}")


def write_columns(outputs: Mapping[str, Tensor]) -> Any:
    columns = {name: _to_json(name, tensor) for name, tensor in outputs.items()}
    return next(iter(columns.values())) if len(columns) == 1 else columns


def write_rows(outputs: Mapping[str, Tensor]) -> Any:
    counts = {tensor.shape[:1] for tensor in outputs.values()}
    if len(counts) > 1 or () in counts:
        shapes = {name: list(tensor.shape) for name, tensor in outputs.items()}
        raise Fault(
            f"'predictions' needs outputs with equal numbers of rows, but their shapes are {shapes}; "
            "send 'inputs' in place of 'instances'"
        )
    if len(outputs) == 1:
        return write_columns(outputs)
    if counts <= {(0,)}:
        return []
    pieces: list[Any] = []
    for name, tensor in outputs.items():
        pieces += [itertools.repeat(b"%s%s:" % (b"," if pieces else b"{", dump(name))), dump_rows(name, tensor)]
    return orjson.Fragment(b"[%s}]" % b"},".join(map(b"".join, zip(*pieces, strict=False))))


def dump_rows(name: str, tensor: Tensor) -> list[bytes]:
    """The JSON of each row. Numbers are written all at once and then cut, which is many times quicker."""
    if tensor.dtype is STRINGS:
        return list(map(dump, _to_json(name, tensor)))
    if not tensor.size:
        return list(map(dump, tensor.tolist()))
    closing, opening = b"]" * (tensor.ndim - 1), b"[" * (tensor.ndim - 1)
    text = dump(to_json(name, tensor))[1:-1]
    return text.replace(closing + b"," + opening, closing + b" " + opening).split(b" ")


def _to_json(name: str, tensor: Tensor) -> Any:
    """Strings are base64 if their name ends in `_bytes`, or if they are not text."""
    if tensor.dtype is not STRINGS:
        return to_json(name, tensor)
    if not name.endswith("_bytes"):
        with contextlib.suppress(UnicodeDecodeError):
            return texts_of(tensor).tolist()
    encoded = (
        {"b64": base64.b64encode(each.encode() if isinstance(each, str) else each).decode()} for each in tensor.flat
    )
    return np.fromiter(encoded, object, tensor.size).reshape(tensor.shape).tolist()
