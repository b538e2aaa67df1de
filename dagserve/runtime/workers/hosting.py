"""An op on an executor, as its caller's process sees it. Calls queue and fuse here, and only runs make the hop."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any

import attrs

from dagserve.errors import Closed
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.placement import Placement
from dagserve.runtime.replicas import Replicas, close_instance
from dagserve.runtime.service import Service
from dagserve.runtime.workers.agreement import Record, disagreement
from dagserve.runtime.workers.pickling import Code, pack, pack_code
from dagserve.runtime.workers.pools import OtherProcesses, Workers
from dagserve.runtime.workers.residents import Order, Reply, Resident, Terms
from dagserve_ext.bindings import Bindings
from dagserve_ext.calls import Runner, add_note
from dagserve_ext.invocation import FunctionRunner, Invocation
from dagserve_ext.threads import Crew

_SMALL_CODE_BYTES = 32 << 10  # This much goes with every call. More goes only to a worker that asks for it.
_WATCH_SECONDS = 0.25


class Hosted:
    """Called here, it runs here: on an executor's thread, or for `ds.testing.serial`."""

    def __init__(
        self,
        service: Service,
        executor: Executor,
        name: str,
        function: Callable[..., Any],
        *,
        is_class: bool,
        replicas: int | None,
        is_batched: bool,
    ) -> None:
        self.terms = Terms(name, is_class, replicas or (1 if is_class or is_batched else None))
        self._function, self._replicas, self._is_batched = function, replicas, is_batched
        self._resident = Resident(self.terms)
        self._workers = Workers.of(executor)
        self._editions: dict[str, Code] = {}  # By token, the latest last.
        self._packing = threading.RLock()
        self._marks: dict[str, object] = {}
        self._holders: set[int] = set()
        self._agreed: Record = {}
        self._is_closed = False
        self._courier = _Courier(self, self._workers) if isinstance(self._workers, OtherProcesses) else None
        if self._courier is not None:
            service.watch(self._edition()[1].bindings)
            self._courier.start(service)
        elif not isinstance(executor, ThreadPoolExecutor):
            service.watch(Bindings([(self._marks, "outdated")]))
        if is_class or not isinstance(executor, ThreadPoolExecutor):
            service.on_close(self._close)

    def build_with(self, *arguments: Any) -> None:
        """For the instances that are built from now on."""
        self.terms = self.terms._replace(setup=arguments)

    def start_runner(self, service: Service, placement: Placement, replicas: Replicas, **keywords: Any) -> Runner:
        """A way in, whose runs all get `keywords`. Its replicas are like `replicas`, but for their callables."""
        name, count, entry = self.terms.name, self.terms.limit, Entry(self, keywords)
        if self._courier is not None:
            count, placement = self._width(self._courier.workers), Placement(launcher=self._courier)
        if count is None:
            return FunctionRunner(name, entry, None, placement.launcher)
        gate = attrs.evolve(replicas, callables=[entry] * count).start_gate(service, name, placement)
        if self._courier is not None and self._replicas is None:
            workers = self._courier.workers
            self._courier.while_busy.append(lambda: gate.widen(self._width(workers), entry))
        return gate

    def _width(self, workers: OtherProcesses) -> int:
        """Calls beyond these wait here, where priorities and cancelling reach them, and where batches fill."""
        if self._replicas is not None:
            return self._replicas
        size = workers.size()
        if self._is_batched:
            return size.processes
        return workers.calls_each * (size.processes if self.terms.limit else size.threads)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.terms.is_class:
            return self._function(*args, **kwargs)
        return self._resident.serve(self._function, self.terms, lambda instance: instance(*args, **kwargs))

    def ask(self, **question: Any) -> Any:
        """Make one call outside any request, and wait for it."""
        if self._courier is None:
            value, error = self.outcome(self._workers.executor.submit(_Question(Entry(self, question))).result())
        else:
            answer: Future[tuple[Any, BaseException | None]] = Future()
            self._courier.send(self.order((), question), lambda *outcome: answer.set_result(outcome))
            value, error = answer.result()
        if error is not None:
            raise error
        return value

    def _edition(self) -> tuple[str, Code]:
        """The op's code, and the token by which workers know it.

        An executor of unknown kind copies it only after the start, too late for the service to watch its names. So they
        are looked at here, and new code serves until the op has started afresh.
        """
        with self._packing:
            latest = next(reversed(self._editions.items()), None)
            if latest is not None:
                if self._courier is not None or not latest[1].bindings.changed():
                    return latest
                self._marks["outdated"] = True
            token = f"{self._workers.owner}/{os.urandom(16).hex()}"
            return token, self._editions.setdefault(token, self._pack_code())

    def _pack_code(self) -> Code:
        try:
            return pack_code(self._function, self._workers.main_by_name)
        except Exception as error:
            add_note(error, f"while pickling {self.terms.name!r} for its workers; a class op is built there instead")
            raise

    def order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Order:
        token, code = self._edition()
        try:
            arguments = pack((args, kwargs), code.classes, code.main_by_name)
        except Exception as error:
            add_note(error, "while pickling the arguments for a worker")
            raise
        order = Order(token, self.terms, None, arguments, code.main_by_name, self._workers.unreleased())
        return self.with_code(order) if self._courier is None or code.parcel.size <= _SMALL_CODE_BYTES else order

    def with_code(self, order: Order) -> Order:
        return attrs.evolve(order, code=self._editions[order.token].parcel)

    def note_reply(self, reply: Reply) -> None:
        self._holders.add(reply.process)
        self._workers.note_released(reply.released, reply.process)
        for token in list(self._editions) if self._is_closed else ():
            self._workers.release_later(token, {reply.process})

    def outcome(self, result: Any) -> tuple[Any, BaseException | None]:
        """The value and the error in what the executor gave back."""
        if not isinstance(result, Reply):
            return result, None
        self.note_reply(result)
        refusal = disagreement(self._agreed, result.record)
        return result.open() if refusal is None else (None, refusal)

    def _close(self, deadline: Deadline) -> None:
        self._is_closed = True
        if self.terms.is_class:
            close_instance(self.terms.name, Placement(), self._resident, deadline)
        holders = self._holders.copy()
        if self._courier is None and not holders:
            return
        for token, code in list(self._editions.items()):
            if self.terms.is_class or code.has_steps or code.parcel.size > _SMALL_CODE_BYTES:
                self._workers.release(token, holders, deadline)
            else:  # Not worth waiting for a worker that is busy with something else.
                self._workers.release_later(token, holders)


