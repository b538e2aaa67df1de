"""Writing what protobuf's library would make a Python object for at every value, ten times more slowly."""

import numpy as np

from dagserve_ext.errors import InputError
from dagserve_ext.wire_arrays import from_json

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    LONGEST_VARINT = 10

cdef enum:  # The field numbers in an Example. Each message that holds one thing has it in field 1.
    ONLY = 1
    KEY = 1
    VALUE = 2
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3

cdef object _FLOAT32 = np.dtype(np.float32), _STRINGS = np.dtype(object)


def pack_varints(const uint64_t[::1] values):
    """The content of a packed field of integers."""
    cdef Py_ssize_t index, size = 0
    packed = np.empty(LONGEST_VARINT * values.shape[0], np.uint8)
    cdef unsigned char[::1] room = packed
    for index in range(values.shape[0]):
        size += write_varint(&room[size], values[index])
    return memoryview(packed[:size])


cdef inline Py_ssize_t write_varint(unsigned char* digits, uint64_t value) noexcept:
    cdef Py_ssize_t last = 0
    while value > 0x7F:
        digits[last] = value & 0x7F | 0x80
        value >>= 7
        last += 1
    digits[last] = value
    return last + 1


def serialize_example(dict features):
    """A `tf.train.Example` of parsed JSON, in which 1 and true are integers, 1.0 is a float and a string is bytes."""
    cdef list entries = []
    for name, value in features.items():
        feature = _feature(name, value if type(value) is list else [value])
        entries.append(_field(ONLY, _field(KEY, (<str>name).encode()) + _field(VALUE, feature)))
    return _field(ONLY, b"".join(entries)) if entries else b""


cdef bytes _feature(str name, list values):
    cdef bint has_floats = False, has_integers = False, has_objects = False
    for value in values:
        if type(value) is list:
            raise InputError(f"the feature {name!r} must be one value or a flat list")
        has_floats |= type(value) is float
        has_integers |= isinstance(value, int)
        has_objects |= type(value) is not str
    if has_floats:
        return _field(FLOAT_LIST, _field(ONLY, from_json(name, values, _FLOAT32).tobytes()))
    if has_integers:
        return _field(INT64_LIST, _field(ONLY, b"".join([_integer(name, value) for value in values])))
    if has_objects:
        values = from_json(name, values, _STRINGS).tolist()
    strings = [_field(ONLY, (<str>value).encode() if type(value) is str else value) for value in values]
    return _field(BYTES_LIST, b"".join(strings)) if strings else b""


cdef bytes _integer(str name, value):
    cdef unsigned char digits[LONGEST_VARINT]
    cdef int64_t number
    try:
        number = value
    except (TypeError, OverflowError):
        raise InputError(f"the feature {name!r} holds int64, but has {repr(value)[:50]}") from None
    return digits[:write_varint(digits, <uint64_t>number)]


cdef bytes _field(unsigned char number, bytes content):
    cdef unsigned char head[1 + LONGEST_VARINT]
    head[0] = number << 3 | 2
    cdef Py_ssize_t size = len(content), start = 1 + write_varint(head + 1, size)
    cdef bytes field = PyBytes_FromStringAndSize(NULL, start + size)
    memcpy(PyBytes_AS_STRING(field), head, start)
    memcpy(PyBytes_AS_STRING(field) + start, PyBytes_AS_STRING(content), size)
    return field
