cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.clock cimport Clock, Timer


@cython.final
cdef class Mailbox:
    cdef object loop
    cdef object actions
    cdef int reader, writer
    cdef bint rung
    cdef Timer alarm
    cdef int ringers  # Threads that are writing to the pipe without the GIL.
    cdef object __weakref__

    cpdef int post(self, action) except -1
    cpdef int ring(self) except -1
    cdef int ring_by(self, Clock clock, int64_t due) except -1
    cdef int ring_without_gil(self) except -1
    cdef void _close_pipe(self) noexcept
    cdef bint _claim_ring(self) except -1


cpdef Mailbox mailbox_of(loop)
