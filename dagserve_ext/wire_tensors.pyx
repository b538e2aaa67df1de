"""Tensors on the wire: their types, their declared shapes, and their bytes."""

import importlib
import itertools
import math
import reprlib

import numpy as np

from dagserve_ext.errors import InputError
from dagserve_ext.faults import Fault, Status

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_Size
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from dagserve_ext.pacing cimport pace
from dagserve_ext.wire_limits cimport MAX_RANK as _MAX_RANK

cnp.import_array()

MAX_RANK = _MAX_RANK
# An empty tensor of shape [2**40, 0] costs its sender nothing, but a step a lot. Each row may become an object.
cdef object MOST_ROWS_OF_NOTHING = 2**18, MOST_CELLS_OF_NOTHING = 2**24
cdef dict _DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
cdef dict _DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


cpdef cnp.dtype dtype_of(name, datatype):
    """The dtype for one of the Open Inference Protocol's names."""
    if isinstance(datatype, str):
        if datatype in _DTYPES:
            return _DTYPES[datatype]
        if datatype == "BF16":
            try:
                return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
            except ImportError:
                raise Fault(f"{name!r} is BF16, which needs the package ml-dtypes", Status.UNIMPLEMENTED) from None
    raise Fault(f"{name!r} has the datatype {reprlib.repr(datatype)}, which is not one of {', '.join(_DTYPES)}, BF16")


cpdef str datatype_of(name, cnp.dtype dtype):
    datatype = _DATATYPES.get(dtype) or ("BF16" if dtype.name == "bfloat16" else None)
    if datatype is None:
        raise Fault(f"{name!r} is {dtype.name}, which this protocol cannot carry", Status.UNIMPLEMENTED)
    return datatype


def is_plain_tensor(value):
    """Whether it is an array of numbers that can be sent as it is."""
    return cnp.PyArray_CheckExact(value) and not cnp.PyArray_ISOBJECT(value) and (<cnp.ndarray>value).descr in _DATATYPES


def are_strings(list items):
    for item in items:
        if not isinstance(item, (bytes, str)):
            return False
    return True


cpdef object count_elements(name, shape):
    """Check a declared shape. Nothing is allocated until the caller has compared this count with what came."""
    cdef object count = 1
    if len(shape) > _MAX_RANK:
        raise Fault(f"{name!r} has {len(shape)} axes, and the most is {MAX_RANK}")
    for size in shape:
        if type(size) is not int or size >> 63:
            raise Fault(f"the shape of {name!r} must hold whole numbers from 0 up, but is {reprlib.repr(list(shape))}")
        count *= size
    if not count and (
        math.prod(itertools.takewhile(bool, shape)) > MOST_ROWS_OF_NOTHING
        or math.prod(filter(None, shape)) > MOST_CELLS_OF_NOTHING
    ):
        raise Fault(f"{name!r} is empty, but its other axes are too long: {list(shape)}")
    return count


cpdef cnp.ndarray from_bytes(name, data, cnp.dtype dtype, shape):
    """Read little-endian values, or strings that each follow a 4-byte length. Writable, aligned data is not copied."""
    cdef cnp.ndarray tensor
    count = count_elements(name, shape)
    if dtype.type_num == cnp.NPY_OBJECT:
        return _split_strings(name, data, min(count, len(data) + 1)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise Fault(
            f"{name!r} of shape {list(shape)} and type {dtype.name} takes {count * dtype.itemsize} bytes, "
            f"but {len(data)} came"
        )
    if dtype.type_num == cnp.NPY_BOOL:
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    tensor = cnp.PyArray_Reshape(np.frombuffer(data, dtype), shape)
    return tensor if cnp.PyArray_ISBEHAVED(tensor) else cnp.PyArray_Copy(tensor)  # Ops may write to their arguments.


cpdef object to_bytes(cnp.ndarray tensor):
    """The reverse of `from_bytes`. A large, contiguous array of numbers is not copied."""
    if cnp.PyArray_ISOBJECT(tensor):
        return _join_strings(tensor.ravel().tolist())
    if cnp.PyArray_NBYTES(tensor) < 4096:
        return cnp.PyArray_ToString(tensor, cnp.NPY_CORDER)
    return tensor.ravel().view(np.uint8).data


cdef object _split_strings(str name, const unsigned char[::1] data, Py_ssize_t count):
    """`count` strings, each after its length in four little-endian bytes."""
    cdef Py_ssize_t at = 0, size = data.shape[0], length
    cdef list strings = []
    while len(strings) < count and size - at >= 4:
        length = data[at] | data[at + 1] << 8 | data[at + 2] << 16 | <uint32_t>data[at + 3] << 24
        if length > size - at - 4:
            break
        strings.append((<const char*>&data[0])[at + 4:at + 4 + length])
        at += 4 + length
        pace(len(strings))
    if len(strings) != count or at != size:
        raise InputError(
            f"the {size} bytes of {name!r} do not hold as many strings as its shape says, each after a 4-byte length"
        )
    return np.fromiter(strings, object, count)


cdef bytes _join_strings(list items):
    cdef Py_ssize_t size = 0, length
    cdef list parts = [item.encode() if isinstance(item, str) else item for item in items]
    for part in parts:
        length = PyBytes_Size(part)
        if length >> 32:
            raise OverflowError("a string of 4 GiB or more cannot be sent")
        size += 4 + length
    cdef bytes joined = PyBytes_FromStringAndSize(NULL, size)
    cdef char* at = PyBytes_AS_STRING(joined)
    for part in parts:
        length = PyBytes_Size(part)
        at[0], at[1], at[2], at[3] = <char>length, <char>(length >> 8), <char>(length >> 16), <char>(length >> 24)
        memcpy(at + 4, PyBytes_AS_STRING(part), length)
        at += 4 + length
    return joined
