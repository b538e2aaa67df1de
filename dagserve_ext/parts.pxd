cimport cython

from dagserve_ext.rows cimport Layout, Rows, Slice


@cython.final
cdef class Parts:
    cdef Layout layout
    cdef object template  # With the shared outputs of the part that has the first row.
    cdef list labels  # Of the first part to arrive.
    cdef list places  # For each column: an array for all of the call's rows or None, and the parts that are not in it.
    cdef dict counts  # Each part's rows, by its first.
    cdef Py_ssize_t answered
    cdef bint are_built_differently

    cdef bint add(self, Slice piece, Rows result, Py_ssize_t at) except -1
    cdef object joined(self)
