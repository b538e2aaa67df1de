from dagserve_ext.budget cimport Budget


cdef class Request:
    cdef readonly str method
    cdef readonly str path  # As it was sent, still percent-encoded, without its query.
    cdef readonly dict headers  # By lower-case name, in bytes.
    cdef public object body
    cdef readonly object timeout


cdef class Exchange(Request):
    cdef object routes, route
    cdef Budget budget
    cdef Py_ssize_t limit, held
    cdef readonly object fault
    cdef bint is_last
    cdef Py_ssize_t missing  # The bytes of a body of declared length that have not come yet.
    cdef object room  # For those of a large one, which go from the socket straight to where its tensors will lie.
    cdef bytearray pieces

    cdef int open(self, routes) except -1
    cpdef int receive(self, bytes piece) except -1
    cdef int filled(self, Py_ssize_t size) except -1
    cdef bint ends_soon(self) except -1
    cdef int refuse(self, error) except -1
    cdef bint is_slow_to_decode(self) except -1
    cdef int refuse_unless_cancelled(self, error) except -1
    cdef int keep(self, Py_ssize_t size) except -1
    cpdef int hold(self, str what, size, Py_ssize_t beside=*) except -1
    cpdef int close(self) except -1
