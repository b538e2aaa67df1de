cimport cython

from dagserve_ext.entrance cimport Entrance, Request
from dagserve_ext.loop_future cimport LoopFuture


@cython.final
cdef class FutureRequest(Request):
    cdef object future
    cdef Entrance debtor  # Counts this as undelivered.
    cdef readonly bint cancelled


@cython.final
cdef class LoopRequest(Request):
    cdef readonly LoopFuture future
