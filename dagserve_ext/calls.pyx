"""The tree of calls that a request is, and the runners that make them.

A `Runner` is a started step. Starting it gives a `Call`, a child of the call that asked. A call ends exactly once:
by `end`, which reports to its parent, or by `abort` from above. Ending is bookkeeping alone; user code runs in tasks.

Any allocation or dropped reference can run a finalizer, and so let another thread in. Code here therefore changes
state first, frees afterwards, and looks at `done` again after anything that could have yielded.
"""

from concurrent.futures import CancelledError

cimport cython
from cpython.contextvars cimport PyContext_Copy, PyContext_New
from cpython.dict cimport PyDict_Update
from cpython.pythread cimport PyThread_get_thread_ident

from dagserve_ext.counters cimport record
from dagserve_ext.nests cimport count_bytes
from dagserve_ext.threads cimport after

cdef object CANCELLED = CancelledError("the request was cancelled, or failed elsewhere")


cdef object cancellation():
    return CANCELLED


cpdef int add_note(error, str note) except -1:
    try:
        if note not in getattr(error, "__notes__", ()):  # An op may raise one exception object many times.
            error.add_note(note)
    except Exception:  # A frozen exception takes no notes, and still has to arrive.
        pass


cdef str describe_work(list calls):
    """Say which ops are running under `calls`, or failing that, which are waited for."""
    cdef Call call, leaf
    running, queued = {}, {}
    for call in calls:
        for leaf in call.descendants():
            if leaf.runner is not None and not leaf.runner.children:
                (running if leaf.began else queued)[repr(leaf.runner.name)] = None
    if running:
        return f"still running: {', '.join(running)}"
    return f"still waiting for: {', '.join(queued) or 'its turn'}"


@cython.final
cdef class Version:
    """One version of a model. It stays loaded for as long as a request has it pinned."""


@cython.final
cdef class Scope:
    """What the calls of one request share."""

    cdef Scope copy(self):
        cdef Scope scope = Scope.__new__(Scope)
        scope.deadline, scope.priority, scope.depth, scope.order = self.deadline, self.priority, self.depth, self.order
        scope.context, scope.ledger, scope.caller = self.context, self.ledger, self.caller
        scope.pool, scope.courier, scope.node_deadline = self.pool, self.courier, self.node_deadline
        scope.pins, scope.record = self.shared_pins(), self.record
        return scope

    cdef dict shared_pins(self):
        cdef dict pins
        if self.pins is None or self.borrows_pins:
            pins = {}
            if self.pins is None or self.borrows_pins:
                if self.pins is not None:
                    PyDict_Update(pins, self.pins)  # Unlike the method, it cannot start a collection.
                self.borrows_pins, self.pins = False, pins
        return self.pins

    cdef Version pin(self, Runner runner):
        """The version of `runner` that this request has seen, or else the current one. None once it has closed."""
        cdef dict pins
        if self.pins is None:
            self.pins, self.borrows_pins = runner.lone_pin, True
            return runner.version
        if (version := self.pins.get(runner)) is not None:
            return version
        pins = self.shared_pins()
        return pins.get(runner) if runner.version is None else pins.setdefault(runner, runner.version)


cdef class Runner:
    def __init__(self, str name, children=()):
        cdef Runner child
        self.name = name
        self.children = tuple(dict.fromkeys(children))
        self.slow = 1
        self.versioned = tuple({each: None for child in self.children for each in child.versioned})
        for child in self.children:
            self.has_deadline |= child.has_deadline
            self.width = max(self.width, child.width)

    def measure(self, Counters overall, str note):
        """Count this runner's calls in `overall`, and add `note` to its errors."""
        self.overall = overall
        self.note = note

    cdef int start(self, Call parent, Py_ssize_t slot, tuple args, dict kwargs, Driver here) except -1:
        """Begin a child of `parent`, without running user code. `kwargs` may be None."""
        raise NotImplementedError

    cdef int hurry(self, int change) except -1:
        """Count the users that are closing, for whom partial batches must not wait."""
        for child in self.children:
            (<Runner>child).hurry(change)

    cdef Counters counters_in(self, dict ledger):
        cdef Counters share
        if ledger is None or self.overall is None:
            return self.overall
        if ledger is self.share_ledger:
            return self.share
        share = ledger.get(self.overall) or ledger.setdefault(self.overall, Counters(self.overall))
        self.share, self.share_ledger = share, ledger
        return share