@attrs.frozen
class Entry:
    """What a runner has for a function."""

    hosted: Hosted
    keywords: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hosted(*args, **kwargs, **self.keywords)

    def order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Order:
        return self.hosted.order(args, kwargs | self.keywords)


@attrs.frozen
class _Question:
    entry: Entry

    def __call__(self) -> Any:
        return self.entry()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.entry.order((), {}),)


@attrs.define(eq=False)
class _Trip:
    order: Order | None
    resolve: Callable[[Any, BaseException | None], object]
    take_back: Callable[[], object] | None = None
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True
        if (take_back := self.take_back) is not None:
            take_back()


class _Courier:
    """The launcher for other processes. Each call ends exactly once, even if the executor forgets it."""

    uses_shared_loop = False

    def __init__(self, hosted: Hosted, workers: OtherProcesses) -> None:
        self.workers = workers
        self.while_busy: list[Callable[[], None]] = []
        self._hosted = hosted
        self._trips: dict[_Trip, bool] = {}
        self._stopping = threading.Event()
        self._crew = Crew(f"{hosted.terms.name} workers")

    def start(self, service: Service) -> None:
        self._crew.start(self._watch, lambda _: None)
        service.on_close(self._stop)

    def launch(
        self, call: Invocation, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]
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

    def send(self, order: Order, resolve: Callable[[Any, BaseException | None], object]) -> _Trip:
        trip = _Trip(order, resolve)
        self._trips[trip] = True
        self._depart(trip, order)
        return trip

    def _depart(self, trip: _Trip, order: Order) -> None:
        try:
            future, trip.take_back = self.workers.send(order)
        except Exception as error:
            return self._end(trip, None, error)
        future.add_done_callback(functools.partial(self._arrive, trip))

    def _arrive(self, trip: _Trip, future: Future[Reply]) -> None:
        error = Closed("the op's executor cancelled the call") if future.cancelled() else future.exception()
        if error is not None:
            return self._end(trip, None, _own_copy(error))
        reply, order = future.result(), trip.order
        if not reply.lacks_code:
            return self._end(trip, *self._hosted.outcome(reply))
        self._hosted.note_reply(reply)
        if order is None or trip.is_cancelled:
            return self._end(trip, None, Closed("the call was dropped"))
        self._depart(trip, self._hosted.with_code(order))

    def _end(self, trip: _Trip, value: Any, error: BaseException | None) -> None:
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
                        for action in self.while_busy[:]:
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
