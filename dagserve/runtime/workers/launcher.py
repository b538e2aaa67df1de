"""Sending an op's runs to workers that are known to be other processes, and seeing each to its end."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import TYPE_CHECKING, Any

import attrs

from dagserve.errors import Closed
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.executors import error_of
from dagserve.runtime.service import Service
from dagserve.runtime.workers.pools import OtherProcesses
from dagserve.runtime.workers.residents import Order, Reply
from dagserve_ext.invocation import Invocation
from dagserve_ext.threads import Crew

if TYPE_CHECKING:
    from dagserve.runtime.workers.hosting import Entry, Hosted

_WATCH_SECONDS = 0.25


@attrs.define(eq=False)
class Trip:
    order: Order | None
    resolve: Callable[[Any, BaseException | None], object]
    take_back: Callable[[], object] | None = None
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True
        if (take_back := self.take_back) is not None:
            take_back()


class ProcessLauncher:
    """Each call ends exactly once, even if the executor forgets it."""

    uses_shared_loop = False

    def __init__(self, hosted: "Hosted", workers: OtherProcesses) -> None:
        self.workers = workers
        self.while_busy: list[Callable[[], None]] = []
        self._hosted = hosted
        self._trips: dict[Trip, bool] = {}
        self._stopping = threading.Event()
        self._crew = Crew(f"{hosted.terms.name} workers")

    def start(self, service: Service) -> None:
        self._crew.start(self._watch, lambda _: None)
        service.on_close(self._stop)

    def launch(
        self, call: Invocation, entry: "Entry", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], object] | None:
        if not call.proceed():
            call.resolve(None, TimeoutError(f"{self._hosted.terms.name!r} ran past its deadline, waiting for a worker"))
            return None
        order = entry.order(args, kwargs)
        if self.workers.shares_clock and (seconds := call.seconds_left()) is not None:
            order.deadline = time.monotonic() + seconds
        return self.send(order, call.resolve).cancel

    def rescue(self) -> None:
        """What a worker's op calls runs in that worker, so no call here waits for its own caller."""

    def run_here(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def send(self, order: Order, resolve: Callable[[Any, BaseException | None], object]) -> Trip:
        trip = Trip(order, resolve)
        self._trips[trip] = True
        self._depart(trip, order)
        return trip

    def _depart(self, trip: Trip, order: Order) -> None:
        try:
            future, trip.take_back = self.workers.send(order)
        except Exception as error:
            return self._end(trip, None, error)
        future.add_done_callback(functools.partial(self._arrive, trip))

    def _arrive(self, trip: Trip, future: Future[Reply]) -> None:
        if (error := error_of(future)) is not None:
            return self._end(trip, None, _own_copy(error))
        reply, order = future.result(), trip.order
        if not reply.lacks_code:
            return self._end(trip, *self._hosted.outcome(reply))
        self._hosted.note_reply(reply)
        if order is None or trip.is_cancelled:
            return self._end(trip, None, Closed("the call was dropped"))
        self._depart(trip, self._hosted.with_code(order))

    def _end(self, trip: Trip, value: Any, error: BaseException | None) -> None:
        if self._trips.pop(trip, False):
            resolve, trip.order, trip.take_back = trip.resolve, None, None
            resolve(value, error)

    def _watch(self) -> None:
        while not self._stopping.wait(_WATCH_SECONDS):
            if trips := list(self._trips):
                if error := self.workers.failure():
                    for trip in trips:
                        self._end(trip, None, _own_copy(error))
                else:
                    with contextlib.suppress(Closed):
                        for action in list(self.while_busy):
                            action()

    def _stop(self, deadline: Deadline) -> None:
        self._stopping.set()
        self._crew.join(deadline.grace())
        self.while_busy.clear()


def _own_copy(error: BaseException) -> BaseException:
    """A broken pool gives one exception to all its calls, and each gets notes of its own."""
    if not isinstance(error, BrokenExecutor | Closed):
        return error
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy
