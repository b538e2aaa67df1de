cpdef object read_only(value)
cpdef object own_copy(value)
cpdef object snapshot(value)
cpdef Py_ssize_t count_bytes(value, int depth) except -1
cpdef object fresh_read_only(value)
cpdef object rebuild(container, list items)
cdef int note_protected(values, int change) except -1
cdef tuple read_only_args(tuple args)
cdef dict read_only_kwargs(dict kwargs)
cdef bint is_ordinary(container) except -1
