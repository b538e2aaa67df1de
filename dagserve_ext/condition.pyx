"""As much of `threading.Condition` as a `Future` uses. Making and waiting on the real one is half of what `submit` costs."""

from threading import RLock

cimport cython
from libc.stdint cimport int64_t

from dagserve_ext.threads cimport NEVER, Parker, after, now


@cython.final
@cython.no_gc
cdef class Condition:
    cdef object lock
    cdef tuple sleepers
    cdef int64_t notices

    def __cinit__(self):
        self.lock, self.sleepers = RLock(), ()

    def acquire(self):
        return self.lock.acquire()

    def release(self):
        self.lock.release()

    def __enter__(self):
        return self.lock.acquire()

    def __exit__(self, kind, error, traceback):
        self.lock.release()

    def wait(self, timeout=None):
        cdef int64_t until = NEVER if timeout is None else after(timeout), seen = self.notices
        cdef Parker parker = Parker()
        self.sleepers += (parker,)
        state = self.lock._release_save()
        try:
            while self.notices == seen and now() < until:
                parker.park_interruptibly(until)
        finally:
            self.lock._acquire_restore(state)
            self.sleepers = tuple([other for other in self.sleepers if other is not parker])
        return self.notices != seen

    def notify_all(self):
        self.notices += 1
        for parker in self.sleepers:
            (<Parker>parker).wake_in_turn()
