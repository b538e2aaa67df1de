"""One run of an op's function: on a thread of ours, or launched elsewhere (an event loop, an executor)."""

from contextvars import ContextVar

cimport cython
from cpython.contextvars cimport get_value_no_default

from dagserve_ext.calls cimport may_begin, note_run_time, runs_serially
from dagserve_ext.deadlock cimport shared_loop, start_waiting, stop_waiting
from dagserve_ext.pool cimport Task
from dagserve_ext.threads cimport NEVER, now

# Ops that run on no thread of ours find their call here.
cdef object _launched = ContextVar("dagserve_call")


cdef Call calling_op(Driver driver):
    """The call of the op that this thread is inside, if any."""
    if driver is not None:
        return <Call>driver.current if isinstance(driver.current, Call) else None
    handle = get_value_no_default(_launched)
    return <Call>handle[0] if handle else None


def forget_calling_op():
    _launched.set(None)


cdef class Lender(Runner):
    """A runner that has functions to invoke.

    `pool` pins them to its threads. A `launcher` runs them elsewhere: its `launch(invocation, function, args, kwargs)`
    returns at once, with a way to cancel, and sees to it that `invocation.resolve` is called.
    """

    def __init__(self, str name, WorkerPool pool, launcher):
        Runner.__init__(self, name)
        self.pool = pool
        self.launcher = launcher

    cdef Invocation invocation(self, function, tuple args, dict kwargs):
        cdef Invocation call = Invocation.__new__(Invocation)
        call.lender, call.function, call.args, call.kwargs = self, function, args, kwargs
        return call

    cdef int take_back(self, Py_ssize_t replica, Driver here) except -1:
        """The function has really returned, whatever became of its call."""


@cython.final
cdef class FunctionRunner(Lender):
    """A function with no limit on concurrent calls."""

    cdef object target

    def __init__(self, str name, function, WorkerPool pool=None, launcher=None, bint quick=False):
        Lender.__init__(self, name, pool, launcher)
        self.slow = not quick
        self.target = function
        self.width = 0 if pool is None else pool.limit
        if pool is None and launcher is None:
            self.function = function

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        cdef Invocation call = self.invocation(self.target, args, kwargs)
        call.open(self, parent, slot, here)
        if self.pool is not None or self.launcher is not None:
            call.count_queued(args, kwargs)
        if self.launcher is None or runs_serially(call):
            call.pool = self.pool
            call.ready(here)
            return 0
        try:
            call.run(here)
        except Exception as error:
            call.crash(error, here)


@cython.final
cdef class Cancellation(Task):
    cdef object canceller

    cdef int run(self, Driver here) except -1:
        self.canceller()

    cdef int crash(self, error, Driver here) except -1:
        pass  # The work then runs to its end, which is safe.


cdef class Invocation(Call):
    cdef int run(self, Driver here) except -1:
        cdef Lender lender = self.lender
        cdef tuple args = self.args
        cdef dict kwargs = self.kwargs
        function = self.function
        if function is None:
            return 0
        if self.held is None and self.pool is not None and lender.pool is not None:
            if self.pool is not lender.pool or self.is_held_back():  # Back from waiting in its request's pool, or off to it.
                self.pool = self.scope.pool if self.pool is lender.pool else lender.pool
                return self.ready(here)
        self.args = self.kwargs = None
        if not may_begin(self):
            self.function = None
            return lender.take_back(self.replica, here)
        if lender.launcher is not None and here is not None and here.serial:
            function, args, kwargs = lender.launcher.run_here, (function, args, kwargs or {}), None
        elif lender.launcher is not None:
            if (self.scope.depth or self.held is not None) and lender.launcher.uses_shared_loop:
                start_waiting(self, shared_loop())
            self.canceller = lender.launcher.launch(self, function, args, kwargs or {})
            if self.done:
                self.release()
            return 0
        self.begin(here.time)
        self.uncount_queued()
        here.expose(lender.slow)
        value = function(*args) if kwargs is None else function(*args, **kwargs)
        args = kwargs = None
        here.time = now()
        note_run_time(lender, here.time - self.began)
        self.conclude(value, None, here)

    cdef int crash(self, error, Driver here) except -1:
        self.conclude(None, error, here)

    cdef int conclude(self, value, error, Driver here) except -1:
        if self.function is None:
            return 0
        self.function = self.canceller = None
        if self.handle is not None:
            self.handle.clear()
        try:
            self.end(value, error, here)  # First, because a batch's rows are copied out of the replica's buffers.
        finally:
            self.lender.take_back(self.replica, here)

    cdef int release(self) except -1:
        cdef Cancellation task
        canceller = self.canceller
        self.canceller = None
        if self.held is not None and self.runner is not None and self.args is not None and self.function is not None:
            self.function = None  # It took a replica without a ticket, and now will not run.
            self.lender.take_back(self.replica, None)
        if self.awaited is not None:
            stop_waiting(self)
        if canceller is not None and self.function is not None:
            task = Cancellation()
            task.canceller, task.pool = canceller, self.scope.courier
            task.schedule(None)

    # For launchers, on any thread.

    def context(self):
        """A new context to run the function in."""
        context = self.context_on(None)
        self.handle = [self]
        context.run(_launched.set, self.handle)
        return context

    def proceed(self):
        """Call just before the function. If this is false, the function must not run."""
        if not may_begin(self):
            return False
        self.begin(now())
        self.uncount_queued()
        return True

    def resolve(self, value, error):
        self.conclude(value, error, None)

    def is_over(self):
        return self.done

    def seconds_left(self):
        """Until nobody waits for the result, or None. A batch has no deadline itself, and lasts for its last call."""
        cdef Call call, parent = self.parent
        deadline = self.scope.deadline
        if deadline == NEVER and parent is not None and parent.runner is None and parent.scope.context is None:
            deadline = max([call.scope.deadline for call in parent.superiors()], default=NEVER)
        return None if deadline == NEVER else (deadline - now()) / 1e9

    def request_priority(self):
        return self.scope.priority

    def may_be_awaited_by_an_op(self):
        return self.scope.depth > 0 or self.held is not None

    def is_awaited_by_an_op(self):
        """Whether an op made this call, or waits for its replica."""
        return self.scope.depth > 0 or self.lender.nested_tickets > 0