cdef class Resource:
    """Something that `capacity` calls can hold at once. `problem` explains a deadlock on it."""

    def __init__(self, Py_ssize_t capacity, str problem):
        self.capacity = capacity
        self.problem = problem


cdef class Call(Task):
    cdef int attach(self, Call parent, Py_ssize_t slot) except -1:
        self.slot = slot
        if self.scope is None:
            self.scope = parent.scope
        if parent.done:
            self.done = True
            return 0
        self.parent = parent
        if parent.first_child is not None:
            self.next_sibling = parent.first_child
            self.next_sibling.previous_sibling = self
        parent.first_child = self

    cdef int open(self, Runner runner, Call parent, Py_ssize_t slot, Driver here) except -1:
        self.runner = runner
        self.created = time_on(here)
        if runner.overall is not None:
            self.counters = runner.counters_in(parent.scope.ledger)
        self.attach(parent, slot)

    cdef int ready(self, Driver here) except -1:
        """Have `run` called."""
        cdef Scope scope = self.scope
        if self.done:
            return 0
        if self.pool is None:
            self.pool = scope.pool
        self.owner = None if self.is_held_back() else scope.caller
        self.depth, self.priority, self.order = scope.depth, scope.priority, scope.order
        self.schedule(here)

    cdef void begin(self, int64_t moment) noexcept:
        """User code is about to run: this call and those above it are no longer queued."""
        cdef Call call = self
        while call is not None and not call.began:
            call.began = moment
            if call.scope.record is not None:
                call.thread = PyThread_get_thread_ident()
            call = call.parent

    cdef int end(self, value, error, Driver here) except -1:
        """Finish with `value`, or with `error` if that is not None."""
        cdef Call parent
        if self.done:
            return 0
        self.done = True
        parent = self._detach()
        if self.counters is not None:
            self._count(time_on(here), value, error)
        if error is not None:
            self._abort_children(self.reason or CANCELLED)
            if self.runner is not None and self.runner.note is not None:
                if parent is None or not parent.names_child(self.slot, self.runner):
                    add_note(error, self.runner.note)
        self.retire()
        self.report(parent, value, error, here)

    cdef int abort(self, reason) except -1:
        """Nobody wants the result any more. What is queued is dropped; an op that is running runs to its end."""
        cdef bint late = isinstance(reason, TimeoutError)
        if self.done:
            return 0
        self.done = True
        self.reason = reason
        self._detach()
        if self.counters is not None and self.began:
            self._count(now(), None, reason if late else None)
        if late and self.driver is not None and self.scope.node_deadline:
            self.driver.abandon()
        self._abort_children(reason)
        self.retire()

    cdef int retire(self) except -1:
        """Leave the tree and let go of everything. Calls that an op made and did not wait for carry on."""
        self.done = True
        self._detach()
        while self.first_child is not None:
            self.first_child._detach()
        self.uncount_queued()
        self.release()

    cdef int _count(self, int64_t ended, value, error) except -1:
        cdef int64_t began = self.began or ended
        cdef Record log = self.scope.record  # Held here, since adding may yield to its publisher.
        record(self.counters, began - self.created, ended - began, ended, error is not None)
        if log is not None:
            log.add(
                self.runner.name, self.runner.has_parts, self.thread, self.created, began, ended, value, error, self.batches
            )

    cdef Call _detach(self):
        cdef Call keep = self, parent = self.parent
        if self.waiting:
            self.claim()
        if parent is not None:
            if self.previous_sibling is None:
                parent.first_child = self.next_sibling
            else:
                self.previous_sibling.next_sibling = self.next_sibling
            if self.next_sibling is not None:
                self.next_sibling.previous_sibling = self.previous_sibling
            keep.parent = keep.next_sibling = keep.previous_sibling = None
        return parent

    cdef int _abort_children(self, reason) except -1:
        cdef Call child
        while self.first_child is not None:
            child = self.first_child
            child.abort(reason)

    cdef int count_queued(self, tuple args, dict kwargs) except -1:
        """This call has to wait for something scarce. If its arguments are intermediate values, they hold back others."""
        cdef Py_ssize_t size = 0 if self.starts_request() else count_bytes(args, 3) + count_bytes(kwargs, 3)
        if not self.done:
            self.queued_bytes += size
            self.scope.pool.queued_bytes += size

    cdef int uncount_queued(self) except -1:
        if self.queued_bytes:
            self.scope.pool.queued_bytes -= self.queued_bytes
            self.queued_bytes = 0
            self.scope.pool.kick()

    cdef bint is_held_back(self) noexcept:
        """Whether this would start a request while too much is queued. Its own pool keeps it until that changes."""
        return self.scope.pool.is_congested() and self.starts_request() and not runs_serially(self)

    cdef list descendants(self):
        cdef list found = [self]
        cdef Call call, child
        for call in found:
            child = call.first_child
            while child is not None:
                found.append(child)
                child = child.next_sibling
        return found

    cdef list ancestors(self):
        """This call and all that wait for it."""
        cdef list found = [self]
        cdef set seen = set()
        cdef Call call
        for call in found:
            for superior in call.superiors():
                if superior not in seen:
                    seen.add(superior)
                    found.append(superior)
        return found

    cdef int crash(self, error, Driver here) except -1:
        self.end(None, error, here)

    cdef object context_on(self, Driver here):
        if self.scope.context is None:
            return PyContext_New()
        return None if here is not None and here is self.scope.caller else PyContext_Copy(self.scope.context)

    cdef bint starts_request(self) noexcept:
        cdef Call call = self
        while call.parent is not None:
            call = call.parent
        return not call.began and not self.scope.depth

    # What subclasses fill in.

    cdef list superiors(self):
        cdef Call parent = self.parent
        return [] if parent is None else [parent]

    cdef int report(self, Call parent, value, error, Driver here) except -1:
        if parent is not None and not parent.done:
            parent.child_ended(self.slot, value, error, here)

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        self.end(value, error, here)

    cdef bint names_child(self, Py_ssize_t slot, Runner runner) noexcept:
        """Whether this call adds a note of its own that names `runner`."""
        return False

    cdef int release(self) except -1:
        """The call is over, one way or the other."""


