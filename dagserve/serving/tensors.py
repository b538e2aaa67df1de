"""What the protocols carry, and how a result becomes that."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dagserve_ext.wire_arrays import are_strings
from dagserve_ext.wire_tensors import is_plain_tensor

Tensor: TypeAlias = NDArray[Any]
"""Numbers, or objects that are each `bytes` or `str`."""
Buffer: TypeAlias = bytes | memoryview

STRINGS = np.dtype(object)


def as_tensor(name: str, value: Any) -> Tensor:
    """An array, a number, a string, or nested lists of them, in a form that the protocols can carry."""
    if is_plain_tensor(value):
        return value  # type: ignore[no-any-return]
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
