"""The four ways to call a step. They are compiled because a small pipeline costs less than a few lines of Python."""

from collections import deque
from contextvars import ContextVar

cimport cython
from cpython.contextvars cimport get_value_no_default
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t

from dagserve_ext.clock cimport Timer
from dagserve_ext.counters cimport Counters
from dagserve_ext.delivery cimport FutureRequest, LoopRequest
from dagserve_ext.entrance cimport Entrance, Request
from dagserve_ext.loop_future cimport LoopFuture
from dagserve_ext.mailbox cimport mailbox_of
from dagserve_ext.pool cimport Driver, current_driver, new_driver, set_current_driver

# By thread id: who records the steps that a pipeline's body calls.
cdef dict _tracers = {}
tracers = _tracers

cdef Py_ssize_t MIN_READ_AHEAD = 32
cdef int64_t QUICK_CALL = 100_000
cdef int64_t LONGEST_DOZE = 1_000_000
cdef object _get_running_loop = None  # Importing asyncio is slow, and many programs never need it.


cdef object _serial = ContextVar("dagserve_serial")
cdef bint _serial_was_used = False


def run_serially():
    """Have this context's calls do everything on the calling thread. Gives a function that undoes it."""
    global _serial_was_used
    _serial_was_used = True
    token = _serial.set(True)
    return lambda: _serial.reset(token)


cpdef bint is_serial() except -1:
    if not _serial_was_used:
        return False
    cdef Driver driver = current_driver()
    return (driver is not None and driver.serial) or get_value_no_default(_serial) is not None


cdef inline object _tracer():
    return _tracers.get(<unsigned long>PyThread_get_thread_ident()) if _tracers else None


cdef class Door:
    """Holds a step's entrance while it is started. A step and its `options` views share one."""

    cdef public Entrance entrance
    cdef readonly Counters requests  # Its own callers' calls, from end to end.

    def __cinit__(self):
        self.requests = Counters()


cdef class Caller:
    """The base of every step, which provides `_open()` to start itself."""

    cdef readonly Door _door
    cdef readonly object _timeout, _priority

    def _connect(self, Door door, timeout=None, priority=None):
        self._door, self._timeout, self._priority = door, timeout, priority

    cdef Entrance _started(self):
        cdef Entrance entrance = self._door.entrance
        if entrance is None or (entrance.bindings is not None and entrance.bindings.changed()):
            return None
        return entrance

    cdef Entrance _entrance(self, str method):
        if _tracers:
            self._refuse_in_body(method)
        return self._started() or self._open()

    def __call__(self, /, *args, **kwargs):
        cdef Entrance entrance
        cdef Driver driver, outer
        cdef Request request
        if _tracers and _tracer() is not None:
            return _tracer().add_call(self, args, kwargs)
        entrance = self._started()
        if entrance is None:
            entrance = self._open()
        outer = current_driver()
        driver = new_driver(entrance.pool, outer)
        request = Request.__new__(Request)
        request.waiter, request.counters = driver, self._door.requests
        driver.serial = is_serial()
        try:
            entrance.enter(request, args, kwargs or None, self._timeout, self._priority, True)
            set_current_driver(driver)
            while not request.settled and driver.interrupt is None:
                if not driver.run_next():
                    driver.sleep()
            if driver.interrupt is not None:
                raise driver.interrupt
        except BaseException:
            if request.entrance is not None:
                request.withdraw()
            driver.interrupt = request.error = None
            raise
        finally:
            set_current_driver(outer)
            driver.leave()
        return request.result()

    def _submit(self, future, tuple args, dict kwargs):
        cdef FutureRequest request = FutureRequest.__new__(FutureRequest)
        request.future, request.counters = future, self._door.requests
        self._entrance("submit").enter(request, args, kwargs or None, self._timeout, self._priority, False)
        return request

    def _submit_from_loop(self, tuple args, dict kwargs, Entrance entrance=None):
        """None if the step has to be started first, which must not happen on the loop, or if calls are serial."""
        global _get_running_loop
        cdef LoopRequest request = LoopRequest.__new__(LoopRequest)
        if entrance is None:
            entrance = self._started()
            if entrance is None or is_serial():
                return None
        if _get_running_loop is None:
            from asyncio import get_running_loop as _get_running_loop
        request.future, request.counters = LoopFuture.__new__(LoopFuture), self._door.requests
        request.future.mailbox = mailbox_of(_get_running_loop())
        entrance.enter(request, args, kwargs or None, self._timeout, self._priority, False)
        return request

    def _refuse_in_body(self, str method):
        if _tracer() is not None:
            raise _tracer().mistake(f"{method}() cannot be used in a pipeline's body", "Call the step, or use ds.each.")

    def _map(self, calls, bint ordered, bint return_exceptions):
        cdef Stream stream = Stream(self, calls, ordered)
        cdef Request request
        try:
            while True:
                request = stream.next_finished()
                if request is None:
                    return
                if isinstance(request.error, StopIteration):  # It would pass for the end of the results.
                    cause, request.error = request.error, RuntimeError("an op raised StopIteration")
                    request.error.__cause__ = cause
                    request.error.__notes__ = list(getattr(cause, "__notes__", ()))
                if return_exceptions and isinstance(request.error, Exception):
                    request.value, request.error = request.error, None
                yield request.result()
        finally:
            stream.withdraw()


