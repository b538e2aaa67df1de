"""Tasks, the pools that queue them and the threads that run them.

Waking a thread costs hundreds of small ops, so a thread keeps the tasks that it makes ready on a list of its own
(a `Driver`), whether it is a worker or a caller that waits. It offers them to their pools before an op known to be
slow; before any other op it has the clock watch it, and the clock offers them if it gets stuck.

The GIL is the only lock. Functions take `here`, the driver of the running thread, or None if that thread will not come
back for tasks.
"""

import threading

from dagserve_ext.errors import Error

cimport cython
from cpython.contextvars cimport PyContext_Enter, PyContext_Exit
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t

from dagserve_ext.threads cimport NEVER, after, now


cdef extern from *:
    "static _Thread_local PyObject *thread_driver;"
    PyObject *thread_driver

# While this much waits for replicas, no further request starts: a quick op cannot fill memory ahead of a slow model.
cdef Py_ssize_t MAX_QUEUED_BYTES = 128 << 20
cdef Py_ssize_t MAX_ABANDONED = 64
SPARE_THREAD_SECONDS = 10.0  # How long a thread idles before it ends, unless its pool would have none left waiting.
cdef unsigned int _forks = 0


def forget_drivers():
    """In a forked child, whose one thread is inside no request any more."""
    global _forks
    _forks += 1
    set_current_driver(None)


def lend_permit():
    """For a thread that is about to wait for a step to start. Gives a `Loan` to repay, or None."""
    cdef Driver driver = current_driver()
    return None if driver is None else driver.lend()


cdef bint is_interrupt(error, Driver here) except -1:
    """Whether `error` came from a signal, and so is meant for the caller on this thread and not for the op."""
    if here is None or here.is_worker:
        return False
    if isinstance(error, SystemExit):
        return threading.get_ident() == threading.main_thread().ident
    return isinstance(error, KeyboardInterrupt)


cdef Driver current_driver():
    return None if thread_driver == NULL else <Driver>thread_driver


cdef void set_current_driver(Driver driver) noexcept:
    global thread_driver
    cdef PyObject *previous = thread_driver
    thread_driver = NULL
    if driver is not None:
        Py_INCREF(driver)
        thread_driver = <PyObject *>driver
    Py_XDECREF(previous)


cdef int _drop_library_frames(error) except -1:
    """Have an op's traceback start at the op."""
    frames = BaseException.__traceback__.__get__(error)
    while frames is not None and frames.tb_next is not None and frames.tb_frame.f_code.co_filename.endswith(".pyx"):
        frames = frames.tb_next
    BaseException.with_traceback(error, frames)


cdef class Task(Entry):
    cdef int schedule(self, Driver here) except -1:
        cdef Driver owner = self.owner
        self.waiting = True
        if owner is not None and owner.may_run(self):
            owner.add(self)
            # Adding may yield, and a task that was scheduled before may meanwhile be taken by its old listing.
            if owner is here or not self.waiting or self.heap is not None:
                return 0
            if owner.sleeping or owner.serial:
                owner.wake()
                return 0
        if here is not None and here.is_worker and here.may_run(self):
            here.add(self)
        else:
            self.pool.push(self)

    cdef int claim(self) except -1:
        self.waiting = False
        if self.heap is not None:
            self.heap.remove(self)

    cdef int run(self, Driver here) except -1:
        raise NotImplementedError

    cdef int crash(self, error, Driver here) except -1:
        """`run` raised `error`, or no thread could be had for it."""
        raise NotImplementedError

    cdef object context_on(self, Driver here):
        """The `contextvars` context to run in, or None for the thread's own."""
        return None

    cdef bint starts_request(self) noexcept:
        return False


@cython.final
cdef class Errand(Task):
    cdef object action

    cdef int run(self, Driver here) except -1:
        action, self.action = self.action, None
        action(None)

    cdef int crash(self, error, Driver here) except -1:
        if self.action is not None:
            self.action(error)


@cython.final
cdef class Loan:
    """A worker's permit, open to nested calls while its op has some outstanding: it may be waiting for them."""

    cpdef void repay(self) noexcept:
        self.requests -= 1
        if not self.requests and self.pool is not None:
            self.pool.loaned -= 1


