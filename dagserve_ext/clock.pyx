"""The thread that fires timers, and notices threads that sit on ready work. It never runs user code."""

cimport cython

from dagserve_ext.threads cimport NEVER, now

cdef int64_t TICK = 250_000
cdef int QUIET_TICKS = 40  # After these the clock sleeps until it is needed again, so an idle step costs nothing.


cdef class Timer(Entry):
    cdef int fire(self) except -1:
        raise NotImplementedError


cdef class Watched:
    cdef int look(self) except -1:
        """Called once a tick while watched."""
        raise NotImplementedError


@cython.final
cdef class Clock:
    def __init__(self, Crew crew):
        self.crew = crew
        self.parker = Parker()
        self.timers = Heap()
        self.watchlist = []
        self.wakes_at = NEVER

    cdef int arm(self, Timer timer, int64_t due) except -1:
        timer.leave_heap()
        timer.order = due
        self.timers.push(timer)
        if due < self.wakes_at:
            self.wakes_at = due
            self._rouse()

    cdef int disarm(self, Timer timer) except -1:
        timer.leave_heap()
        if self.stopping:
            self.parker.wake()

    cdef int watch(self, Watched subject) except -1:
        self.watchlist.append(subject)
        self.watching += 1
        subject.watched = True
        if not self.ticking:
            self.ticking = True
            self._rouse()

    cdef int unwatch(self, Watched subject) except -1:
        cdef Py_ssize_t index = self.watching - 1
        while self.watchlist[index] is not subject:
            index -= 1
        self.watching -= 1
        self.watchlist[index] = self.watchlist[self.watching]
        self.watchlist.pop()
        subject.watched = False

    cdef int stop(self) except -1:
        """From now on the thread ends whenever it has nothing to do."""
        self.stopping = True
        self.parker.wake()

    cdef int _rouse(self) except -1:
        if self.running:
            self.parker.wake()
        else:
            self.running = True
            self.crew.start(self._run, self._fail_to_start)

    cdef int _attend(self, int64_t moment) except -1:
        cdef Timer timer
        while self.timers.size and self.timers.top().order <= moment:
            timer = <Timer>self.timers.top()
            self.timers.remove(timer)
            timer.fire()
            timer = None  # Not between the next test and its update.
        for subject in list(self.watchlist):  # A slice would allocate between finding the items and copying them.
            if (<Watched>subject).watched:
                (<Watched>subject).look()

    def _run(self):
        while True:
            self._attend(now())
            if self.stopping and not self.timers.size and not self.watching:
                break
            # A time that was asked for is kept though its timer is gone: later timers then need no wake-up.
            if self.wakes_at <= now():
                self.wakes_at = self.timers.top().order if self.timers.size else NEVER
            if not self.ticking:
                self.parker.park(self.wakes_at)
            elif not self.parker.doze(self.wakes_at, TICK, QUIET_TICKS, &self.watching):
                self.ticking = self.watching > 0
        self.running = self.ticking = False
        self.wakes_at = NEVER

    def _fail_to_start(self, error):
        self.running = self.ticking = False
        self.wakes_at = NEVER
        self._attend(NEVER)  # Early is better than never.
