"""Getting work onto an event loop from any thread.

`call_soon_threadsafe` runs Python code and gives up the GIL for every callback. A mailbox does neither, so the
scheduler's bookkeeping may use it, and the loop is woken once however much has come.
"""

import os
import weakref
from collections import deque
from contextvars import Context

cimport cython
from cpython.contextvars cimport PyContext_Enter, PyContext_Exit
from cpython.object cimport PyObject
from posix.unistd cimport close, read, write


cdef extern from "Python.h":
    PyObject *current_context "PyThreadState_Get()->context"

cdef object _mailboxes = weakref.WeakValueDictionary()  # By the id of a loop, which its mailbox keeps alive.
cdef object _latest = weakref.ref(Mailbox.__new__(Mailbox))


@cython.final
cdef class Alarm(Timer):
    cdef Mailbox mailbox

    cdef int fire(self) except -1:
        self.mailbox.alarm = None
        self.mailbox.ring()


@cython.final
cdef class Mailbox:
    """The loop watches a pipe, and so keeps this until it is closed."""

    def __cinit__(self):
        self.reader = self.writer = -1

    def __init__(self, loop):
        self.loop, self.actions = loop, deque()
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        Context().run(loop.add_reader, self.reader, self._empty)  # Or it would keep the first caller's variables.

    def __dealloc__(self):
        self._close_pipe()

    cdef void _close_pipe(self) noexcept:
        if self.reader >= 0:
            close(self.reader)
            close(self.writer)
            self.reader = self.writer = -1

    cpdef int post(self, action) except -1:
        """Have the loop call `action`, at the latest after the next `ring`."""
        self.actions.append(action)

    cpdef int ring(self) except -1:
        if self._claim_ring():
            write(self.writer, <char *>b"!", 1)

    cdef int ring_by(self, Clock clock, int64_t due) except -1:
        """Ring at `due`, unless somebody does before."""
        cdef Alarm alarm = Alarm() if self.alarm is None else None
        if alarm is not None and self.alarm is None and self.actions and not self.rung:
            self.alarm, alarm.mailbox = alarm, self
            clock.arm(alarm, due)

    cdef int ring_without_gil(self) except -1:
        if self._claim_ring():
            self.ringers += 1
            with nogil:
                write(self.writer, <char *>b"!", 1)
            self.ringers -= 1

    cdef bint _claim_ring(self) except -1:
        if self.rung or not self.actions:
            return False
        self.rung = True
        if self.alarm is not None:
            self.alarm.leave_heap()
            self.alarm = None
        return True

    def _empty(self):
        # What comes meanwhile waits for the loop's next turn. So does the rest if an action raises.
        cdef char rings[16]
        # An action may run the loop again from within, which can only call this if its context is free to be entered.
        context = <object>current_context
        PyContext_Exit(context)
        try:
            for _ in range(len(self.actions)):
                if self.actions:
                    self.actions.popleft()()
        finally:
            PyContext_Enter(context)
        if not self.actions:
            self.rung = False
            read(self.reader, rings, sizeof(rings))


cpdef Mailbox mailbox_of(loop):
    """Call this on the loop's own thread, or before it runs."""
    global _latest
    cdef Mailbox mailbox = _latest()
    if mailbox is None or mailbox.loop is not loop:
        mailbox = _mailboxes.get(id(loop))
        if mailbox is None:
            _close_pipes_of_closed_loops()
            mailbox = _mailboxes[id(loop)] = Mailbox(loop)
        _latest = weakref.ref(mailbox)
    return mailbox


cdef int _close_pipes_of_closed_loops() except -1:
    """An error's traceback keeps its call's mailbox, so a program that keeps errors would run out of files."""
    cdef Mailbox mailbox
    for reference in _mailboxes.valuerefs():
        mailbox = reference()
        if mailbox is not None and mailbox.loop.is_closed() and not mailbox.ringers:
            mailbox._close_pipe()
            _mailboxes.pop(id(mailbox.loop), None)
