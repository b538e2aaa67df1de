"""A TensorProto as an array, for warm-up files and for requests. It needs no TensorFlow."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.tensorflow.dtypes import BY_NUMBER, DataType
from dagserve.backends.tensorflow.protos import Message
from dagserve.errors import InputError
from dagserve_ext.wire_tensors import count_elements, from_bytes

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


def read_tensor(name: str, proto: Message, reserve: Callable[[str, int], None]) -> NDArray[Any]:
    """A typed field with too few values repeats its last one, or zero if it has none.

    So a short message can stand for any size. `reserve` is told what and how many bytes first, and raises to refuse.
    """
    data_type = BY_NUMBER.get(proto.dtype)
    if data_type is None:
        raise InputError(f"{name!r} has the DataType number {proto.dtype}, which is not numbers, booleans or strings")
    if proto.tensor_shape.unknown_rank:
        raise InputError(f"{name!r} has a shape of unknown rank")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    count, dtype = count_elements(name, shape), data_type.dtype
    content, is_strings = proto.tensor_content, dtype.hasobject
    if content and not is_strings:
        return from_bytes(name, content, dtype, shape)
    if content:
        reserve(f"{name!r} of shape {shape}", count * dtype.itemsize)
        return _split_strings(name, content, count).reshape(shape)
    field = getattr(proto, data_type.field)
    if not field and (others := [each.name for each, _ in proto.ListFields() if each.name.endswith("_val")]):
        raise InputError(f"{name!r} has values in {others[0]}, but its dtype, {data_type.name}, uses {data_type.field}")
    given, is_odd = divmod(len(field), 2 if dtype.kind == "c" else 1)
    if given > count or is_odd:
        raise InputError(f"{name!r} of shape {shape} has {len(field)} values in {data_type.field}")
    repeated = len(field[-1]) if field and is_strings else 0
    reserve(f"{name!r} of shape {shape}", count * dtype.itemsize + (count - given) * repeated)
    values = _read_field(name, field, data_type)
    if given == count:
        return values.reshape(shape)
    tensor = np.empty(count, dtype)
    tensor[:given] = values
    tensor[given:] = values[-1:] if given else np.array([b"" if is_strings else 0], dtype)
    return tensor.reshape(shape)


def _read_field(name: str, field: Sequence[Any], data_type: DataType) -> NDArray[Any]:
    dtype = data_type.dtype
    if dtype.hasobject:
        return np.fromiter(field, object, len(field))
    values: NDArray[Any] = np.asarray(field, _FIELD_DTYPES[data_type.field])
    if values.itemsize > dtype.itemsize:
        wide, values = values, values.astype(np.uint16 if data_type.field == "half_val" else dtype)
        if (changed := values != wide).any():
            raise InputError(f"{name!r} is {data_type.name}, but has {wide[changed.argmax()]} in {data_type.field}")
    return values.view(dtype)


def _split_strings(name: str, content: bytes, count: int) -> NDArray[Any]:
    """All the lengths come first, as varints, and then all the strings."""
    digits = np.frombuffer(content, np.uint8)[: count * _LONGEST_LENGTH]
    lasts = np.flatnonzero(digits < 0x80)[:count]
    widths = np.diff(lasts, prepend=-1)
    if count and len(lasts) == count and widths.max() <= _LONGEST_LENGTH:
        start, lengths = int(lasts[-1]) + 1, digits[lasts].astype(np.int64)
        for back in range(1, widths.max()):
            longer = widths > back
            lengths[longer] = lengths[longer] << 7 | digits[lasts[longer] - back] & 0x7F
        if start + lengths.sum() == len(content):
            spans = itertools.pairwise(itertools.accumulate(lengths.tolist(), initial=start))
            return np.fromiter((content[begin:end] for begin, end in spans), object, count)
    raise InputError(f"the tensor_content of {name!r} does not hold {count} lengths and then as many strings")
