"""Handing results to callers that do not block: futures and event loops."""

import logging

cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.calls cimport cancellation
from dagserve_ext.deadlock cimport block_loop, on_shared_loop
from dagserve_ext.mailbox cimport Mailbox
from dagserve_ext.pool cimport Driver, Task

cdef int64_t QUICK_CALL = 250_000
cdef int64_t LONGEST_DELAY = 1_000_000


cdef class Delivery(Task):
    """Runs Python code that may call the user's callbacks, so it cannot be part of the bookkeeping."""

    cdef object action

    cdef int run(self, Driver here) except -1:
        action, self.action = self.action, None
        action()

    cdef int crash(self, error, Driver here) except -1:
        if self.action is not None:  # No thread could be started for it.
            self.run(here)
        else:
            logging.getLogger("dagserve").error("a future's callback raised", exc_info=error)


cdef int _deliver(action, Request request, Driver here) except -1:
    cdef Delivery task = Delivery.__new__(Delivery)
    task.action, task.pool = action, request.scope.courier
    task.schedule(here)


@cython.final
cdef class FutureRequest(Request):
    cdef int release(self) except -1:
        if self.future is not None and not self.cancelled:
            self.debtor = self.entrance
            self.debtor.undelivered += 1
        Request.release(self)

    cdef int notify(self, Driver here) except -1:
        if self.debtor is not None:
            _deliver(self._settle, self, here)

    def _settle(self):
        cdef Entrance entrance = self.debtor
        future, value, error = self.future, self.value, self.error
        self.debtor = self.future = self.value = self.error = None
        try:
            self.publish()
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)
        finally:
            entrance.undelivered -= 1
            entrance.wake_drainers()

    def cancel(self):
        """Drop the call if none of it has run. True only the first time."""
        if self.done or self.began or self.cancelled:
            return False
        self.cancelled, self.reason = True, cancellation()  # From here on none of it begins, whoever gets the GIL.
        self.withdraw()
        self.future = None
        return True

    def abandon(self):
        self.withdraw()

    def has_begun(self):
        return self.began != 0

    def before_blocking(self):
        if on_shared_loop() and not self.done:
            block_loop(self)

    def after_blocking(self):
        if on_shared_loop():
            self.held = None


cdef inline bint _has_nothing_else(Driver here) noexcept:
    return here is not None and here.is_worker and here.first is None and not here.home.queue.size


@cython.final
cdef class Ring(Task):
    """Wakes a loop once the worker knows what it does next.

    If that is more quick work, the results go some at a time, or the two threads would trade the GIL for each. If it is
    nothing, the GIL is freed first: on a shared core the loop would else be switched in only to wait for it. Meanwhile
    the worker counts as on its way to its pool, so the loop's next call wakes nobody.
    """

    cdef Mailbox mailbox
    cdef bint may_wait

    cdef int run(self, Driver here) except -1:
        if self.may_wait and here.first is not None:
            self.mailbox.ring_by(here.home.clock, here.time + LONGEST_DELAY)
        elif not _has_nothing_else(here) or here.home.waking:
            self.mailbox.ring()
        else:
            here.home.waking = True
            self.mailbox.ring_without_gil()
            here.home.waking = False

    cdef int crash(self, error, Driver here) except -1:
        self.mailbox.ring()


@cython.final
cdef class LoopRequest(Request):
    """Its `future` only says when; `take` gives the outcome."""

    cdef int notify(self, Driver here) except -1:
        cdef LoopFuture future = self.future
        cdef Ring task
        if future is None:
            return 0
        future.finish()
        if future.mailbox.rung or not _has_nothing_else(here):
            return future.mailbox.ring()
        task = Ring.__new__(Ring)
        task.mailbox, task.pool = future.mailbox, self.scope.courier
        task.may_wait = here.time - self.began < QUICK_CALL
        task.schedule(here)

    def take(self):
        return self.result()

    def cancel(self):
        self.future = None
        self.withdraw()
