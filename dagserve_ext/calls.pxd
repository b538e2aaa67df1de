cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.clock cimport Timer
from dagserve_ext.counters cimport Counters
from dagserve_ext.pool cimport Driver, Task, WorkerPool
from dagserve_ext.records cimport Record
from dagserve_ext.threads cimport NEVER, now


cdef class Call
cdef class Runner


@cython.final
cdef class Version:
    cdef Runner runner
    cdef object keeper  # Keeps the runner's resources open.
    cdef int64_t serial
    cdef bint outdated


@cython.final
cdef class Scope:
    cdef int64_t deadline
    cdef double priority
    cdef int depth  # How many ops' calls this request was made from within.
    cdef int64_t order
    cdef object context  # None in a batch, which sees no caller's variables.
    cdef dict ledger  # The called step's own `Counters` for each step inside it.
    cdef Driver caller  # Set if the waiting caller runs tasks itself.
    cdef WorkerPool pool, courier
    cdef bint node_deadline  # The deadline is one node's: the request may outlive it.
    cdef dict pins  # The `Version` that this request sees of each versioned runner. Write only to `shared_pins()`.
    cdef bint borrows_pins  # They are one runner's `lone_pin`, which spares most requests a dict.
    cdef Record record  # Set while somebody listens.

    cdef Scope copy(self)
    cdef dict shared_pins(self)
    cdef Version pin(self, Runner runner)


cdef class Runner:
    cdef readonly str name
    cdef readonly bint has_deadline  # Some node inside has a timeout.
    cdef readonly Py_ssize_t width  # The most calls that a step inside can serve at once.
    cdef public Runner resident  # Its twin that takes and gives device arrays, if it has one.
    cdef bint has_parts  # Its calls are counted, but do no work of their own.
    cdef tuple children
    cdef tuple versioned  # The runners inside whose version can change,
    cdef Version version  # and for such a runner, the one that new requests get,
    cdef dict lone_pin  # also as {runner: version}. It is replaced, never changed.
    cdef object function  # Set if running this is no more than calling it, on any thread.
    cdef int64_t last_run
    cdef int slow  # Calls left until this counts as quick again.
    cdef str note
    cdef Counters overall, share
    cdef dict share_ledger

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1
    cdef int hurry(self, int change) except -1
    cdef Counters counters_in(self, dict ledger)


cdef class Resource:
    cdef Py_ssize_t capacity
    cdef Py_ssize_t waiting_holders
    cdef str problem


cdef class Call(Task):
    cdef Call parent, first_child, next_sibling, previous_sibling
    cdef Py_ssize_t slot  # Tells the parent which of its children this is.
    cdef Scope scope
    cdef Runner runner
    cdef Counters counters
    cdef int64_t created, began
    cdef unsigned long thread  # Where it began, if it is recorded.
    cdef list batches  # Those that it shared, if it is recorded.
    cdef Py_ssize_t queued_bytes
    cdef bint done
    cdef object reason  # Why it was aborted.
    cdef Resource held, awaited

    cdef int attach(self, Call parent, Py_ssize_t slot) except -1
    cdef int open(self, Runner runner, Call parent, Py_ssize_t slot, Driver here) except -1
    cdef int ready(self, Driver here) except -1
    cdef void begin(self, int64_t moment) noexcept
    cdef int end(self, value, error, Driver here) except -1
    cdef int abort(self, reason) except -1
    cdef int retire(self) except -1
    cdef int count_queued(self, tuple args, dict kwargs) except -1
    cdef int uncount_queued(self) except -1
    cdef bint is_held_back(self) noexcept
    cdef list descendants(self)
    cdef list ancestors(self)
    cdef list superiors(self)
    cdef int report(self, Call parent, value, error, Driver here) except -1
    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1
    cdef bint names_child(self, Py_ssize_t slot, Runner runner) noexcept
    cdef int release(self) except -1
    cdef int _count(self, int64_t ended, value, error) except -1
    cdef Call _detach(self)
    cdef int _abort_children(self, reason) except -1


cdef class TimedCall(Call):
    cdef Timer timer
    cdef double timeout

    cdef int limit(self, double timeout) except -1
    cdef int cut_short(self, error, Driver here) except -1
    cdef object timeout_error(self)


cdef inline int64_t time_on(Driver here) noexcept:
    return now() if here is None else here.time


cdef inline bint runs_serially(Call call) noexcept:
    return call.scope.caller is not None and call.scope.caller.serial


cdef inline bint expired(Scope scope) noexcept:
    return scope.deadline != NEVER and now() >= scope.deadline


cdef inline bint may_begin(Call call) noexcept:
    """False also while an abort is on its way down to `call`, or a timer is about to start one. Ask just before `begin`."""
    if call.done or expired(call.scope):
        return False
    while call is not None and not call.began:
        if call.reason is not None:
            return False
        call = call.parent
    return True


cdef inline void note_run_time(Runner runner, int64_t elapsed) noexcept:
    runner.last_run = elapsed
    # An op is slow if waking another thread would have paid off.
    if elapsed > 50_000:
        runner.slow = 4
    elif runner.slow:
        runner.slow -= 1


cpdef int add_note(error, str note) except -1
cdef str describe_work(list calls)
cdef object cancellation()
