"""Working on the arrays inside nests of tuples, lists and dicts."""

import copy
from collections import OrderedDict

cimport numpy as cnp

from dagserve_ext.device_views cimport DeviceView

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_View(cnp.ndarray array, void *dtype, void *subtype)

ctypedef object (*Change)(object)

cdef int MAX_DEPTH = 200  # Deeper containers pass as they are, which bounds the C stack.
cdef dict _protected = {}  # By id: how many users vouch for a container.


cdef int note_protected(values, int change) except -1:
    """Spare `read_only` from searching these results of its own again, while their holder keeps them alive."""
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            count = _protected.pop(<size_t><void *>value, 0) + change
            if count:
                _protected[<size_t><void *>value] = count


cpdef object read_only(value):
    """`value` with read-only views for its arrays. A container with none to change is kept, not copied."""
    return _change_arrays(value, _read_only_view, False, None, 0)


cpdef object own_copy(value):
    """`value` in new containers, with copies for its arrays."""
    return _change_arrays(value, _copy, True, None, 0)


cpdef object snapshot(value):
    """`value` as it is now: new containers, and read-only copies of its arrays."""
    return _change_arrays(value, _read_only_copy, True, None, 0)


cpdef object fresh_read_only(value):
    """`value` in new containers, with views of its read-only arrays that cannot be made writable."""
    return _change_arrays(value, _view, True, None, 0)


def change_leaves(value, change):
    """`value` with `change(leaf)` for whatever is not a container."""
    return _change_arrays(value, NULL, False, None, 0, change)


cdef tuple read_only_args(tuple args):
    return <tuple>read_only(args)


cdef dict read_only_kwargs(dict kwargs):
    return <dict>read_only(kwargs)


cpdef object rebuild(container, list items):
    """A container of the same type, and with the same keys, that holds `items`."""
    cdef list keys
    cdef Py_ssize_t index
    kind = type(container)
    if kind is tuple:
        return tuple(items)
    if kind is list:
        return items
    if kind is dict:
        keys = list(container)
        return {keys[index]: items[index] for index in range(min(len(keys), len(items)))}
    if isinstance(container, tuple):
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return _refill(copy.copy(container), items)


cdef object _refill(container, list items):
    if isinstance(container, list):
        container[:] = items
    else:
        for key, item in zip(list(container), items):
            container[key] = item
    return container


cdef bint is_ordinary(container) except -1:
    """Whether a copy can be made item by item. A subclass with its own way to store them may lose some, or refuse."""
    kind = type(container)
    if kind is list or kind is dict or kind is tuple:
        return True
    if isinstance(container, tuple):
        return hasattr(kind, "_make")
    return kind.__setitem__ in (list.__setitem__, dict.__setitem__, OrderedDict.__setitem__)


cpdef Py_ssize_t count_bytes(value, int depth) except -1:
    """Roughly the memory in the arrays and strings of `value`, down to `depth` containers."""
    cdef Py_ssize_t total = 0
    if cnp.PyArray_Check(value):
        return cnp.PyArray_NBYTES(<cnp.ndarray>value)
    if isinstance(value, DeviceView):
        return (<DeviceView>value).nbytes
    if isinstance(value, (bytes, bytearray, str)):
        return len(value)
    if depth and isinstance(value, (tuple, list, dict)):
        for item in list(value.values()) if isinstance(value, dict) else value:
            total += 8 + count_bytes(item, depth - 1)
    return total


cdef object _read_only_view(array):
    if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array):
        return array
    view = _view(array)
    cnp.PyArray_CLEARFLAGS(<cnp.ndarray>view, cnp.NPY_ARRAY_WRITEABLE)
    return view


cdef object _view(array):
    return PyArray_View(<cnp.ndarray>array, NULL, NULL)


cdef object _read_only_copy(array):
    array = array.copy()
    cnp.PyArray_CLEARFLAGS(<cnp.ndarray>array, cnp.NPY_ARRAY_WRITEABLE)
    return array


cdef object _copy(array):
    return array.copy()


cdef inline object _change_leaf(value, Change change, change_any):
    if change == NULL:
        return change_any(value)
    if cnp.PyArray_Check(value):
        return change(value)
    if not isinstance(value, DeviceView):
        return value
    # Marking is protection enough on a GPU, where an op gets a copy of a shared array.
    if change == _read_only_copy:
        (<DeviceView>value)._is_shared = True
    return (<DeviceView>value).as_shared()


cdef object _change_arrays(value, Change change, bint copy_containers, dict seen, int depth, change_any=None):
    cdef list items
    cdef bint is_changed = False
    cdef Py_ssize_t index
    if not isinstance(value, (tuple, list, dict)):
        return _change_leaf(value, change, change_any)
    if depth > MAX_DEPTH or (_protected and change == _read_only_view and <size_t><void *>value in _protected):
        return value
    if seen is not None and <size_t><void *>value in seen:  # Containers may hold themselves, or one another many times.
        return seen[<size_t><void *>value]
    result = _shallow_copy(value) if copy_containers and is_ordinary(value) else value
    copy_containers = copy_containers and (result is not value or (isinstance(value, tuple) and is_ordinary(value)))
    if seen is not None:
        seen[<size_t><void *>value] = result
    items = list(result.values() if isinstance(result, dict) else result)
    for index in range(len(items)):
        item = items[index]
        if isinstance(item, (tuple, list, dict)):
            if seen is None:
                seen = {<size_t><void *>value: result}
            item = _change_arrays(item, change, copy_containers, seen, depth + 1, change_any)
        else:
            item = _change_leaf(item, change, change_any)
        if item is not items[index]:
            items[index], is_changed = item, True
    if not is_changed:
        return result
    result = rebuild(value, items) if result is value else _refill(result, items)
    if seen is not None:
        seen[<size_t><void *>value] = result
    return result


cdef object _shallow_copy(container):
    if type(container) is list:
        return list(container)
    if type(container) is dict:
        return dict(container)
    try:
        return container if isinstance(container, tuple) else copy.copy(container)
    except TypeError:  # Such as an `OrderedDict` whose subclass needs arguments.
        return container
