"""What `acall` awaits: a future-like object, in asyncio's terms, for one task and with no value.

Any thread can finish it. The mailbox then resumes the task itself, where a real future would take the loop another turn.
"""

cimport cython


@cython.final
cdef class LoopFuture:
    cdef int finish(self) except -1:
        """The mailbox then has to be rung."""
        resume = self._resume
        if not self.finished:
            self.finished = True
            self.mailbox.post(resume)

    def _resume(self):
        wake_task, context = self.wake_task, self.task_context
        self.resumed, self.wake_task, self.task_context = True, None, None
        if wake_task is not None:
            context.run(wake_task, self)

    def __await__(self):
        return self

    def __next__(self):
        if self.resumed:
            raise StopIteration
        self._asyncio_future_blocking = True
        return self

    # What a task asks of that which it awaits.

    def get_loop(self):
        return self.mailbox.loop

    def add_done_callback(self, wake_task, *, context):
        self.wake_task, self.task_context = wake_task, context

    def cancel(self, msg=None):
        if self.resumed or self.cancellation is not None:
            return False
        self.cancellation = () if msg is None else (msg,)
        self.finish()
        self.mailbox.ring()
        return True

    def result(self):
        if self.cancellation is not None:
            from asyncio import CancelledError

            raise CancelledError(*self.cancellation)