@cython.final
cdef class StreamRequest(Request):
    cdef Stream stream

    cdef int notify(self, Driver here) except -1:
        cdef Stream stream = self.stream
        self.stream = None
        if not stream.ordered:
            stream.outstanding.discard(self)
            stream.queue.append(self)
        stream.note_finished(self, here)


@cython.final
cdef class Alarm(Timer):
    cdef Driver waiter

    cdef int fire(self) except -1:
        self.waiter.wake()


@cython.final
cdef class Stream:
    """The calls of one `map` that have been read ahead."""

    cdef Caller step
    cdef object calls  # None once exhausted.
    cdef object failure  # What reading the input raised. It waits for the results before it.
    cdef bint ordered
    cdef object queue  # In order, every request. Otherwise those that have finished,
    cdef set outstanding  # and the rest are here.
    cdef Driver waiter
    cdef Alarm alarm
    cdef Py_ssize_t window, unfinished, unseen

    def __init__(self, Caller step, calls, bint ordered):
        self.step, self.calls, self.ordered = step, calls, ordered
        self.queue, self.outstanding = deque(), set()
        self.alarm = Alarm()
        self.waiter = self.alarm.waiter = new_driver(None, None)
        self.window = 1

    cdef int note_finished(self, Request request, Driver here) except -1:
        """Quick results are taken some at a time, or the reader and the worker would trade the GIL for each."""
        self.unfinished -= 1
        self.unseen += 1
        if here is None or here.time - request.began > QUICK_CALL or self.unseen >= self.unfinished:
            self.waiter.wake()
        elif self.waiter.sleeping and self.alarm.heap is None:
            request.scope.pool.clock.arm(self.alarm, here.time + LONGEST_DOZE)

    cdef Request next_finished(self):
        cdef bint topped_up = False
        while True:
            # Read one item for each result, and more only while there is no result to give.
            if not (topped_up and self._has_result()) and self._has_room():
                self._read_one()
                topped_up = True
            elif self._has_result():
                return self.queue.popleft()
            elif self.queue or self.outstanding:
                self.unseen = 0
                self.waiter.sleep()
                self.alarm.leave_heap()
            elif self.failure is not None:
                raise self.failure
            else:
                return None

    cdef bint _has_result(self) except -1:
        return len(self.queue) and (<Request>self.queue[0]).settled

    cdef bint _has_room(self) except -1:
        cdef Py_ssize_t held = len(self.queue) + len(self.outstanding)
        cdef Entrance entrance = self.step._door.entrance
        if self.calls is None or held >= self.window:
            return False
        return not held or entrance is None or not entrance.is_full()

    cdef int _read_one(self) except -1:
        cdef StreamRequest request = StreamRequest.__new__(StreamRequest)
        cdef Entrance entrance
        request.stream, request.waiter, request.counters = self, self.waiter, self.step._door.requests
        try:
            args = next(self.calls, None)
            if args is None:
                self.calls = None
                return 0
            entrance = self.step._entrance("map")
            self.window = min(max(MIN_READ_AHEAD, 3 * entrance.runner.width, entrance.pool.limit), entrance.max_pending)
            if self.ordered:
                self.queue.append(request)
            else:
                self.outstanding.add(request)
            entrance.enter(request, args, None, self.step._timeout, self.step._priority, False)
            self.unfinished += 1
        except Exception as error:
            if self.queue and self.queue[len(self.queue) - 1] is request:
                self.queue.pop()
            self.outstanding.discard(request)
            self.calls, self.failure = None, error

    cdef int withdraw(self) except -1:
        for request in [*self.queue, *self.outstanding.copy()]:
            if (<Request>request).entrance is not None:
                (<Request>request).withdraw()
        self.failure = None
