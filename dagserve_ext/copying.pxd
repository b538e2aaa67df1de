cimport numpy as cnp


cdef bint is_unshared(value, int depth) except -1
cdef bint has_rows_like(column, cnp.ndarray model, Py_ssize_t rows)
cdef cnp.ndarray empty_like(cnp.ndarray model, Py_ssize_t rows)
cdef object stack_rows(list pieces, Py_ssize_t total, tuple fill)
cdef object copy_rows(column, Py_ssize_t start, Py_ssize_t count)
cdef object room_for_rows(column, Py_ssize_t rows)
cdef bint copy_rows_into(room, Py_ssize_t at, column, Py_ssize_t start, Py_ssize_t count) except -1
cdef bint stack_into(batch, list pieces) except -1
