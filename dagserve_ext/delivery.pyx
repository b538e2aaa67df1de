"""Handing results to callers that do not block: futures and event loops."""

import logging
import weakref

cimport cython

from dagserve_ext.deadlock cimport block_loop, on_shared_loop
from dagserve_ext.pool cimport Driver, Task

cdef object _mailboxes = weakref.WeakValueDictionary()  # By the id of a loop, which its mailbox keeps alive.
cdef object _latest_mailbox = weakref.ref(Mailbox())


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
        self.cancelled = True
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


@cython.final
cdef class LoopRequest(Request):
    """Its asyncio `future` only says when; `take` gives the outcome."""

    cdef int notify(self, Driver here) except -1:
        cdef Mailbox mailbox = self.mailbox
        if mailbox is None:
            return 0
        self.mailbox = None
        mailbox.futures.append(self.future)
        if len(mailbox.futures) == 1:
            _deliver(mailbox.ring, self, here)

    def take(self):
        return self.result()

    def cancel(self):
        self.mailbox = None
        self.withdraw()


@cython.final
cdef class Mailbox:
    """The finished calls of one event loop. However many there are, the loop is woken once."""

    def ring(self):
        try:
            self.loop.call_soon_threadsafe(self.empty)
        except RuntimeError:  # The loop is closed, so nobody waits.
            self.futures = []

    def empty(self):
        cdef list futures, fresh = []
        futures, self.futures = self.futures, fresh
        for future in futures:
            if not future.done():
                future.set_result(None)


cdef Mailbox mailbox_of(loop):
    global _latest_mailbox
    cdef Mailbox mailbox = _latest_mailbox()
    if mailbox is None or mailbox.loop is not loop:
        mailbox = _mailboxes.get(id(loop))
        if mailbox is None:
            mailbox = _mailboxes[id(loop)] = Mailbox()
            mailbox.loop, mailbox.futures = loop, []
        _latest_mailbox = weakref.ref(mailbox)
    return mailbox
