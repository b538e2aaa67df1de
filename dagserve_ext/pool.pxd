cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.clock cimport Clock, Watched
from dagserve_ext.heap cimport Entry, Heap
from dagserve_ext.threads cimport Crew, Parker


cpdef enum PoolKind:
    STEP  # Runs the nodes of the requests that came in through one step.
    GATE  # Runs one op's replicas, and whatever their results make ready.
    DEDICATED  # A user's `Pool`: its tasks run nowhere else.
    COURIER  # Hands results to futures and event loops when no worker is at hand.


cdef class Driver
cdef class WorkerPool


cdef class Task(Entry):
    cdef WorkerPool pool
    cdef Driver owner  # The waiting caller, which may run this itself.
    cdef Driver driver  # Set while running.
    cdef bint waiting  # Scheduled and unclaimed. A task may be listed in several places; this decides who runs it.

    cdef int schedule(self, Driver here) except -1
    cdef int claim(self) except -1
    cdef int run(self, Driver here) except -1
    cdef int crash(self, error, Driver here) except -1
    cdef object context_on(self, Driver here)
    cdef bint starts_request(self) noexcept


@cython.final
cdef class Loan:
    cdef WorkerPool pool
    cdef Py_ssize_t requests

    cpdef void repay(self) noexcept


@cython.final
cdef class WorkerPool:
    cdef PoolKind kind
    cdef Py_ssize_t limit
    cdef Py_ssize_t active  # Permits in use, by this pool's threads or by guests.
    cdef Py_ssize_t loaned  # Permits whose holders wait for a call that they made.
    cdef Py_ssize_t abandoned  # Threads left in ops that timed out.
    cdef Py_ssize_t queued_bytes  # Intermediate values that wait for a replica.
    cdef bint waking, stopping
    cdef Heap queue
    cdef list idle
    cdef object initializer
    cdef Crew crew
    cdef Clock clock

    cdef int push(self, Task task) except -1
    cdef int kick(self) except -1
    cdef bint admits(self, Task task) noexcept
    cdef bint is_congested(self) noexcept
    cdef bint outranks(self, Task task) noexcept
    cdef Task _next(self)


@cython.final
cdef class Driver(Watched):
    cdef Task first  # Mostly there is only this one, and no list is made.
    cdef list rest
    cdef Py_ssize_t head  # Where the rest begin.
    cdef Py_ssize_t unoffered  # How many of the last tasks have not been put in their pools' queues too.
    cdef WorkerPool home  # A worker's own pool, or the pool of the step that a caller called.
    cdef WorkerPool permit
    cdef Driver worker  # For a caller: the worker whose thread it is on, if any.
    cdef Loan loan
    cdef Task current
    cdef Parker parker
    cdef object interrupt  # A Ctrl-C that struck while a caller ran a task.
    cdef int64_t time  # The latest reading of the clock, kept because a reading costs as much as a small op.
    cdef unsigned int turns, turns_seen, forks
    cdef bint is_worker, sleeping, abandoned, has_left
    cdef bint serial  # A caller that runs all of its request itself, for a debugger.

    cdef int add(self, Task task) except -1
    cdef bint may_run(self, Task task) noexcept
    cdef int expose(self, bint slow) except -1
    cdef int offer(self) except -1
    cdef int perform(self, Task task) except -1
    cdef bint run_next(self) except -1
    cdef int sleep(self) except -1
    cdef int wake(self) except -1
    cdef int leave(self) except -1
    cdef Loan lend(self)
    cdef int abandon(self) except -1
    cdef Task _pop(self)
    cdef int _work(self, Task task, WorkerPool permit) except -1


cdef Driver new_driver(WorkerPool home, Driver outer)
cdef Driver current_driver()
cdef void set_current_driver(Driver driver) noexcept
cdef bint is_interrupt(error, Driver here) except -1
