"""Deciding whether two settings are the same, in value and in type, and keeping them so for a batch."""

import copy

cimport cython
cimport numpy as cnp

from dagserve_ext.nests cimport is_ordinary, rebuild

cnp.import_array()

cdef int MAX_DEPTH = 16
cdef Py_ssize_t SMALL = 256  # Larger containers and arrays are compared only when two calls could otherwise fuse.


class NoCommonSetting(Exception):
    """Its message says why the calls have to run apart."""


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


cdef object common_setting(ours, list others):
    """A value equal to all of these, and which stays so if one call ends early and its caller changes its own."""
    try:
        common = _apart(ours, others, 0)
    except Exception as cause:
        raise NoCommonSetting("their settings cannot be copied") from cause
    if common is not ours:
        key = setting_key(ours)
        if any([setting_key(theirs) != key for theirs in others]):
            raise NoCommonSetting("their settings differ")
    return common


cdef object _apart(ours, list others, int depth):
    """A copy that goes only as deep as the calls have changeable objects of their own."""
    if _is_hashable(ours) or all([theirs is ours or _is_same_view(ours, theirs) for theirs in others]):
        return ours
    if depth > 4 * MAX_DEPTH:
        raise RecursionError
    if isinstance(ours, (dict, list, tuple)) and is_ordinary(ours):
        places = list(ours) if isinstance(ours, dict) else range(len(ours))
        items = [_apart(ours[place], [_item(theirs, place) for theirs in others], depth + 1) for place in places]
        return rebuild(ours, items)
    twin = copy.copy(ours)
    if twin is not ours and (attributes := _attributes(ours)):
        if getattr(twin, "__dict__", None) is getattr(ours, "__dict__", ()):  # Its `__setstate__` adopted them.
            object.__setattr__(twin, "__dict__", dict(vars(ours)))
        for name, value in _apart(attributes, [_attributes(theirs) for theirs in others], depth + 1).items():
            object.__setattr__(twin, name, value)
    return twin


cdef object _item(container, place):
    """Attributes that an object's `==` ignores may be built differently in each."""
    if isinstance(container, dict):
        return container.get(place)
    return container[place] if isinstance(container, (list, tuple)) and place in range(len(container)) else None


cdef dict _attributes(value):
    state = object.__getstate__(value)
    in_dict, in_slots = state if type(state) is tuple else (state, {})
    return (in_dict or {}) | in_slots


cdef bint _is_hashable(value) except -1:
    """Python's sign that what a value equals never changes."""
    try:
        hash(value)
    except Exception:
        return False
    return True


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