@cython.final
cdef class WorkerPool:
    """Runs up to `limit` tasks at once, on threads that it starts when they are needed, and ends when not."""

    def __init__(self, str name, PoolKind kind, Py_ssize_t limit, initializer=None):
        self.kind = kind
        self.limit = limit
        self.initializer = initializer
        self.queue = Heap()
        self.idle = []
        self.crew = Crew(name)
        self.clock = Clock(self.crew)

    def stop(self):
        """From now on threads end instead of idling. Late tasks still run."""
        self.stopping = True
        while self.idle:
            (<Parker>self.idle.pop()).wake()
        self.clock.stop()

    def join(self, seconds):
        self.crew.join(seconds)

    def run_soon(self, action, bint is_awaited=True):
        """Call `action`, which must raise nothing, on a thread of this pool. It is passed None, or why it cannot."""
        cdef Driver here = current_driver()
        cdef Errand errand = Errand()
        if is_awaited and here is not None and (here if here.is_worker else here.worker or here).permit is self:
            return action(None)
        errand.action, errand.pool, errand.depth = action, self, is_awaited
        errand.schedule(None)

    cdef int push(self, Task task) except -1:
        self.queue.push(task)
        self.kick()

    cdef int kick(self) except -1:
        """Get a thread coming if a task could run. One wakes at a time, and calls the next."""
        if self.waking or self._next() is None:
            return 0
        self.waking = True
        if self.idle:
            (<Parker>self.idle.pop()).wake()
        else:
            self.crew.start(self._serve, self._fail_to_start)

    cdef bint admits(self, Task task) noexcept:
        return self.active - (self.loaned if task.depth else 0) < self.limit

    cdef bint is_congested(self) noexcept:
        return self.queued_bytes > MAX_QUEUED_BYTES

    cdef bint outranks(self, Task task) noexcept:
        return self.queue.size and (<Entry>self.queue.entries[0]).priority > task.priority

    cdef Task _next(self):
        cdef Task task = <Task>self.queue.top()
        if task is None or not self.admits(task):
            return None
        return None if self.is_congested() and task.starts_request() else task

    def _serve(self):
        cdef Driver driver = new_driver(self, None)
        cdef Task task
        cdef int64_t until
        driver.is_worker = True
        driver.parker = Parker()
        set_current_driver(driver)
        try:
            if self.initializer is not None:
                self.initializer()
        except BaseException as error:
            set_current_driver(None)
            self._fail_to_start(error)
            return
        self.waking = False
        while True:
            task = self._next()
            if task is not None:
                driver.time = now()
                driver._work(task, self)
                task = None
                while driver.run_next():
                    pass
            elif self.stopping:
                break
            else:
                until = after(SPARE_THREAD_SECONDS) if self.idle and self.kind != DEDICATED else NEVER
                self.idle.append(driver.parker)
                driver.parker.park(until)
                if driver.parker not in self.idle:
                    self.waking = False
                else:  # The time is up, or a signal came.
                    self.idle.remove(driver.parker)
                    if now() >= until and self._next() is None:
                        break
        set_current_driver(None)

    def _fail_to_start(self, error):
        cdef Task task = self._next()
        self.waking = False
        if task is None:
            return
        if task.owner is not None and task.owner.may_run(task):
            task.leave_heap()
        else:
            task.claim()
            task.crash(error, None)
        self.kick()


cdef Driver new_driver(WorkerPool home, Driver outer):
    cdef Driver driver = Driver.__new__(Driver)
    driver.home, driver.forks = home, _forks
    if outer is not None:
        driver.worker = outer if outer.is_worker else outer.worker
    return driver


