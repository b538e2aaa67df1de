# cython: wraparound=True
"""Copying rows into and out of batches: `memcpy` for plain arrays, NumPy for the rest."""

from weakref import getweakrefcount

import numpy as np

cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy

from dagserve_ext.device_views cimport DeviceView
from dagserve_ext.nests cimport own_copy

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp *shape, cnp.dtype stolen, int fortran)
    bint PyDataType_REFCHK(cnp.dtype dtype)



cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(object value)
    PyObject *PySequence_Fast_GET_ITEM(object sequence, Py_ssize_t index)

cdef int DEEPEST_SEARCH = 8
cdef size_t RELEASE_GIL_BYTES = 1 << 20


cdef inline bint _is_plain(column):
    return (
        cnp.PyArray_CheckExact(column)
        and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>column)
        and not PyDataType_REFCHK((<cnp.ndarray>column).descr)
    )


cdef bint has_rows_like(column, cnp.ndarray model, Py_ssize_t rows):
    """Checked at the last moment, because a caller can reshape an array that it has submitted."""
    cdef cnp.ndarray array
    cdef int axis
    if not _is_plain(column):
        return False
    array = <cnp.ndarray>column
    if array.ndim != model.ndim or not array.ndim or array.shape[0] < rows:
        return False
    for axis in range(1, array.ndim):
        if array.shape[axis] != model.shape[axis]:
            return False
    return array.descr is model.descr or array.descr == model.descr


cdef bint is_unshared(value, int depth) except -1:
    """Whether the one reference that the caller holds is the only way to the arrays in `value`.

    An op that reuses a buffer keeps a reference to it, or gives a view of it. Any other result needs no copy.
    """
    cdef PyObject *item
    cdef Py_ssize_t index = 0
    if not (cnp.PyArray_Check(value) or isinstance(value, (tuple, list, dict, DeviceView))):
        return True
    if Py_REFCNT(value) != 1 or depth > DEEPEST_SEARCH:
        return False
    if type(value) is dict:
        while PyDict_Next(value, &index, NULL, &item):
            if not is_unshared(<object>item, depth + 1):
                return False
        return True
    if type(value) is tuple or type(value) is list:
        for index in range(len(value)):
            if not is_unshared(<object>PySequence_Fast_GET_ITEM(value, index), depth + 1):
                return False
        return True
    return (
        _is_plain(value)
        and cnp.PyArray_CHKFLAGS(<cnp.ndarray>value, cnp.NPY_ARRAY_OWNDATA | cnp.NPY_ARRAY_CARRAY)
        and not getweakrefcount(value)
    )


cdef cnp.ndarray empty_like(cnp.ndarray model, Py_ssize_t rows):
    cdef cnp.npy_intp shape[64]
    memcpy(shape, model.shape, model.ndim * sizeof(cnp.npy_intp))
    shape[0] = rows
    dtype = model.descr
    Py_INCREF(dtype)
    return PyArray_Empty(model.ndim, shape, dtype, False)


cdef inline void _copy(cnp.ndarray target, Py_ssize_t at, cnp.ndarray source, Py_ssize_t start, Py_ssize_t count) noexcept:
    cdef size_t row = cnp.PyArray_NBYTES(target) // target.shape[0] if count else 0
    cdef char *to = target.data + at * row
    cdef char *origin = source.data + start * row
    if count * row < RELEASE_GIL_BYTES:
        memcpy(to, origin, count * row)
    else:
        with nogil:
            memcpy(to, origin, count * row)


cdef object copy_rows(column, Py_ssize_t start, Py_ssize_t count):
    cdef cnp.ndarray rows
    if type(column) is list:
        return own_copy((<list>column)[start:start + count])
    if isinstance(column, DeviceView):  # No other call has these rows, and a view costs the GPU nothing.
        return (<DeviceView>column)._rows(start, count)
    if not _is_plain(column):
        return column[start:start + count].copy()
    rows = empty_like(<cnp.ndarray>column, count)
    _copy(rows, 0, <cnp.ndarray>column, start, count)
    return rows


