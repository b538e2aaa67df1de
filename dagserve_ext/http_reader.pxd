from dagserve_ext.http_exchange cimport Exchange


cdef class Reader:
    cdef object routes, parser
    cdef Exchange exchange  # The one whose body is being read.
    cdef bint has_begun
    cdef bytes url
    cdef dict headers
    cdef Py_ssize_t head_bytes

    cdef int start_reading(self) except -1
    cdef int feed(self, data) except -1
    cdef int filled(self, Py_ssize_t size) except -1
    cdef bytes decline_upgrade(self)
    cdef int head_came(self, Exchange exchange) except -1
    cdef int request_came(self, Exchange exchange) except -1
