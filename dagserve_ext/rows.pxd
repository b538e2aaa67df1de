cimport cython


@cython.final
cdef class Rows:
    cdef object template  # The nest with a marker for each column, and settings in place.
    cdef list columns  # The arrays and lists that hold rows.
    cdef list labels  # What to call each column in an error.
    cdef list fills  # Each column's padding value, where there is padding at all.
    cdef list settings  # A call's `Whole` markers for what might change, if there are any.
    cdef list key  # Calls fuse if their keys are equal.
    cdef object fingerprint  # The key's hash, if it is known.
    cdef Py_ssize_t count
    cdef bint is_ours  # A result that nothing else can read or change.


@cython.final
cdef class Layout:
    cdef str name
    cdef tuple names
    cdef Py_ssize_t positional_only
    cdef object rest_name, result_label
    cdef frozenset shared, keyword_only
    cdef dict pad
    cdef bint is_engine, on_device
    cdef Rows usual  # The last call of nothing but plain arrays, with empty ones in their place.

    cdef Rows read_call(self, tuple args, dict kwargs)
    cdef Rows read_result(self, result, Py_ssize_t expected)
    cdef tuple gather(self, list slices, Py_ssize_t total)
    cdef object own_template(self, Rows result)
    cdef object answer_from(self, Rows result, Py_ssize_t start, Py_ssize_t count)
    cdef object _read(self, Rows rows, value, name, label, fill, bint whole, int depth)


cdef class Slice:
    cdef Rows rows
    cdef Py_ssize_t start, count


cdef object build_result(template, list columns)
cdef str show_label(label)
