"""What every step can do."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Self, TypeVar, cast, overload

import attrs

from dagserve.errors import import_extra
from dagserve.graph.spec import GraphSpec
from dagserve.runtime.checks import check_number
from dagserve.runtime.deadline import CLOSE_TIMEOUT
from dagserve.runtime.devices import around
from dagserve.runtime.futures import CallFuture
from dagserve.runtime.life import Life, watch_stand_ins
from dagserve.runtime.service import Lease, Service
from dagserve.runtime.stats import NodeStats
from dagserve.steps.views import StepStats, Viewable, make_stats, unique_names
from dagserve_ext.caller import Caller, is_serial
from dagserve_ext.calls import Runner
from dagserve_ext.combinators import OptionsRunner
from dagserve_ext.counters import Counters
from dagserve_ext.entrance import Entrance

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_MAX_PENDING = 4096
LONE_WORKERS = 64  # For a step that is called outside any pipeline. Threads start only as calls block.


class Step(Caller, Viewable, Generic[P, R]):
    """An op, model, pipeline or combinator. In a pipeline's body a call adds a node; anywhere else it runs."""

    name: str
    _door: Life

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Start a call. Raises `Overloaded` at `max_pending`. The future can be cancelled until an op of it begins."""
        if is_serial():
            self._refuse_in_body("submit")
            finished: Future[R] = Future()
            try:
                finished.set_result(self(*args, **kwargs))
            except Exception as error:
                finished.set_exception(error)
            return finished
        future: CallFuture[R] = CallFuture()
        future.request = self._submit(future, args, kwargs)
        return future

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call from asyncio. Raises `Overloaded` at `max_pending`. Cancelling drops the work that has not begun."""
        request = self._submit_from_loop(args, kwargs)
        while request is None:
            if is_serial():
                return self(*args, **kwargs)
            import asyncio

            entrance = await asyncio.wrap_future(self._door.open_elsewhere(self._open))
            request = self._submit_from_loop(args, kwargs, entrance)
        try:
            await request.future
        except BaseException:
            request.cancel()
            raise
        return request.take()  # type: ignore[no-any-return]

    @overload
    def map(
        self,
        *iterables: Iterable[Any],
        ordered: bool = True,
        return_exceptions: Literal[False] = False,
        progress: bool = False,
    ) -> Iterator[R]: ...
    @overload
    def map(
        self, *iterables: Iterable[Any], ordered: bool = True, return_exceptions: bool, progress: bool = False
    ) -> Iterator[R | Exception]: ...
    def map(
        self, *iterables: Iterable[Any], ordered: bool = True, return_exceptions: bool = False, progress: bool = False
    ) -> Iterator[R | Exception]:
        """Like the built-in `map`, with a bounded number of calls running ahead. Closing it drops them."""
        self._refuse_in_body("map")
        if not iterables:
            raise TypeError("map() needs at least one iterable")
        calls = zip(*iterables, strict=False)
        results = (
            self._map_serially(calls, return_exceptions)
            if is_serial()
            else self._map(calls, ordered, return_exceptions)
        )
        if not progress:
            return results
        sizes = [len(each) for each in iterables if isinstance(each, Sized)]
        total = min(sizes) if len(sizes) == len(iterables) else None
        bar: Iterable[R] = import_extra("tqdm.auto", "progress").tqdm(results, desc=self.name, total=total)
        return iter(bar)

    def _map_serially(self: "Step[..., R]", calls: Iterator[Any], return_exceptions: bool) -> Iterator[R | Exception]:
        for args in calls:
            try:
                result: R | Exception = self(*args)
            except Exception as error:
                if not return_exceptions:
                    raise
                result = error
            yield result

    def options(self, timeout: float | None = None, priority: float | None = None) -> "Step[P, R]":
        """A view of this step whose calls end after `timeout` seconds, and go before those of a lower `priority`.

        A setting left out is that of the surrounding request: at the top, no timeout and a priority of 0.
        """
        return Options(self, timeout, priority)

    def start(self) -> Self:
        """Load everything now rather than at the first call. It also undoes `close`."""
        self._door.closed = False
        self._open()
        return self

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Let admitted calls finish, for up to `timeout` seconds, then release what no other step uses."""
        self._door.close(timeout)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stats(self) -> StepStats:
        """Counts and timings by step name, of the calls that came through this step."""
        counted = list(self._counters())
        names = unique_names([step.name for step, _ in counted])
        found = {name: NodeStats.of(counters) for name, (_, counters) in zip(names, counted, strict=True)}
        steps = {name: step for name, (step, _) in zip(names, counted, strict=True)}
        return make_stats(self, found, steps)

    def replace(self, **changes: Any) -> Self:
        """A new step, not yet started, that is declared like this one but for `changes`."""
        arguments = {
            field.alias: getattr(self, field.name) for field in attrs.fields(cast(Any, type(self))) if field.init
        }
        for name, group in arguments.items():
            if attrs.has(type(group)) and not isinstance(group, Step):
                own = {field.alias for field in attrs.fields(type(group))} & changes.keys()
                arguments[name] = attrs.evolve(group, **{key: changes.pop(key) for key in own}) if own else group
        twin = type(self).__new__(type(self))
        getattr(twin, "__attrs_init__", twin.__init__)(**(arguments | changes))  # type: ignore[misc]
        return twin

    def __repr__(self) -> str:
        return f"<dagserve.{type(self).__name__} {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # As with functions. A copy would have no running state.

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if a module has it, like a function. Otherwise as its declaration."""
        from dagserve.runtime.workers.visitors import reduce_step

        return reduce_step(self)

    def _reduce_to_copy(self) -> tuple[Any, ...]:
        """The copy is filled in after it exists, since a step's own function may refer to it."""
        vars(self).setdefault("_identity", os.urandom(16))  # Steps that are declared alike stay apart.
        return _hollow, (type(self), self.name, self._door), self._declaration(), None, None, _fill

    def _declaration(self) -> dict[str, Any]:
        return dict(vars(self))

    # How a step is started. Subclasses fill in `_build` and describe themselves with the rest.

    def _declare(self, workers: int | None = None, max_pending: int | None = None) -> None:
        self._connect(Life(self.name, workers or LONE_WORKERS, max_pending or DEFAULT_MAX_PENDING))

    def _open(self) -> Entrance:
        return self._door.open(self._acquire, self._keeps_ledger)

    def _acquire(self) -> Lease:
        step: Step[..., Any] = self._door.stand_in or self
        return step._door.share.acquire(step._build)

    def _join(self, service: Service) -> Runner:
        """Become a part of `service`, which then goes out of date whenever this step does."""
        if not service.has_parts:
            service.has_parts = True
            service.watch(watch_stand_ins())
        lease = self._acquire()
        service.watch(lease.service.bindings)
        return service.use(lease)  # type: ignore[no-any-return]

    def _build(self, service: Service) -> None:
        raise NotImplementedError

    _keeps_ledger = True  # It is made of other steps.
    _is_counted = True

    def _parts(self) -> "Sequence[Step[..., Any]]":
        return ()

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        for part in self._parts():
            part._check_call(positional, keywords)

    def _unpacks_into(self) -> int | None:
        counts = {part._unpacks_into() for part in self._parts()}
        return counts.pop() if len(counts) == 1 else None

    def _graph(self) -> GraphSpec | None:
        return None

    def _functions(self) -> list[Any]:
        """The user's callables in this step, short of those in a pipeline's graph."""
        return [function for part in self._parts() for function in part._functions()]

    def _inner_steps(self) -> "Iterator[Step[..., Any]]":
        """Each step inside this one, once."""
        seen, pending = {self._door}, list(self._parts())
        for part in pending:
            if isinstance(part, Options):
                pending.append(part.step)
            elif part._door not in seen:
                seen.add(part._door)
                pending += part._parts()
                yield part

    def _counters(self) -> "Iterator[tuple[Step[..., Any], Counters]]":
        if not self._keeps_ledger:
            yield self, self._door.overall
        for part in self._inner_steps():
            if part._is_counted:
                yield part, self._door.ledger.get(part._door.overall) or Counters()


