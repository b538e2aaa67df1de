"""The per-element loops of the wire protocols. NumPy's own would turn null into NaN, "1" into 1 and 1.5 into 1."""

from binascii import a2b_base64

import numpy as np

from dagserve_ext.errors import InputError

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_Size
from cpython.float cimport PyFloat_AS_DOUBLE
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from dagserve_ext.narrowing cimport narrow_doubles
from dagserve_ext.wire_limits cimport MAX_RANK

cnp.import_array()

cdef object _FLOAT64 = np.dtype(np.float64), _INT64 = np.dtype(np.int64), _UINT64 = np.dtype(np.uint64)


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
        array = nested if dtype is None else _cast(nested, dtype)
        if array is not None:
            return array
        nested = nested.tolist()  # The way below finds the value at fault.
    first = nested
    while type(first) is list:
        if len(shape) == MAX_RANK:
            raise InputError(f"input {name!r} is nested more than {MAX_RANK} deep")
        shape.append(len(<list>first))
        first = (<list>first)[0] if first else None
        if cnp.PyArray_CheckExact(first):
            first = first.tolist()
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


cdef object _cast(cnp.ndarray wide, cnp.dtype dtype):
    """From 64-bit numbers. None if that would change a value."""
    if wide.descr is dtype:
        return wide
    if dtype.type_num == cnp.NPY_FLOAT32 and wide.descr is _FLOAT64:
        return narrow_doubles(wide)
    if dtype.kind == b"O" or (dtype.kind in b"biu" and wide.descr is _FLOAT64):
        return None
    narrow = _forced(wide, dtype)
    return None if _changed(wide, narrow).any() else narrow


cdef object _forced(wide, dtype):
    with np.errstate(all="ignore"):
        return wide.astype(dtype)


cdef object _changed(wide, narrow):
    return narrow != wide if narrow.dtype.kind in "biu" else np.isfinite(narrow) != np.isfinite(wide)


cdef int _flatten(str name, nested, list shape, Py_ssize_t axis, list values) except -1:
    if cnp.PyArray_CheckExact(nested):
        nested = nested.tolist()
    if axis == len(shape):
        values.append(nested)
    elif type(nested) is not list or len(<list>nested) != shape[axis]:
        raise _ragged(name)
    elif axis + 1 == len(shape):
        values.extend(<list>nested)
    else:
        for part in <list>nested:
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
    if dtype.kind == b"O":
        return np.fromiter([_string(name, value) for value in values], dtype, count)
    if dtype.kind == b"b":
        for value in values:
            if type(value) is not bool and (type(value) is not int or value not in (0, 1)):
                raise _misfit(name, value, dtype)
        return np.array(values, dtype)
    if dtype.kind == b"i" or dtype.kind == b"u":
        wide = _integers(name, values, dtype)
    else:
        array = wide = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT64, 0)
        for index in range(count):
            (<double*>array.data)[index] = _real(name, values[index], dtype)
    narrow = _cast(wide, dtype)
    if narrow is None:
        raise _misfit(name, values[_changed(wide, _forced(wide, dtype)).argmax()], dtype)
    return narrow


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
        value = values[index]
        if type(value) is float and value.is_integer() and abs(value) < 2**53:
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


cdef object _string(str name, value):
    if type(value) is str:
        return value
    if type(value) is not dict or len(value) != 1 or type(value.get("b64")) is not str:
        raise _misfit(name, value, None)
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
    return InputError(f"input {name!r} holds {'strings' if dtype is None else dtype.name}, but has {came}")


def split_strings(str name, const unsigned char[::1] data, Py_ssize_t count):
    """`count` strings, each after its length in four little-endian bytes."""
    cdef Py_ssize_t at = 0, size = data.shape[0], length
    cdef list strings = []
    while len(strings) < count and size - at >= 4:
        length = data[at] | data[at + 1] << 8 | data[at + 2] << 16 | <uint32_t>data[at + 3] << 24
        if length > size - at - 4:
            break
        strings.append((<const char*>&data[0])[at + 4:at + 4 + length])
        at += 4 + length
    if len(strings) != count or at != size:
        raise InputError(
            f"the {size} bytes of {name!r} do not hold as many strings as its shape says, each after a 4-byte length"
        )
    return np.fromiter(strings, object, count)


def join_strings(list items):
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


def are_strings(list items):
    for item in items:
        if not isinstance(item, (bytes, str)):
            return False
    return True
