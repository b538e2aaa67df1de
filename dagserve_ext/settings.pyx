"""Deciding whether two settings are the same, in value and in type."""

import numpy as np

cimport cython
cimport numpy as cnp

cnp.import_array()

cdef int MAX_DEPTH = 16
cdef Py_ssize_t SMALL = 256  # Larger containers and arrays are compared only when two calls could otherwise fuse.


cdef object setting_key(value):
    """A hashable key that raises nothing, equal for two values only if an op could not tell them apart."""
    return _key(value, 0, True)


cdef object _key(value, int depth, bint lazy):
    kind = type(value)
    if value is None or kind is str or kind is int or kind is bool or kind is bytes:
        return kind, value
    if kind is float or kind is complex:
        return kind, repr(value)  # Tells -0.0 from 0.0, and lets NaN equal itself.
    if cnp.PyArray_CheckExact(value) or isinstance(value, cnp.generic):
        if lazy and value.size > SMALL:
            return Deferred(value, (value.dtype, value.shape))
        content = _key(value.tolist(), depth + 1, False) if value.dtype.hasobject else value.tobytes()
        return kind, value.dtype, value.shape, content
    if depth < MAX_DEPTH and (kind is dict or kind is list or kind is set or isinstance(value, (tuple, frozenset))):
        if lazy and len(value) > SMALL:
            return Deferred(value, (kind, len(value)))
        return kind, tuple([_key(item, depth + 1, lazy) for item in (list(value.items()) if kind is dict else value)])
    return Opaque(value)


cdef bint stay_equal(ours, theirs) except -1:
    """Whether two equal settings are sure to remain so, whatever is done to one of them."""
    if ours is theirs or type(ours) in (str, int, bool, bytes, float, complex) or isinstance(ours, (np.number, np.bool_)):
        return True
    if type(ours) is tuple:
        return all([stay_equal(mine, yours) for mine, yours in zip(ours, theirs)])
    return _is_same_view(ours, theirs)


cdef bint _is_same_view(ours, theirs) except -1:
    """Each request has a read-only view of its own on a shared array."""
    return (
        cnp.PyArray_CheckExact(ours)
        and cnp.PyArray_CheckExact(theirs)
        and cnp.PyArray_DATA(<cnp.ndarray>ours) == cnp.PyArray_DATA(<cnp.ndarray>theirs)
        and (ours.dtype, ours.shape, ours.strides) == (theirs.dtype, theirs.shape, theirs.strides)
    )


@cython.final
cdef class Deferred:
    """A large setting. The same object, the usual case, costs nothing to compare."""

    cdef object value, outline

    def __init__(self, value, outline):
        self.value, self.outline = value, outline

    def __hash__(self):
        return hash(self.outline)

    def __eq__(self, other):
        if type(other) is not Deferred:
            return False
        theirs = (<Deferred>other).value
        if self.value is theirs or _is_same_view(self.value, theirs):
            return True
        try:
            return _key(self.value, 0, False) == _key(theirs, 0, False)
        except RuntimeError:  # One of the calls has ended, and its caller is changing the setting.
            return False


@cython.final
cdef class Opaque:
    """Any other object. Its own `==` decides, if that gives a plain yes."""

    cdef object value

    def __init__(self, value):
        self.value = value

    def __hash__(self):
        try:
            return hash(self.value)
        except Exception:
            return hash(type(self.value))

    def __eq__(self, other):
        if type(other) is not Opaque:
            return False
        theirs = (<Opaque>other).value
        try:
            return self.value is theirs or (type(self.value) is type(theirs) and (self.value == theirs) is True)
        except Exception:
            return False
