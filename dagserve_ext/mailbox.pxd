cimport cython


@cython.final
cdef class Mailbox:
    cdef object loop
    cdef object actions
    cdef int reader, writer
    cdef bint rung
    cdef int ringers  # Threads that are writing to the pipe without the GIL.
    cdef object __weakref__

    cpdef int post(self, action) except -1
    cpdef int ring(self) except -1
    cdef void ring_without_gil(self) noexcept
    cdef void _close_pipe(self) noexcept
    cdef bint _claim_ring(self) noexcept


cpdef Mailbox mailbox_of(loop)
