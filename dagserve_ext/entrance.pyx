"""Where calls from outside become requests: admission, inheritance from a calling op, and draining."""

from dagserve_ext.errors import Closed, Overloaded

from cpython.contextvars cimport PyContext_CopyCurrent
from libc.math cimport INFINITY

from dagserve_ext.calls cimport Call, Scope, cancellation, describe_work
from dagserve_ext.counters cimport record_one
from dagserve_ext.deadlock cimport on_shared_loop, shared_loop
from dagserve_ext.invocation cimport Invocation, calling_op
from dagserve_ext.pool cimport current_driver
from dagserve_ext.records cimport new_record
from dagserve_ext.threads cimport NEVER, Parker, after, now

cdef int64_t _requests = 0
cdef object _to_host = None


def download_inner_arguments_with(to_host):
    """Once a step has a GPU, an op may pass device arrays to a step that has none."""
    global _to_host
    _to_host = to_host


cdef class Request(TimedCall):
    """The root of a tree of calls. One that an op made hangs under that op's call, but only to be aborted with it."""

    cdef int report(self, Call parent, value, error, Driver here) except -1:
        if self.scope.record is not None:
            self.scope.record.ended, self.scope.record.error = now(), error
        self.value, self.error, self.settled = value, error, True
        self.notify(here)

    cdef int _count(self, int64_t ended, value, error) except -1:
        """As for a node, being cancelled is no failure."""
        cdef bint failed = error is not None and type(error) is not type(cancellation())
        record_one(self.counters, 0, ended - self.created, ended, failed)

    cdef int abort(self, reason) except -1:
        self.cut_short(type(reason)(*reason.args), None)

    cdef int notify(self, Driver here) except -1:
        if self.waiter is not None:
            self.waiter.wake()

    cdef object result(self):
        value, error = self.value, self.error
        self.value = self.error = None
        self.publish()
        if error is not None:
            raise error
        return value

    cdef int publish(self) except -1:
        record = self.scope.record
        if record is not None:
            self.scope.record = None
            record.publish()

    cdef int withdraw(self) except -1:
        """The caller has gone."""
        if not self.done:
            self.abort(cancellation())
            self.publish()

    cdef int release(self) except -1:
        cdef Entrance entrance = self.entrance
        self.leave_heap()
        TimedCall.release(self)
        if self.loan is not None:
            self.loan.repay()
            self.loan = None
        if self.admitted:
            entrance.leave(self)
        self.entrance = self.lease = self.runner = self.scope.pins = None