@cython.final
cdef class Driver(Watched):
    """A thread's own list of ready tasks: a worker's for its life, a caller's for one call."""

    cdef int add(self, Task task) except -1:
        if self.has_left:  # Nobody would take it off the list, and the two would keep each other alive.
            return 0
        if self.first is None:
            self.first = task
        else:
            if self.rest is None:
                rest = []  # Allocating may let in another thread, which adds or takes tasks.
                self.rest = self.rest or rest
                return self.add(task)
            self.rest.append(task)
        self.unoffered += 1

    cdef bint may_run(self, Task task) noexcept:
        cdef PoolKind kind = task.pool.kind
        if self.is_worker:
            return task.pool is self.home or kind == COURIER or (kind == STEP and self.home.kind == GATE)
        return kind != DEDICATED or self.serial or (self.worker is not None and self.worker.home is task.pool)

    cdef int expose(self, bint slow) except -1:
        """Before user code: see to it that the work which this thread leaves waiting can be taken by others."""
        cdef bint away = self.permit is not None and self.permit is not self.home
        self.turns += 1
        if (self.unoffered and not self.serial) or (away and self.home.queue.size):
            if slow:
                self.offer()
            elif not self.watched:
                self.home.clock.watch(self)

    cdef int look(self) except -1:
        if self.turns != self.turns_seen:
            self.turns_seen = self.turns
        else:
            self.home.clock.unwatch(self)
            self.offer()

    cdef int offer(self) except -1:
        cdef Task task
        cdef Py_ssize_t index
        while self.unoffered:
            index = (0 if self.rest is None else len(self.rest)) - self.unoffered
            task = self.first if index < self.head else <Task>self.rest[index]
            self.unoffered -= 1
            if task.waiting and task.heap is None:
                task.pool.push(task)
            task = None  # Not between the next test and its update.
        if self.is_worker:
            self.home.kick()

    cdef int perform(self, Task task) except -1:
        cdef Task outer = self.current
        context = None
        self.current = task
        task.driver = self
        try:
            self.expose(False)
            context = task.context_on(self)
            if context is not None:
                PyContext_Enter(context)
            task.run(self)
        except BaseException as error:
            self.time = now()
            _drop_library_frames(error)
            if is_interrupt(error, self):
                self.interrupt = error
            task.crash(error, self)
        finally:
            if task.driver is self:
                task.driver = None
            self.current = outer
            if context is not None:
                PyContext_Exit(context)

    cdef bint run_next(self) except -1:
        """Deal with one task from the list. False if there was none."""
        cdef Task task = self._pop()
        if task is None:
            return False
        if not task.waiting:
            pass
        elif not self.is_worker:
            task.claim()
            self.perform(task)
        elif task.pool.kind == COURIER:
            self._work(task, self.home)
        elif task.pool.admits(task) and not task.pool.outranks(task):
            self._work(task, task.pool)
        elif task.heap is None:
            task.pool.queue.push(task)
            if task.pool is not self.home:  # This thread is about to look there itself.
                task.pool.kick()
        return True

    cdef Task _pop(self):
        cdef Task task = self.first
        if task is None:
            if self.watched:
                self.home.clock.unwatch(self)
            return None
        if self.rest is None or self.head == len(self.rest):
            self.first, self.unoffered = None, 0
            return task
        self.first = <Task>self.rest[self.head]
        self.rest[self.head] = None
        self.head += 1
        self.unoffered = min(self.unoffered, len(self.rest) - self.head + 1)
        if self.head >= 64 and 2 * self.head >= len(self.rest):
            del self.rest[:self.head]
            self.head = 0
        return task

    cdef int _work(self, Task task, WorkerPool permit) except -1:
        task.claim()
        permit.active += 1
        self.permit = permit
        permit.kick()
        self.perform(task)
        if self.loan is not None:
            permit.loaned -= self.loan.requests > 0
            self.loan.pool = None
            self.loan = None
        if self.abandoned:
            self.abandoned = False
            permit.abandoned -= 1
        else:
            permit.active -= 1
        self.permit = None
        if permit is not self.home:
            permit.kick()

    cdef int sleep(self) except -1:
        """For a caller with nothing to run. May return early, and raises on Ctrl-C."""
        if self.forks != _forks:
            raise Error("this call began before a fork, and goes on only in the parent process")
        if self.parker is None:
            self.parker = Parker()
            return 0  # Allocating may have let another thread run, so the caller has to look again.
        self.sleeping = True
        try:
            self.parker.park_interruptibly(NEVER)
        finally:
            self.sleeping = False
        self.time = now()

    cdef int wake(self) except -1:
        if self.sleeping:
            self.parker.wake_in_turn()

    cdef int leave(self) except -1:
        """A caller is done: others take what is left."""
        self.has_left = True
        if self.watched:
            self.home.clock.unwatch(self)
        if self.first is not None:
            self.offer()
            while self._pop() is not None:
                pass

    cdef Loan lend(self):
        """Open the permit that this thread holds, if any, to nested calls."""
        cdef Driver worker = self if self.is_worker else self.worker
        if worker is None or worker.permit is None:
            return None
        if worker.loan is None:
            worker.loan = Loan()
            worker.loan.pool = worker.permit
        worker.loan.requests += 1
        if worker.loan.requests == 1:
            worker.permit.loaned += 1
            worker.permit.kick()
        return worker.loan

    cdef int abandon(self) except -1:
        """The running op timed out, but its request goes on: give its permit to another thread."""
        cdef WorkerPool permit = self.permit
        if permit is not None and permit.kind == STEP and permit.abandoned < MAX_ABANDONED and not self.abandoned:
            self.abandoned = True
            permit.abandoned += 1
            permit.active -= 1
            permit.kick()
