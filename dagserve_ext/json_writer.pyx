"""Tensors as JSON, with bare NaN and Infinity. orjson does the writing."""

import numpy as np
import orjson

from dagserve_ext.faults import Fault, Status

cimport numpy as cnp
from libc.math cimport isfinite

from dagserve_ext.pacing cimport pace

cnp.import_array()

cdef object _SPELLINGS = np.array([b"NaN", b"Infinity", b"-Infinity"], object)
cdef object _dumps = orjson.dumps, _WITH_ARRAYS = orjson.OPT_SERIALIZE_NUMPY


def dump(content):
    """Any tensor in `content` has been through `to_json`."""
    return _dumps(content, None, _WITH_ARRAYS)


cpdef object to_json(name, cnp.ndarray tensor):
    """What `dump` writes as nested lists. A float is as short as can be while it reads back the same."""
    cdef int kind = cnp.PyArray_TYPE(tensor)
    if kind == cnp.NPY_OBJECT:
        try:
            return texts_of(tensor).tolist()
        except UnicodeDecodeError:
            raise Fault(f"{name!r} holds bytes that are not UTF-8, so ask for it as binary") from None
    if kind > cnp.NPY_FLOAT64:  # Booleans, integers and float32 come before it.
        if not np.can_cast(tensor.dtype, np.float32):
            raise Fault(f"{name!r} is {tensor.dtype.name}, which JSON cannot carry", Status.UNIMPLEMENTED)
        tensor = tensor.astype(np.float32)
    if not cnp.PyArray_ISCARRAY_RO(tensor):
        tensor = tensor.astype(tensor.dtype.newbyteorder("="), order="C")
    if tensor.ndim and _is_finite(tensor):
        return tensor
    text = dump(tensor) if tensor.ndim else dump(tensor.ravel()).strip(b"[]")
    nulls = tensor[~np.isfinite(tensor)]  # As the library writes them.
    spelled = _SPELLINGS[np.isposinf(nulls) + 2 * np.isneginf(nulls)]
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(spelled.tolist()))


cdef bint _is_finite(cnp.ndarray tensor) noexcept:
    cdef Py_ssize_t index
    cdef int kind = cnp.PyArray_TYPE(tensor)
    if kind == cnp.NPY_FLOAT32 or kind == cnp.NPY_FLOAT64:
        for index in range(cnp.PyArray_SIZE(tensor)):
            if not isfinite((<float*>tensor.data)[index] if kind == cnp.NPY_FLOAT32 else (<double*>tensor.data)[index]):
                return False
    return True


def texts_of(tensor):
    """Plain `str` for each string. `str(item)` would give an enum member's name, and drop a `np.str_`'s last NULs."""
    cdef Py_ssize_t index
    cdef list items = tensor.ravel().tolist()
    for index, item in enumerate(items):
        pace(index)
        if type(item) is not str:
            items[index] = item.decode() if isinstance(item, bytes) else str.__str__(item)
    return np.fromiter(items, object, len(items)).reshape(tensor.shape)
