from cpython.array cimport array
from libc.stdint cimport int64_t

from dagserve_ext.calls cimport Call, Resource
from dagserve_ext.counters cimport Counters
from dagserve_ext.heap cimport Heap
from dagserve_ext.invocation cimport Invocation, Lender
from dagserve_ext.pool cimport Driver, WorkerPool


cdef class Ticket(Call):
    cdef tuple args
    cdef dict kwargs
    cdef bint nested

    cdef int stop_queueing(self) except -1


cdef class Gate(Lender):
    cdef tuple functions
    cdef Py_ssize_t free
    cdef array spare  # A stack of the free replicas' numbers.
    cdef array taken_at
    cdef bint fuses
    cdef Counters usage
    cdef Heap queue
    cdef Resource replicas
    cdef WorkerPool own_pool
    cdef object prepare
    cdef object on_return
    cdef int64_t sequence
    cdef Py_ssize_t servers, nested_servers

    cdef Ticket new_ticket(self)
    cdef int linger(self, Driver here) except -1
    cdef int enqueue(self, Ticket ticket) except -1
    cdef Py_ssize_t _take_replica(self, Driver here) noexcept
    cdef bint _start_directly(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1
    cdef int hold_back(self, Ticket ticket) except -1
    cdef int _join_queue(self, Ticket ticket) except -1
    cdef Ticket head(self)
    cdef Py_ssize_t backlog(self) noexcept
    cdef Invocation take(self, function, Driver here)
    cdef int call_servers(self, Driver here, bint arriving) except -1
    cdef int serve(self, Driver here) except -1
    cdef bint _serves_itself(self, Driver here, Ticket head, bint arriving) except -1
