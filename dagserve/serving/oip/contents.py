"""Tensors and parameters in the protocol's gRPC messages. A tensor is raw bytes, or in typed fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dagserve.serving.faults import Fault
from dagserve.serving.oip.messages import TYPED_FIELDS
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tensors import STRINGS, Buffer, Tensor
from dagserve_ext.wire_tensors import MAX_RANK, count_elements, datatype_of, dtype_of, from_bytes, to_bytes


def read_tensors(entries: Sequence[Message], raws: Sequence[Buffer]) -> dict[str, Tensor]:
    """A request's `inputs` or a response's `outputs`, with its raw contents."""
    if raws and len(raws) != len(entries):
        raise Fault(f"there are {len(entries)} tensors but {len(raws)} raw contents; either all are raw or none")
    tensors = {}
    for index, entry in enumerate(entries):
        name = entry.name
        if name in tensors:
            raise Fault(f"there are two tensors named {name!r}")
        if not raws:
            tensors[name] = _from_typed(name, entry)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise Fault(f"{name!r} has both raw and typed contents")
        else:
            tensors[name] = from_bytes(name, raws[index], dtype_of(name, entry.datatype), _shape_of(entry))
    return tensors


def write_tensors(entries: Message, tensors: Mapping[str, Tensor]) -> list[Buffer]:
    """Add an entry for each tensor, and give their raw contents."""
    for name, tensor in tensors.items():
        entries.add(name=name, datatype=datatype_of(name, tensor.dtype), shape=tensor.shape)
    return [to_bytes(tensor) for tensor in tensors.values()]


def read_parameters(message: Message) -> dict[str, Any]:
    """One that has no value is left out."""
    return {name: value for name, each in message.parameters.items() for _, value in each.ListFields()}


def write_parameters(message: Message, parameters: Mapping[str, str | int]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)


def _shape_of(entry: Message) -> Sequence[int]:
    shape: Sequence[int] = entry.shape
    return shape[:] if len(shape) <= MAX_RANK else shape  # A longer one is refused, so it is not worth a list.


def _from_typed(name: str, entry: Message) -> Tensor:
    dtype, shape = dtype_of(name, entry.datatype), _shape_of(entry)
    count = count_elements(name, shape)
    filled = {field.name: values for field, values in entry.contents.ListFields()}
    if not count and not filled:
        return np.empty(shape, dtype)
    if entry.datatype not in TYPED_FIELDS:
        raise Fault(f"{name!r} is {entry.datatype}, which can only be sent as raw contents")
    field, wide = TYPED_FIELDS[entry.datatype]
    values = filled.pop(field, ())
    if filled:
        raise Fault(f"{name!r} is {entry.datatype}, so its values go in {field}, not {next(iter(filled))}")
    if len(values) != count:
        raise Fault(f"{name!r} of shape {shape} takes {count} values, but {field} has {len(values)}")
    tensor = np.fromiter(values, STRINGS, count) if dtype is STRINGS else np.array(values, wide)
    if dtype != wide:
        if tensor.min() < np.iinfo(dtype).min or tensor.max() > np.iinfo(dtype).max:
            raise Fault(f"{name!r} has a value out of range for {entry.datatype}")
        tensor = tensor.astype(dtype)
    return tensor.reshape(shape)