cdef object room_for_rows(column, Py_ssize_t rows):
    return empty_like(<cnp.ndarray>column, rows) if _is_plain(column) and cnp.PyArray_NDIM(<cnp.ndarray>column) else None


cdef bint copy_rows_into(room, Py_ssize_t at, column, Py_ssize_t start, Py_ssize_t count) except -1:
    """False if `column` is not plain, or not like the plain array `room`."""
    if not has_rows_like(column, <cnp.ndarray>room, start + count):
        return False
    _copy(<cnp.ndarray>room, at, <cnp.ndarray>column, start, count)
    return True


cdef object stack_rows(list pieces, Py_ssize_t total, tuple fill):
    """Join (column, start, count) pieces into `total` rows, repeating the last. `fill` holds a padding value."""
    first = pieces[0][0]
    if isinstance(first, DeviceView):
        return first._joined(pieces, total)
    if (batch := room_for_rows(first, total)) is not None and stack_into(batch, pieces):
        return batch
    return _stack_slowly(pieces, total, fill)


cdef bint stack_into(batch, list pieces) except -1:
    """Fill a plain array with the pieces, repeating the last row. False if some piece is not plain, or not like it."""
    cdef cnp.ndarray target = <cnp.ndarray>batch
    cdef Py_ssize_t start, count, at = 0
    for column, start, count in pieces:
        if not copy_rows_into(target, at, column, start, count):
            return False
        at += count
    for start in range(at, target.shape[0]):
        _copy(target, start, target, at - 1, 1)
    return True


cdef bint _copy_short_rows(cnp.ndarray target, Py_ssize_t at, part) except -1:
    """The usual padding, of the second axis alone, leaves each row in one piece. False for any other."""
    cdef cnp.ndarray source = <cnp.ndarray>part
    cdef Py_ssize_t index
    if not _is_plain(part) or not cnp.PyArray_SIZE(source) or source.descr is not target.descr or source.ndim != target.ndim:
        return False
    for index in range(2, source.ndim):
        if source.shape[index] != target.shape[index]:
            return False
    cdef size_t row = cnp.PyArray_NBYTES(source) // source.shape[0]
    for index in range(source.shape[0]):
        memcpy(target.data + (at + index) * target.strides[0], source.data + index * row, row)
    return True


cdef object _stack_slowly(list pieces, Py_ssize_t total, tuple fill):
    parts = [column[start:start + count] for column, start, count in pieces]
    if any([len(part) != piece[2] for part, piece in zip(parts, pieces)]):
        raise ValueError("an input was resized while its call was queued")
    parts += [parts[-1][-1:]] * (total - sum(map(len, parts)))
    lists = [type(part) is list for part in parts]
    if all(lists):
        return [item for part in parts for item in part]
    if any(lists):
        raise ValueError("some are lists and some are arrays")
    if any([isinstance(part, np.ma.MaskedArray) for part in parts if not cnp.PyArray_CheckExact(part)]):
        return np.ma.concatenate(parts)
    if fill is None:
        same = all([part.dtype == parts[0].dtype for part in parts])
        return np.ascontiguousarray(np.concatenate(parts, dtype=parts[0].dtype if same else None))
    if parts[0].dtype.kind in "biu" and not float(fill[0]).is_integer():
        raise ValueError(f"{fill[0]} cannot pad {parts[0].dtype}")  # So the calls are run again, apart.
    batch = np.full((total, *map(max, zip(*[part.shape[1:] for part in parts]))), np.array(np.asarray(fill[0]).item(), parts[0].dtype))
    at = 0
    for part in parts:
        if not _copy_short_rows(batch, at, part):
            batch[(slice(at, at + len(part)), *map(slice, part.shape[1:]))] = part
        at += len(part)
    return batch