def _hollow(cls: type[Step[..., Any]], name: str, door: Life) -> Step[..., Any]:
    step = cls.__new__(cls)
    vars(step)["name"] = name
    step._connect(door)
    return step


def _fill(step: Step[..., Any], declaration: dict[str, Any]) -> None:
    vars(step).update(declaration)


@attrs.frozen(eq=False, slots=False, repr=False, init=False)
class Options(Step[P, R]):
    """A view of `step` with per-call settings. Its life and its counters are that step's."""

    step: Step[P, R]

    def __init__(self, step: Step[P, R], timeout: float | None, priority: float | None) -> None:
        if timeout is None:
            timeout = step._timeout
        else:
            check_number("timeout", timeout)
        if priority is None:
            priority = step._priority
        else:
            check_number("priority", priority)
        vars(self).update(step=step.step if isinstance(step, Options) else step, name=step.name)
        self._connect(step._door, timeout, priority)

    def _reduce_to_copy(self) -> tuple[Any, ...]:
        return Options, (self.step, self._timeout, self._priority)

    def _open(self) -> Entrance:
        return self.step._open()

    def _join(self, service: Service) -> Runner:
        return around([self.step._join(service)], lambda runner: OptionsRunner(runner, self._timeout, self._priority))

    def _parts(self) -> Sequence[Step[..., Any]]:
        return (self.step,)

    def _counters(self) -> Iterator[tuple[Step[..., Any], Counters]]:
        return self.step._counters()

    def _graph(self) -> GraphSpec | None:
        return self.step._graph()

    def replace(self, **changes: Any) -> Self:
        return type(self)(self.step.replace(**changes), self._timeout, self._priority)