@cython.final
cdef class Expiry(Timer):
    cdef TimedCall call

    cdef int fire(self) except -1:
        cdef TimedCall call = self.call
        call.cut_short(call.timeout_error(), None)


cdef class TimedCall(Call):
    """A call with a scope of its own, which ends it when the scope's deadline passes."""

    cdef int limit(self, double timeout) except -1:
        cdef Expiry timer
        cdef int64_t deadline = after(timeout)
        self.timeout = -1
        if deadline < self.scope.deadline:
            self.scope.deadline = deadline
            self.timeout = max(timeout, 0)
        if self.scope.deadline != NEVER:
            timer = Expiry()
            if not self.done:
                timer.call = self
                self.timer = timer
                self.scope.pool.clock.arm(timer, self.scope.deadline)

    cdef int cut_short(self, error, Driver here) except -1:
        """End with `error`, and tell calls made by running ops why."""
        reason = type(error)(*error.args)
        if not self.done:
            self.reason = reason
            self.end(None, error, here)

    cdef object timeout_error(self):
        limit = "its caller's deadline" if self.timeout < 0 else f"its timeout of {self.timeout:g} s"
        return TimeoutError(f"{self.runner.name!r} ran past {limit}; {describe_work([self])}")

    cdef int child_ended(self, Py_ssize_t slot, value, error, Driver here) except -1:
        if error is None and expired(self.scope):  # An op that holds the GIL can outrun the timer.
            self.cut_short(self.timeout_error(), here)
        else:
            self.end(value, error, here)

    cdef int release(self) except -1:
        if self.timer is not None:
            self.scope.pool.clock.disarm(self.timer)
            self.timer = None
