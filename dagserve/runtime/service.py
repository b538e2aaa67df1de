"""The running state that a step's users share, and the counted leases that keep it open."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from dagserve.errors import GraphError, logger
from dagserve.graph.tracing import calls_go_to
from dagserve.runtime.deadline import CLOSE_TIMEOUT, Deadline
from dagserve_ext.bindings import Bindings
from dagserve_ext.caller import tracers
from dagserve_ext.invocation import forget_calling_op
from dagserve_ext.pool import WorkerPool, forget_drivers
from dagserve_ext.threads import Crew, forget_line

_LONGEST_PAUSE = 0.02


def stop_pool(pool: WorkerPool, deadline: Deadline) -> None:
    pool.stop()
    pool.join(deadline.grace())


@attrs.define(eq=False)
class Service:
    """What starting something made. It never refers to a step, so that a dropped step can be collected."""

    product: Any = None  # A step's runner, a pool, or the event loop.
    details: Any = None  # What starting found out, such as a model's inputs.
    bindings: Bindings | None = None
    forked: bool = False  # It was running in the parent when this process was forked.
    has_parts: bool = False
    users: int = 0
    is_inert: bool = True  # Nothing here or below has to be waited for, or runs user code, when it ends.
    _cleanups: list[Callable[[Deadline], None]] = attrs.Factory(list)

    def on_close(self, cleanup: Callable[[Deadline], None]) -> None:
        """Cleanups run last first."""
        self._cleanups.append(cleanup)
        self.is_inert = False

    def watch(self, bindings: Bindings | None) -> None:
        """Go out of date when `bindings` change."""
        if bindings is not None:
            self.bindings = bindings if self.bindings is None else Bindings(others=[self.bindings, bindings])

    def use(self, lease: "Lease") -> Any:
        """Hold `lease` for as long as this service runs, and give its product."""
        self._cleanups.append(lease.release)
        self.is_inert &= lease.service.is_inert
        return lease.service.product

    def close(self, deadline: Deadline) -> None:
        while self._cleanups:
            try:
                self._cleanups.pop()(deadline)
            except Exception:
                logger.exception("closing a step raised")


class Lease:
    """One user's hold on a service. Dropping it releases it, on a thread of its own if that could block."""

    _share: "Share | None" = None
    _is_finalizing = staticmethod(sys.is_finalizing)  # The module's names may be gone by then.

    def __init__(self, share: "Share", service: Service) -> None:
        self.service = service
        self._process = os.getpid()
        self._share = share

    def release(self, deadline: Deadline | None = None) -> None:
        share = self._share
        if share is None or self._process != os.getpid():
            return
        with share.guard:
            if self._share is None:
                return
            self._share = None
            self.service.users -= 1
            if self.service.users:
                return
            if share.service is self.service:
                share.service = None
        self.service.close(deadline or Deadline.after(CLOSE_TIMEOUT))

    def __del__(self) -> None:
        if self._share is None or self._is_finalizing() or self._process != os.getpid():
            return
        if self.service.is_inert:
            self.release()
        else:
            in_background(self.release)


class Share:
    """Where one step, pool or loop keeps its service: the first user builds it, and the last closes it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.service: Service | None = None
        self._forked = False
        self._reset_locks()

    def _reset_locks(self) -> None:
        self.guard = threading.RLock()  # Never held across user code. A finalizer may re-enter it.
        self._builder: int | None = None

    def acquire(self, build: Callable[[Service], None]) -> Lease:
        _shares.add(self)
        if lease := self.join():
            return lease
        thread = threading.get_ident()
        if self._builder == thread:
            raise self._cycle()
        try:  # The turn is a plain field, since Ctrl-C could strike between taking a lock and entering a `try`.
            self._wait_to_build(thread)
            return self.join() or self._build(build)
        finally:
            if self._builder == thread:
                self._builder = None
            _waiting.pop(thread, None)

    def _build(self, build: Callable[[Service], None]) -> Lease:
        service = Service(forked=self._forked, users=1)
        lease = Lease(self, service)
        try:
            with calls_go_to(None):
                build(service)
        except BaseException:
            lease.release()
            raise
        self.service = service
        return lease

    def join(self, even_if_outdated: bool = False) -> Lease | None:
        """A lease on the service, if one is running and up to date."""
        with self.guard:
            service = self.service
            if service is None or not service.users:
                return None
            if not even_if_outdated and service.bindings is not None and service.bindings.changed():
                return None
            service.users += 1
            return Lease(self, service)

    def _wait_to_build(self, thread: int) -> None:
        _waiting[thread] = self
        pause = _LONGEST_PAUSE / 100
        while True:
            with self.guard:
                if self._builder is None:
                    del _waiting[thread]
                    self._builder = thread
                    return
            if self._is_built_by(thread):
                raise self._cycle()
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _cycle(self) -> "Cycle":
        return Cycle(f"{self.name!r} is needed in order to start itself, which is a cycle")

    def _is_built_by(self, thread: int) -> bool:
        """Whether the build in progress is this thread's, or waits for one that is."""
        builder = self._builder
        for _ in range(len(_waiting) + 1):
            if builder is None or builder == thread:
                return builder == thread
            awaited = _waiting.get(builder)
            builder = None if awaited is None else awaited._builder
        return False

    def forget(self) -> None:
        """In a forked child. The parent's state is kept untouched, since its threads and locks did not come along."""
        if self.service is not None:
            inherited.append(self.service)
            self.service, self._forked = None, True
        self._reset_locks()


class Cycle(GraphError):
    """Raised where a cycle is found; the pipeline that closes it adds the line."""


def in_background(action: Callable[[], None]) -> None:
    background.start(action, lambda _: action())


def _after_fork() -> None:
    import ctypes

    global background
    # Not freed even at exit: an engine's destructor waits for its threads, which did not come along.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    background = Crew("cleanup")
    _waiting.clear()
    forget_drivers()
    forget_line()
    for thread in tracers.keys() - {threading.get_ident()}:
        del tracers[thread]
    forget_calling_op()
    for share in list(_shares):
        share.forget()


background = Crew("cleanup")
inherited: list[object] = []
_shares: "weakref.WeakSet[Share]" = weakref.WeakSet()
_waiting: dict[int, Share] = {}
os.register_at_fork(after_in_child=_after_fork)
