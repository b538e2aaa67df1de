"""What the protocols carry, and how a result becomes that."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dagserve_ext.wire_tensors import are_strings, is_plain_tensor

Tensor: TypeAlias = NDArray[Any]
"""Numbers, or objects that are each `bytes` or `str`."""
Buffer: TypeAlias = bytes | memoryview

STRINGS = np.dtype(object)
_READ_RIGHTLY = frozenset({bool, int, float, str, bytes, np.ndarray, np.float32, np.float64, np.int64})


def as_tensor(name: str, value: Any) -> Tensor:
    """An array, a number, a string, or nested lists of them, in a form that the protocols can carry."""
    if is_plain_tensor(value):
        return value  # type: ignore[no-any-return]
    try:
        tensor = _converted(_unambiguous(value))
    except (ValueError, RecursionError) as cause:
        raise TypeError(f"{name!r} is a {type(value).__name__} that makes no tensor: {cause}") from None
    return tensor if tensor.dtype.isnative else tensor.astype(tensor.dtype.newbyteorder())


def _unambiguous(value: Any) -> Any:
    """NumPy would read a bytearray as numbers, and a masked array as if it had no mask."""
    if isinstance(value, list | tuple):
        return value if _READ_RIGHTLY.issuperset(map(type, value)) else list(map(_unambiguous, value))
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("it has masked values, which no protocol can carry")
    return bytes(value) if isinstance(value, bytearray) else value


def _converted(value: Any) -> Tensor:
    # Not by way of dtype S or U, which drop trailing NULs and would turn numbers beside strings into text.
    tensor = np.asarray(value, STRINGS if _is_text(value) else None)
    if tensor.dtype.kind in "OSUT":
        if tensor.dtype is not STRINGS:  # Unpickled, it is equal but not the same.
            tensor = np.asarray(value, STRINGS)
        if are_strings(tensor.ravel().tolist()):
            return tensor
        tensor = np.asarray(value := _unambiguous(tensor.tolist()))
        if tensor.dtype.kind in "OSUT":
            raise ValueError("it must hold only numbers or only strings, and no integer of over 64 bits")
    if tensor.dtype == np.float64 and isinstance(value, list | tuple) and (abs(tensor) >= 2**53).any():
        integers = (int(item) for item in np.array(value, object).flat if isinstance(item, int | np.integer))
        if any(item != float(item) for item in integers):
            raise ValueError("no one type holds all its numbers exactly")
    return tensor


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, bytes | bytearray | str)
