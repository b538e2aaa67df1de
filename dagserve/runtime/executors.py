"""Running ops on the user's own executors, other than those that are known to have other processes as workers."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING, Any, cast

import attrs

from dagserve.errors import Closed
from dagserve.runtime.futures import settle
from dagserve.runtime.service import in_background
from dagserve_ext.invocation import Invocation

if TYPE_CHECKING:
    from dagserve.runtime.workers.hosting import Entry, Hosted


@attrs.define(eq=False)
class _Occupancy:
    """What holds the workers of one executor, and what waits for them, across all its ops."""

    calling_steps: set[Invocation] = attrs.Factory(set)  # Running ops that may be waiting for other steps.
    rescuable: dict[Future[Any], "_Job"] = attrs.Factory(dict)


_occupancies: dict[int, _Occupancy] = {}  # By id. A weak dictionary would let two threads each add their own.


class ExecutorLauncher:
    """An op that calls steps holds a worker, perhaps the only one. Meanwhile, what ops wait for runs beside them."""

    uses_shared_loop = False

    def __init__(self, executor: Executor) -> None:
        self._executor, fresh = executor, _Occupancy()
        self._occupancy = _occupancies.setdefault(id(executor), fresh)
        if self._occupancy is fresh:
            weakref.finalize(executor, _occupancies.pop, id(executor))

    def launch(
        self, call: Invocation, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], object] | None:
        job = _Job(self._occupancy, call, function, args, kwargs)
        if self._occupancy.calling_steps and call.is_awaited_by_an_op():
            job.run_beside()
            return None
        future = self._executor.submit(job)
        if call.may_be_awaited_by_an_op():
            self._occupancy.rescuable[future] = job
        future.add_done_callback(job.resolve)
        self.rescue()
        return future.cancel

    def note_inner_call(self, call: Invocation) -> None:
        self._occupancy.calling_steps.add(call)
        if call.is_over():  # A thread that the op left behind made the call, just as the op returned.
            self._occupancy.calling_steps.discard(call)
        self.rescue()

    def rescue(self) -> None:
        """Take back the jobs that ops wait for and no worker has begun."""
        for future, job in dict(self._occupancy.rescuable).items() if self._occupancy.calling_steps else ():
            if job.call.is_awaited_by_an_op():
                job.is_rescued = True
                future.cancel()

    def run_here(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


@attrs.define(eq=False)
class _Job:
    occupancy: _Occupancy
    call: Invocation
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_rescued: bool = False
    sent_by: "Hosted | None" = None  # Set once the executor has pickled it.

    def run_beside(self) -> None:
        future: Future[Any] = Future()
        self.is_rescued = False
        future.add_done_callback(self.resolve)
        in_background(functools.partial(settle, future, self))

    def resolve(self, future: Future[Any]) -> None:
        self.occupancy.rescuable.pop(future, None)
        self.occupancy.calling_steps.discard(self.call)
        if future.cancelled() and self.is_rescued:
            return self.run_beside()
        error = error_of(future)
        value = future.result() if error is None else None
        if error is None and self.sent_by is not None:
            value, error = self.sent_by.outcome(value)
        self.call.resolve(value, error)
        self.occupancy.calling_steps.discard(self.call)  # See `note_inner_call`.

    def __call__(self) -> Any:
        if not self.call.proceed():
            raise TimeoutError("the call was dropped")
        return self.call.context().run(self.function, *self.args, **self.kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.call.proceed():  # Pickling is the last that this process sees of the call.
            raise TimeoutError("the call was dropped")
        entry = cast("Entry", self.function)
        self.sent_by = entry.hosted
        return functools.partial, (entry.order(self.args, self.kwargs),)


def error_of(future: Future[Any]) -> BaseException | None:
    return Closed("the op's executor cancelled the call") if future.cancelled() else future.exception()
