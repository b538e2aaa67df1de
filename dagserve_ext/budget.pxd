cdef class Budget:
    cdef Py_ssize_t total
    cdef readonly Py_ssize_t _held

    cpdef int take(self, Py_ssize_t size, own=*) except -1
    cpdef int give_back(self, Py_ssize_t size) except -1
