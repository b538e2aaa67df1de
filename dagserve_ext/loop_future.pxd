cimport cython

from dagserve_ext.mailbox cimport Mailbox


@cython.final
cdef class LoopFuture:
    cdef Mailbox mailbox
    cdef object wake_task, task_context
    cdef tuple cancellation  # The arguments of its `CancelledError`, once it is cancelled.
    cdef bint finished, resumed
    cdef public bint _asyncio_future_blocking

    cdef int finish(self) except -1
