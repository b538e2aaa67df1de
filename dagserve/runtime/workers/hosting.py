"""An op on an executor, as its caller's process sees it. Calls queue and fuse here, and only runs make the hop."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import attrs

from dagserve.runtime.deadline import Deadline
from dagserve.runtime.placement import Placement
from dagserve.runtime.replicas import Replicas, close_instance
from dagserve.runtime.service import Service
from dagserve.runtime.workers.agreement import Record, disagreement
from dagserve.runtime.workers.launcher import ProcessLauncher
from dagserve.runtime.workers.pickling import Code, pack, pack_code
from dagserve.runtime.workers.pools import OtherProcesses, Workers
from dagserve.runtime.workers.residents import Order, Reply, Resident, Terms
from dagserve_ext.bindings import Bindings
from dagserve_ext.calls import Runner, add_note
from dagserve_ext.invocation import FunctionRunner

_SMALL_CODE_BYTES = 32 << 10  # This much goes with every call. More goes only to a worker that asks for it.


class Hosted:
    """It writes the orders for workers in other processes, and opens their replies.

    Calling it runs the op in this process, as an executor's thread or `ds.testing.serial` does.
    """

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
        self._launcher = ProcessLauncher(self, self._workers) if isinstance(self._workers, OtherProcesses) else None
        if self._launcher is not None:
            service.watch(self._edition()[1].bindings)
            self._launcher.start(service)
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
        if self._launcher is not None:
            count, placement = self._width(self._launcher.workers), Placement(launcher=self._launcher)
        if count is None:
            return FunctionRunner(name, entry, None, placement.launcher)
        gate = attrs.evolve(replicas, callables=[entry] * count).start_gate(service, name, placement)
        if self._launcher is not None and self._replicas is None:
            workers = self._launcher.workers
            self._launcher.while_busy.append(lambda: gate.widen(self._width(workers), entry))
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
        if self._launcher is None:
            value, error = self.outcome(self._workers.executor.submit(_Question(Entry(self, question))).result())
        else:
            answer: Future[tuple[Any, BaseException | None]] = Future()
            self._launcher.send(self.order((), question), lambda *outcome: answer.set_result(outcome))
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
                if self._launcher is not None or not latest[1].bindings.changed():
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
        return self.with_code(order) if self._launcher is None or code.parcel.size <= _SMALL_CODE_BYTES else order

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
        if self._launcher is None and not holders:
            return
        for token, code in dict(self._editions).items():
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