cdef class Entrance:
    """One step's door, from its start to its close. A `ledger` counts the steps inside apart from their other users."""

    def __init__(self, Py_ssize_t max_pending, WorkerPool pool, WorkerPool courier, dict ledger):
        self.max_pending, self.pool, self.courier, self.ledger = max_pending, pool, courier, ledger
        self.drainers, self.hurried = [], set()
        self.line = Heap()

    def install(self, lease, Runner runner, Bindings bindings):
        """Send new requests to `runner`. Each keeps `lease` until it ends."""
        previous = self.lease, self.runner, self.bindings  # Freed only once all three are replaced.
        self.lease, self.runner, self.bindings = lease, runner, bindings
        return previous[0]

    cdef bint is_full(self) noexcept:
        return self.pending >= self.max_pending

    cdef int enter(self, Request request, tuple args, dict kwargs, timeout, priority, bint helps) except -1:
        """Admit and start `request`. If it has a waiter, wait for room; that waiter runs tasks if it `helps`."""
        global _requests
        cdef Driver outer = current_driver()
        cdef Call parent = calling_op(outer)
        if parent is not None and _to_host is not None and (self.runner.resident is None or self.runner.has_parts):
            args, kwargs = _to_host((args, kwargs))
        cdef Scope scope = Scope.__new__(Scope)
        scope.context = PyContext_CopyCurrent()
        _requests += 1
        scope.order, scope.deadline = _requests, NEVER
        scope.ledger, scope.pool, scope.courier = self.ledger, self.pool, self.courier
        if parent is not None:
            scope.deadline, scope.priority, scope.depth = parent.scope.deadline, parent.scope.priority, parent.scope.depth + 1
            scope.pins = parent.scope.shared_pins()
        elif outer is not None:  # A future's callback, which holds a worker just as an op does.
            scope.depth = 1
        if priority is not None:
            scope.priority = priority
        scope.record = new_record(self.runner.name, scope.order, None if parent is None else parent.scope.record, scope.context)
        if parent is not None and parent.reason is not None:
            raise type(parent.reason)(*parent.reason.args)
        if self.closed and (parent is None or self.lease is None):
            raise Closed(f"{self.runner.name!r} is closed; call start() to use it again")
        cdef Runner runner = self.runner
        request.scope, request.entrance, request.lease, request.runner = scope, self, self.lease, runner
        request.created = now()
        if scope.depth or not self.is_full():  # Admitted work is never refused further in.
            self._admit(request)
        elif request.waiter is None:
            raise Overloaded(f"{self.runner.name!r} already has {self.max_pending} calls, its max_pending")
        else:
            request.priority, request.order = scope.priority, scope.order
            self.line.push(request)
        try:
            if parent is not None and not parent.done:
                request.attach(parent, 0)
                if outer is None:
                    (<Invocation>parent).lender.launcher.note_inner_call(parent)
            if outer is not None:
                request.loan = outer.lend()
            if timeout is not None or scope.deadline != NEVER:
                request.limit(INFINITY if timeout is None else timeout)
            # Inside an op, the waiter could not give up on time.
            if helps and (request.waiter.serial or (scope.deadline == NEVER and not runner.has_deadline)):
                scope.caller = request.waiter
            if scope.depth and request.waiter is not None and on_shared_loop():
                request.held = shared_loop()
            while not request.admitted and not request.done:
                request.waiter.sleep()
            if scope.caller is not None:
                scope.caller.time = max(scope.caller.time, request.created)  # Sleeping has read the clock.
            if not request.done:
                for versioned in runner.versioned:
                    scope.pin(<Runner>versioned)
                runner.start(request, 0, args, kwargs, scope.caller)
        except Exception as error:
            request.end(None, error, None)
        except BaseException:
            request.withdraw()
            raise

    cdef list _admitted(self):
        cdef list requests = []
        cdef Request request = self.newest
        while request is not None:
            requests.append(request)
            request = request.older
        return requests

    cdef int _admit(self, Request request) except -1:
        if self.newest is not None:
            request.older, self.newest.newer = self.newest, request
        self.newest = request
        self.pending += 1
        request.admitted = True

    cdef int leave(self, Request request) except -1:
        cdef Request other
        if request.older is not None:
            request.older.newer = request.newer
        if request.newer is None:
            self.newest = request.older
        else:
            request.newer.older = request.older
        request.older = request.newer = None
        request.admitted = False
        self.pending -= 1
        if self.line.size and not self.is_full() and not self.closed:
            other = <Request>self.line.top()
            self.line.remove(other)
            self._admit(other)
            other.waiter.wake()
        if self.drainers:
            self.wake_drainers()

    cdef int wake_drainers(self) except -1:
        if not self.pending and not self.undelivered:
            for parker in self.drainers:
                (<Parker>parker).wake()

    # Closing, in the order of these methods.

    def shut(self):
        """Refuse new calls, and stop the admitted ones from waiting for fuller batches."""
        cdef Request request
        if self.closed:
            return
        self.closed = True
        self.hurry()
        while self.line.size:
            request = <Request>self.line.top()
            self.line.remove(request)
            request.end(None, Closed(f"{self.runner.name!r} was closed while this call waited for its turn"), None)
            request = None  # Not between the next test and its update.

    cpdef int hurry(self) except -1:
        """Let no partial batch wait from now on. Admitted calls may be on an older graph, or in steps that their ops called."""
        cdef Call call
        runners = {self.runner}
        for request in self._admitted():
            runners.update([call.runner for call in (<Call>request).descendants() if isinstance(call, Request)])
        for runner in runners:
            if runner is not None and runner not in self.hurried and self.lease is not None:
                self.hurried.add(runner)
                (<Runner>runner).hurry(1)

    def is_awaited_here(self):
        """Whether draining on this thread could wait for this very thread."""
        cdef Driver driver = current_driver()
        cdef Call call = calling_op(driver)
        if call is None:
            return driver is not None or on_shared_loop()
        return on_shared_loop() or any([
            isinstance(above, Request) and (<Request>above).entrance is self for above in call.ancestors()
        ])

    def drain(self, double seconds):
        """Wait for the admitted calls to end. False if time ran out."""
        cdef int64_t until = after(seconds)
        cdef Parker parker = Parker()
        self.drainers.append(parker)
        try:
            while (self.pending or self.undelivered) and now() < until:
                parker.park_interruptibly(until)
                self.hurry()
        finally:
            self.drainers.remove(parker)
        return not self.pending and not self.undelivered

    def evict(self):
        """Fail the calls that remain, and give up the lease."""
        cdef Request request
        lease, self.lease = self.lease, None
        requests = self._admitted()
        work = describe_work(requests)
        for request in requests:
            request.cut_short(Closed(f"{self.runner.name!r} was closed before this call finished; {work}"), None)
        while self.hurried:
            (<Runner>self.hurried.pop()).hurry(-1)
        return lease
