"""Parsed JSON as arrays. NumPy's own conversion would turn null into NaN, "1" into 1 and 1.5 into 1."""

from binascii import a2b_base64

import numpy as np

from dagserve_ext.errors import InputError

cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from libc.stdint cimport int64_t, uint64_t

from dagserve_ext.narrowing cimport narrow_doubles
from dagserve_ext.pacing cimport pace
from dagserve_ext.wire_limits cimport MAX_RANK

cnp.import_array()

cdef object _FLOAT64 = np.dtype(np.float64), _INT64 = np.dtype(np.int64), _UINT64 = np.dtype(np.uint64)
cdef object _FIRST_INEXACT = 2**53  # From here on, a float may be a rounded integer.


def from_json(str name, nested, dtype):
    """An array of parsed JSON: one value, or nested lists of equal lengths. A dtype of None is found from the values.

    Lists may have come as arrays already. A string stays a `str`, and `{"b64": ...}` becomes `bytes`.
    No value is changed, but for the rounding of floats.
    """
    cdef list shape = []
    cdef list values
    if type(nested) is list and nested and cnp.PyArray_CheckExact(nested[0]):
        nested = _stacked(nested)
    if cnp.PyArray_CheckExact(nested):
        return nested if dtype is None else _cast(name, nested, dtype)
    first = nested
    while type(first) is list:
        shape.append(len(<list>first))
        first = (<list>first)[0] if first else None
    if cnp.PyArray_CheckExact(first):
        shape += first.shape
    if len(shape) > MAX_RANK:
        raise InputError(f"input {name!r} is nested more than {MAX_RANK} deep")
    if len(shape) == 1:
        values = nested
    else:
        values = []
        _flatten(name, nested, shape, 0, values)
    array = _from_values(name, values, _dtype_for(values) if dtype is None else dtype)
    return array if len(shape) == 1 else array.reshape(shape)


cdef object _stacked(list rows):
    if all([cnp.PyArray_CheckExact(row) and row.shape == rows[0].shape for row in rows]) and rows[0].ndim < MAX_RANK:
        return np.array(rows)
    return rows


cdef object _cast(str name, cnp.ndarray wide, cnp.dtype dtype):
    """From 64-bit numbers."""
    cdef bint is_real = wide.descr is _FLOAT64
    if wide.descr is dtype:
        return wide
    if dtype.type_num == cnp.NPY_FLOAT32 and is_real and (narrow := narrow_doubles(wide)) is not None:
        return narrow
    if dtype.kind == b"O" or (dtype.kind == b"b" and is_real):
        raise _misfit(name, wide.item(0), dtype)
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
    if dtype.kind not in b"biu":
        changed = np.isfinite(narrow) != np.isfinite(wide)
    else:
        changed = (narrow != wide) | (abs(wide) >= _FIRST_INEXACT) if is_real else narrow != wide
    if changed.any():
        raise _misfit(name, wide.item(changed.argmax()), dtype)
    return narrow


cdef int _flatten(str name, nested, list shape, Py_ssize_t axis, list values) except -1:
    cdef Py_ssize_t index
    if cnp.PyArray_CheckExact(nested) and list(nested.shape) == shape[axis:]:
        values.extend(nested.ravel().tolist())
    elif axis == len(shape):
        values.append(nested)
    elif type(nested) is not list or len(<list>nested) != shape[axis]:
        raise _ragged(name)
    elif axis + 1 == len(shape):
        values.extend(<list>nested)
    else:
        for index, part in enumerate(<list>nested):
            pace(index)
            _flatten(name, part, shape, axis + 1, values)


cdef object _dtype_for(list values):
    first = values[0] if values else 0.0
    if type(first) is int:
        for value in values:
            if type(value) is float:
                return _FLOAT64
        return _INT64
    return _FLOAT64 if type(first) is float else np.dtype(bool if type(first) is bool else object)


cdef object _from_values(str name, list values, cnp.dtype dtype):
    cdef cnp.npy_intp index, count = len(values)
    cdef cnp.ndarray array
    if dtype.kind == b"i" or dtype.kind == b"u":
        return _cast(name, _integers(name, values, dtype), dtype)
    if dtype.kind == b"O":
        return _strings(name, values)
    array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_BOOL if dtype.kind == b"b" else cnp.NPY_FLOAT64, 0)
    for index in range(count):
        pace(index)
        if dtype.kind == b"b":
            (<cnp.npy_bool*>array.data)[index] = _truth(name, values[index], dtype)
        else:
            (<double*>array.data)[index] = _real(name, values[index], dtype)
    return array if dtype.kind == b"b" else _cast(name, array, dtype)


cdef inline bint _truth(str name, value, dtype) except -1:
    if type(value) is bool or (type(value) is int and value in (0, 1)):
        return value
    raise _misfit(name, value, dtype)


cdef inline double _real(str name, value, dtype) except? -1:
    if type(value) is float:
        return PyFloat_AS_DOUBLE(value)
    if type(value) is int:
        try:
            return value
        except OverflowError:
            pass
    raise _misfit(name, value, dtype)


cdef object _integers(str name, list values, cnp.dtype dtype):
    cdef bint is_signed = dtype.kind == b"i"
    cdef cnp.ndarray array = np.empty(len(values), _INT64 if is_signed else _UINT64)
    cdef Py_ssize_t index
    for index in range(len(values)):
        pace(index)
        value = values[index]
        if type(value) is float and value.is_integer() and abs(value) < _FIRST_INEXACT:
            value = int(value)
        if type(value) is not int:
            raise _misfit(name, value, dtype)
        try:
            if is_signed:
                (<int64_t*>array.data)[index] = value
            else:
                (<uint64_t*>array.data)[index] = value
        except OverflowError:
            raise _misfit(name, value, dtype) from None
    return array


cdef object _strings(str name, list values):
    cdef Py_ssize_t index
    strings = np.empty(len(values), object)
    for index, value in enumerate(values):
        pace(index)
        strings[index] = value if type(value) is str else _from_base64(name, value)
    return strings


cdef bytes _from_base64(str name, value):
    if type(value) is not dict or len(value) != 1 or type(value.get("b64")) is not str:
        raise _misfit(name, value, np.dtype(object))
    text = "".join(value["b64"].split()).replace("-", "+").replace("_", "/").rstrip("=")  # Either alphabet, any wrapping.
    try:
        return a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError as cause:
        raise InputError(f"input {name!r} holds a b64 value that is not base64: {cause}") from None


cdef object _ragged(str name):
    return InputError(f"input {name!r} is ragged: its lists must all have the same depth and length")


cdef object _misfit(str name, value, dtype):
    if type(value) is list or cnp.PyArray_CheckExact(value):
        return _ragged(name)
    came = "null" if value is None else "an object" if type(value) is dict else repr(value)[:50]
    return InputError(f"input {name!r} holds {'strings' if dtype.hasobject else dtype.name}, but has {came}")
