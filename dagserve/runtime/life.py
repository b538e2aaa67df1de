"""Starting and closing a step for its direct callers, and doing so at exit."""

import atexit
import contextvars
import functools
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dagserve.errors import Closed
from dagserve.runtime import service
from dagserve.runtime.deadline import CLOSE_TIMEOUT, Deadline
from dagserve.runtime.futures import settle
from dagserve.runtime.service import Lease, Share, stop_pool
from dagserve_ext.bindings import Bindings
from dagserve_ext.caching import outdate_all
from dagserve_ext.caller import Door
from dagserve_ext.counters import Counters
from dagserve_ext.entrance import Entrance
from dagserve_ext.pool import PoolKind, WorkerPool, lend_permit
from dagserve_ext.threads import Crew

T = TypeVar("T")

_COURIERS = 64  # Threads for futures' callbacks. They start only as callbacks block.
_stand_ins = {"change": object()}


def watch_stand_ins() -> Bindings:
    """Bindings that change when any step is overridden, or restored."""
    return Bindings([(_stand_ins, "change")])


class Life(Door):
    """Everything about one step that changes. Counters outlast a close."""

    def __init__(self, name: str, workers: int, max_pending: int) -> None:
        self.share = Share(name)
        self.closed = False
        self.stand_in: Any = None  # A step that a test has put in this one's place.
        self.overall = Counters()
        _counted[self.overall] = self
        self.ledger: dict[Counters, Counters] = {}
        self._workers, self._max_pending = workers, max_pending
        self._replaced: list[weakref.ref[Lease]] = []
        self._opening: Future[Entrance] | None = None
        self._crew: Crew | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a step has not started."""
        return Life, (self.share.name, self._workers, self._max_pending)

    def set_stand_in(self, step: Any) -> None:
        self.stand_in = step
        _stand_ins["change"] = object()
        outdate_all()

    def open(self, acquire: Callable[[], Lease], keeps_ledger: bool) -> Entrance:
        """The entrance, started or brought up to date if need be."""
        name = self.share.name
        if self.closed:
            if self.entrance is not None:  # Still draining, so calls from admitted work get in.
                return self.entrance
            raise Closed(f"{name!r} is closed; call start() to use it again")
        thread = threading.current_thread()
        if _exiting and thread.daemon and not thread.name.startswith("dagserve "):
            # Python would end the thread in the middle of an engine's code, which aborts the process.
            raise Closed(f"{name!r} is closed, as the program is exiting")
        _lives[self] = None
        for counters in list(self.ledger):
            if counters not in _counted:  # Its step was replaced in a body, and has since been dropped.
                self.ledger.pop(counters, None)
        stand_ins = watch_stand_ins()
        loan = lend_permit()  # Building may need the very pool that this thread belongs to.
        try:
            lease = acquire()
        finally:
            if loan is not None:
                loan.repay()
        bindings = Bindings(others=[stand_ins, lease.service.bindings or stand_ins])
        spare: Lease | None = lease
        with self.share.guard:
            entrance = self.entrance
            if not self.closed and (entrance is None or entrance.closed):
                entrance = Entrance(
                    self._max_pending,
                    WorkerPool(name, PoolKind.STEP, self._workers),
                    WorkerPool(f"{name} results", PoolKind.COURIER, _COURIERS),
                    self.ledger if keeps_ledger else None,
                )
            if entrance is not None and not self.closed:
                spare = entrance.install(lease, lease.service.product, bindings)
                _entrances[entrance] = None
                self.entrance = entrance
                # Its last request will drop the old lease.
                if spare is not None and entrance.pending:
                    self._replaced = [*(each for each in self._replaced if each()), weakref.ref(spare)]
                    spare = None
        if spare is not None:
            spare.release(Deadline.after(0))  # A caller is waiting.
        if entrance is None:
            raise Closed(f"{name!r} was closed while it started")
        return entrance

    def open_elsewhere(self, open_step: Callable[[], Entrance]) -> Future[Entrance]:
        """Start on another thread, one for all the tasks that ask meanwhile."""
        with self.share.guard:
            opening = self._opening
            if opening is None:
                opening = self._opening = Future()
                opening.set_running_or_notify_cancel()
                opening.add_done_callback(lambda _: setattr(self, "_opening", None))
                self._crew = self._crew or Crew(f"{self.share.name} start")
                work = functools.partial(contextvars.copy_context().run, settle, opening, open_step)
                self._crew.start(work, opening.set_exception)
        if (loan := lend_permit()) is not None:
            opening.add_done_callback(lambda _: loan.repay())
        return opening

    def close(self, timeout: float | None) -> None:
        deadline = Deadline.after(timeout)
        with self.share.guard:
            self.closed = True
            entrance = self.entrance
        if entrance is None:
            return
        entrance.shut()
        if entrance.is_awaited_here():
            service.in_background(functools.partial(self._finish_closing, entrance, deadline))
        else:
            self._finish_closing(entrance, deadline)

    def _finish_closing(self, entrance: Entrance, deadline: Deadline) -> None:
        try:
            entrance.drain(deadline.left())
        except BaseException:
            deadline = Deadline.after(0)
            raise
        finally:
            with self.share.guard:
                replaced = []
                if self.entrance is entrance:
                    self.entrance, replaced, self._replaced = None, self._replaced, []
            _dismantle(entrance, deadline, *(lease for each in replaced if (lease := each())))
        if self._crew is not None:
            self._crew.join(deadline.grace())

    def forget(self) -> None:
        """In a forked child, which starts the step afresh."""

        self.entrance = self._opening = self._crew = None

    def __del__(self) -> None:
        # The lease goes with the entrance, after the last admitted call.
        if (entrance := self.entrance) is not None:  # A lease in the same garbage may be closing it on another thread.
            entrance.pool.stop()
            entrance.courier.stop()


def _dismantle(entrance: Entrance, deadline: Deadline, *replaced: Lease) -> None:
    lease = entrance.evict()
    stop_pool(entrance.pool, deadline)
    for each in (*replaced, lease):
        if each is not None:
            each.release(deadline)
    stop_pool(entrance.courier, deadline)


def _members(members: "weakref.WeakKeyDictionary[T, None]") -> list[T]:
    """Iterating a weak collection fails if another thread adds to it meanwhile, and a `WeakSet` has no other way."""
    return [member for reference in members.keyrefs() if (member := reference()) is not None]


def _close_all() -> None:
    """All drain before any is dismantled, since an admitted call may still call another step."""
    global _exiting
    _exiting = True
    deadline = Deadline.after(CLOSE_TIMEOUT)
    entrances = [entrance for entrance in _members(_entrances) if entrance.lease is not None]
    for entrance in entrances:
        entrance.shut()
    for entrance in entrances:
        entrance.drain(deadline.left())
    for life in _members(_lives):
        life.entrance = None
    for entrance in _members(_entrances):
        entrance.shut()
        _dismantle(entrance, deadline)
    service.background.join(deadline.grace())


def _after_fork() -> None:
    service.inherited.extend(_entrances)
    _entrances.clear()
    for life in _members(_lives):
        life.forget()


_exiting = False
_lives: "weakref.WeakKeyDictionary[Life, None]" = weakref.WeakKeyDictionary()
_counted: "weakref.WeakValueDictionary[Counters, Life]" = weakref.WeakValueDictionary()
_entrances: "weakref.WeakKeyDictionary[Entrance, None]" = weakref.WeakKeyDictionary()
atexit.register(_close_all)
os.register_at_fork(after_in_child=_after_fork)
