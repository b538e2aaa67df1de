"""Tensors on the wire: their types, their declared shapes, and their bytes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dagserve.errors import import_extra
from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import MAX_RANK
from dagserve_ext.wire_arrays import are_strings, join_strings, split_strings

Tensor: TypeAlias = NDArray[Any]
"""Numbers, or objects that are each `bytes` or `str`."""
Buffer: TypeAlias = bytes | memoryview

STRINGS = np.dtype(object)
# An empty tensor of shape [2**40, 0] costs its sender nothing, but a step a lot. Each row may become an object.
_MOST_ROWS_OF_NOTHING, _MOST_CELLS_OF_NOTHING = 2**18, 2**24
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": STRINGS,
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


def dtype_of(name: str, datatype: object) -> np.dtype[Any]:
    """The dtype for one of the Open Inference Protocol's names."""
    if datatype == "BF16":
        bfloat16: np.dtype[Any] = np.dtype(import_extra("ml_dtypes", "serve").bfloat16)
        return bfloat16
    if not isinstance(datatype, str) or datatype not in _DTYPES:
        raise Fault(f"{name!r} has the datatype {datatype!r}, which is not one of {', '.join(_DTYPES)}, BF16")
    return _DTYPES[datatype]


def datatype_of(name: str, dtype: np.dtype[Any]) -> str:
    datatype = _DATATYPES.get(dtype) or ("BF16" if dtype.name == "bfloat16" else None)
    if datatype is None:
        raise Fault(f"{name!r} is {dtype.name}, which this protocol cannot carry", Status.UNIMPLEMENTED)
    return datatype


def count_elements(name: str, shape: Sequence[Any]) -> int:
    """Check a declared shape. Nothing is allocated until the caller has compared this count with what came."""
    if len(shape) > MAX_RANK:
        raise Fault(f"{name!r} has {len(shape)} axes, and the most is {MAX_RANK}")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise Fault(f"the shape of {name!r} must hold whole numbers from 0 up, but is {list(shape)}")
    count = math.prod(shape)
    if not count and (
        math.prod(itertools.takewhile(bool, shape)) > _MOST_ROWS_OF_NOTHING
        or math.prod(filter(None, shape)) > _MOST_CELLS_OF_NOTHING
    ):
        raise Fault(f"{name!r} is empty, but its other axes are too long: {list(shape)}")
    return count


def from_bytes(name: str, data: Buffer, dtype: np.dtype[Any], shape: Sequence[int]) -> Tensor:
    """Read little-endian values, or strings that each follow a 4-byte length. Writable, aligned data is not copied."""
    count = count_elements(name, shape)
    if dtype is STRINGS:
        return split_strings(name, data, min(count, len(data) + 1)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise Fault(
            f"{name!r} of shape {list(shape)} and type {dtype.name} takes {count * dtype.itemsize} bytes, "
            f"but {len(data)} came"
        )
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    tensor: Tensor = np.frombuffer(data, dtype).reshape(shape)
    return tensor if tensor.flags.behaved else tensor.copy()  # Ops may write to their arguments.


def to_bytes(tensor: Tensor) -> Buffer:
    """The reverse of `from_bytes`. A contiguous array of numbers is not copied."""
    if tensor.dtype is STRINGS:
        return join_strings(tensor.ravel().tolist())
    return tensor.ravel().view(np.uint8).data


def as_tensor(name: str, value: Any) -> Tensor:
    """An array, a number, a string, or nested lists of them, in a form that the protocols can carry."""
    if type(value) is np.ndarray and value.dtype in _DATATYPES and value.dtype.kind != "O":
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name!r} has masked values, which no protocol can carry")
    try:
        # Not by way of dtype S or U, which drop trailing NULs and would turn numbers beside strings into text.
        tensor = np.asarray(
            bytes(value) if isinstance(value, bytearray) else value, STRINGS if _is_text(value) else None
        )
        if tensor.dtype.kind in "OSUT" and tensor.dtype is not STRINGS:  # Unpickled, it is equal but not the same.
            tensor = np.asarray(value, STRINGS)
        if tensor.dtype is STRINGS and not are_strings(tensor.ravel().tolist()):
            tensor = np.asarray(tensor.tolist())
            if tensor.dtype.kind in "OSUT":
                raise ValueError("it must hold only numbers or only strings")
        is_rounded = tensor.dtype == np.float64 and isinstance(value, list) and (abs(tensor) >= 2**53).any()
        if is_rounded and any(type(item) is int and item != float(item) for item in np.array(value, object).flat):
            raise ValueError("no one type holds all its numbers exactly")
    except ValueError as cause:
        raise TypeError(f"{name!r} is a {type(value).__name__} that makes no tensor: {cause}") from None
    return tensor if tensor.dtype.isnative else tensor.astype(tensor.dtype.newbyteorder())


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, bytes | bytearray | str)
