"""Arrays from and to TensorProto."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dagserve.serving.faults import Fault, Status
from dagserve.serving.rpc.framing import as_field
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tensors import STRINGS, Buffer, Tensor
from dagserve.serving.tfs.data_types import BY_DTYPE_NAME, BY_NUMBER, DataType
from dagserve.serving.tfs.expansion import Expansion
from dagserve.serving.tfs.messages import TENSOR_FIELDS, core
from dagserve_ext.wire_protobuf import pack_varints
from dagserve_ext.wire_tensors import count_elements, from_bytes, to_bytes

_FIELD_DTYPES = {
    "float_val": np.float32,
    "scomplex_val": np.float32,
    "double_val": np.float64,
    "dcomplex_val": np.float64,
    "int_val": np.int32,
    "half_val": np.int32,
    "int64_val": np.int64,
    "uint32_val": np.uint32,
    "uint64_val": np.uint64,
    "bool_val": np.bool_,
}
_LONGEST_LENGTH = 5  # The bytes of a 32-bit varint.


def read_tensor(name: str, proto: Message, expansion: Expansion) -> Tensor:
    """A typed field with too few values repeats its last one, or zero if it has none."""
    data_type = BY_NUMBER.get(proto.dtype)
    if data_type is None:
        raise Fault(f"{name!r} has the DataType number {proto.dtype}, which is not numbers, booleans or strings")
    if proto.tensor_shape.unknown_rank:
        raise Fault(f"{name!r} has a shape of unknown rank")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    count, dtype = count_elements(name, shape), data_type.dtype
    content = proto.tensor_content
    if content and dtype is not STRINGS:
        return from_bytes(name, content, dtype, shape)
    if content:
        expansion.reserve(f"{name!r} of shape {shape}", count * dtype.itemsize)
        return _split_strings(name, content, count).reshape(shape)
    field = getattr(proto, data_type.field)
    if not field and (others := [each.name for each, _ in proto.ListFields() if each.name.endswith("_val")]):
        raise Fault(f"{name!r} has values in {others[0]}, but its dtype, {data_type.name}, uses {data_type.field}")
    given, is_odd = divmod(len(field), 2 if dtype.kind == "c" else 1)
    if given > count or is_odd:
        raise Fault(f"{name!r} of shape {shape} has {len(field)} values in {data_type.field}")
    repeated = len(field[-1]) if field and dtype is STRINGS else 0
    expansion.reserve(f"{name!r} of shape {shape}", count * dtype.itemsize + (count - given) * repeated)
    values = _read_field(name, field, data_type)
    if given == count:
        return values.reshape(shape)
    tensor = np.empty(count, dtype)
    tensor[:given] = values
    tensor[given:] = values[-1:] if given else np.array([b"" if dtype is STRINGS else 0], dtype)
    return tensor.reshape(shape)


def _read_field(name: str, field: Sequence[Any], data_type: DataType) -> Tensor:
    dtype = data_type.dtype
    if dtype is STRINGS:
        return np.fromiter(field, STRINGS, len(field))
    values: Tensor = np.asarray(field, _FIELD_DTYPES[data_type.field])
    if values.itemsize > dtype.itemsize:
        wide, values = values, values.astype(np.uint16 if data_type.field == "half_val" else dtype)
        if (changed := values != wide).any():
            raise Fault(f"{name!r} is {data_type.name}, but has {wide[changed.argmax()]} in {data_type.field}")
    return values.view(dtype)


def _split_strings(name: str, content: bytes, count: int) -> Tensor:
    """All the lengths come first, as varints, and then all the strings."""
    last_bytes = np.flatnonzero(np.frombuffer(content, np.uint8)[: count * _LONGEST_LENGTH] < 0x80)[:count]
    if count and len(last_bytes) == count and np.diff(last_bytes, prepend=-1).max() <= _LONGEST_LENGTH:
        start = int(last_bytes[-1]) + 1
        lengths = core.Int64List.FromString(b"".join(as_field(1, content[:start]))).value
        if start + sum(lengths) == len(content):
            spans = itertools.pairwise(itertools.accumulate(lengths, initial=start))
            return np.fromiter((content[begin:end] for begin, end in spans), STRINGS, count)
    raise Fault(f"the tensor_content of {name!r} does not hold {count} lengths and then as many strings")


def write_tensor(name: str, tensor: Tensor) -> list[Buffer]:
    """The parts of a serialised TensorProto with its values in their typed field, where clients look for them."""
    data_type = BY_DTYPE_NAME.get(tensor.dtype.name)
    if data_type is None:
        raise Fault(f"{name!r} is {tensor.dtype.name}, which this protocol cannot carry", Status.UNIMPLEMENTED)
    proto = core.TensorProto(dtype=data_type.number, tensor_shape={"dim": [{"size": size} for size in tensor.shape]})
    values = tensor.ravel()
    if data_type.field == "string_val":
        proto.string_val.extend([each.encode() if isinstance(each, str) else each for each in values])
        return [proto.SerializeToString()]
    if data_type.field == "half_val":
        values = values.view(np.uint16)
    packed = to_bytes(values) if values.dtype.kind in "fc" else pack_varints(values.astype(np.uint64))
    return [proto.SerializeToString(), *as_field(TENSOR_FIELDS[data_type.field], packed)]
