"""Ops: functions and classes as steps."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

import attrs

from dagserve.runtime.batch import Batch, as_batch
from dagserve.runtime.checks import check_count, non_negative_int, optional_positive_int
from dagserve.runtime.devices import Devices, as_devices, gpus_among, spread, with_download
from dagserve.runtime.placement import Placement, Pool, pool_for_a_copy
from dagserve.runtime.replicas import Replicas, build_instances, close_instance
from dagserve.runtime.service import Service
from dagserve.steps.decorated import Decorated, declared_length, name_of, without_partials
from dagserve.steps.step import Step
from dagserve_ext.caching import CachingRunner
from dagserve_ext.calls import Runner
from dagserve_ext.combinators import AttemptsRunner
from dagserve_ext.counters import Counters
from dagserve_ext.gate import Gate
from dagserve_ext.invocation import FunctionRunner
from dagserve_ext.rows import Layout

P = ParamSpec("P")
R = TypeVar("R")


class OpArguments(TypedDict, total=False):
    """The arguments that `op` and `Model` share."""

    batch: int | Batch | None
    replicas: int | None
    pool: Pool | Executor | None
    retries: int
    cache: int | None
    max_pending: int | None


@attrs.frozen(kw_only=True)
class OpSettings:
    batch: Batch | None = attrs.field(default=None, converter=as_batch)
    replicas: int | None = attrs.field(default=None, validator=optional_positive_int)
    pool: Pool | Executor | None = attrs.field(default=None)
    retries: int = attrs.field(default=0, validator=non_negative_int)
    cache: int | None = attrs.field(default=None, validator=attrs.validators.optional(non_negative_int))
    max_pending: int | None = attrs.field(default=None, validator=optional_positive_int)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.pool, Pool | Executor | None):
            raise TypeError(f"pool must be a ds.Pool or a concurrent.futures.Executor, not {self.pool!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: dict[str, Any] = attrs.asdict(self, recurse=False) | {"pool": pool_for_a_copy(self.pool)}
        return functools.partial(OpSettings, **arguments), ()

    def finish(self, runner: Runner, counters: Counters, on_device: bool = False) -> Runner:
        """Add the retries, the cache and the counting that go around any op."""
        if isinstance(runner, Gate):
            runner.report_to(counters)
        if self.retries:
            runner = AttemptsRunner(runner.name, runner, runner, self.retries)
        if self.cache:
            runner = CachingRunner(with_download(runner) if on_device else runner, self.cache)
        runner.measure(counters, f"in {runner.name!r}")
        return with_download(runner) if on_device and not self.cache else runner


def _class_in(function: Callable[..., Any]) -> type | None:
    """The class, if `function` builds callable instances. Others, like `str`, are plain functions here."""
    function = without_partials(function)
    if isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__):
        return function
    return None


def _is_async(function: Callable[..., Any]) -> bool:
    function = without_partials(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@attrs.frozen(eq=False, slots=False, repr=False)
class Op(Decorated[P, R]):
    """Made by `ds.op`."""

    settings: OpSettings
    outputs: int | None
    device: tuple[str, ...] = attrs.field(default=(), converter=as_devices)

    _keeps_ledger = False

    def __attrs_post_init__(self) -> None:
        if self.outputs is not None:
            check_count("outputs", self.outputs, 1)
        if self.settings.pool is not None and _is_async(self._callee):
            raise TypeError(f"{self.name!r} is async and runs on the shared event loop, so it takes no pool")
        if self._gpus:
            spread(self._gpus, self.settings.replicas)
            if _is_async(self._callee):
                raise TypeError(
                    f"{self.name!r} is async, so it takes no GPU; its work is queued without waiting anyway"
                )
            if isinstance(self.settings.pool, Executor):
                raise TypeError(f"{self.name!r} has a GPU, so its pool must be a ds.Pool")
        self._look_like_function()
        self._declare(max_pending=self.settings.max_pending)

    @property
    def _gpus(self) -> tuple[str, ...]:
        return gpus_among(self.device)

    @property
    def _callee(self) -> Callable[..., Any]:
        """What a call enters, as far as its signature goes."""
        cls = _class_in(self.function)
        if cls is None:
            return self.function
        method = inspect.getattr_static(cls, "__call__")
        return functools.partial(method, None) if inspect.isfunction(method) else cls.__call__

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self._callee)
        except (TypeError, ValueError):  # Many built-ins have none.
            return None

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        # A decorator may supply or take arguments that the function inside it does not show.
        if self._signature is not None and not hasattr(self._callee, "__wrapped__"):
            self._signature.bind(*[None] * positional, **dict.fromkeys(keywords))

    def _unpacks_into(self) -> int | None:
        return self.outputs or declared_length(self._signature)

    def _build(self, service: Service) -> None:
        settings = self.settings
        placement = Placement.start(service, self.name, settings.pool, _is_async(self._callee))
        if isinstance(settings.pool, Executor):
            runner = self._on_executor(service, settings.pool, placement)
        elif (
            settings.batch is None and settings.replicas is None and _class_in(self.function) is None and not self._gpus
        ):
            runner = FunctionRunner(self.name, self.function, placement.pool, placement.launcher)
        else:
            runner = self._replicas(placement).start_gate(service, self.name, placement)
        service.product = settings.finish(runner, self._door.overall, on_device=bool(self._gpus))

    def _on_executor(self, service: Service, executor: Executor, placement: Placement) -> Runner:
        from dagserve.runtime.workers.hosting import Hosted

        batch, is_class = self.settings.batch, _class_in(self.function) is not None
        hosted = Hosted(
            service,
            executor,
            self.name,
            self.function,
            is_class=is_class,
            replicas=self.settings.replicas,
            is_batched=batch is not None,
        )
        layout = None if batch is None else self._layout(batch)
        return hosted.start_runner(service, placement, Replicas((), batch=batch, layout=layout))

    def _replicas(self, placement: Placement) -> Replicas:
        count, batch = self.settings.replicas or 1, self.settings.batch
        layout = None if batch is None else self._layout(batch)
        if self._gpus:
            instances = self._device_replicas(placement)
        elif _class_in(self.function) is None:
            return Replicas([self.function] * count, batch=batch, layout=layout)
        else:
            instances = build_instances(self.name, self.function, count, placement)
        return Replicas(instances, functools.partial(close_instance, self.name, placement), batch=batch, layout=layout)

    def _device_replicas(self, placement: Placement) -> list[Any]:
        from dagserve.cuda.replica import DeviceReplica

        gpus, is_class = spread(self._gpus, self.settings.replicas), _class_in(self.function) is not None
        return build_instances(
            self.name, lambda: DeviceReplica(gpus.pop(0), self.function, is_class), len(gpus), placement
        )

    def _layout(self, batch: Batch) -> Layout:
        parameters = () if self._signature is None else self._signature.parameters.values()
        named = {kind: [each.name for each in parameters if each.kind == kind] for kind in inspect._ParameterKind}
        kinds = inspect.Parameter
        return Layout(
            self.name,
            named[kinds.POSITIONAL_ONLY] + named[kinds.POSITIONAL_OR_KEYWORD],
            shared=batch.shared,
            pad=batch.pad or {},
            positional_only=len(named[kinds.POSITIONAL_ONLY]),
            rest_name=next(iter(named[kinds.VAR_POSITIONAL]), None),
            keyword_only=named[kinds.KEYWORD_ONLY],
            on_device=bool(self._gpus),
        )


class OpDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[..., Callable[P, Coroutine[Any, Any, R]]], /) -> Op[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Op[P, R]: ...
    @overload
    def __call__(self, function: type[Callable[P, R]], /) -> Op[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Op[P, R]: ...


class _AllArguments(OpArguments, total=False):
    name: str | None
    outputs: int | None
    device: Devices


@overload
def op(fn: Callable[..., Callable[P, Coroutine[Any, Any, R]]], **arguments: Unpack[_AllArguments]) -> Op[P, R]: ...
@overload
def op(fn: Callable[P, Coroutine[Any, Any, R]], **arguments: Unpack[_AllArguments]) -> Op[P, R]: ...
@overload
def op(fn: type[Callable[P, R]], **arguments: Unpack[_AllArguments]) -> Op[P, R]: ...
@overload
def op(fn: Callable[P, R], **arguments: Unpack[_AllArguments]) -> Op[P, R]: ...
@overload
def op(fn: None = None, **arguments: Unpack[_AllArguments]) -> OpDecorator: ...
def op(
    fn: Any = None, *, name: str | None = None, outputs: int | None = None, device: Devices = None, **arguments: Any
) -> Any:
    """Make a step of a function, an `async def`, or a class that is built once per replica.

    name: for errors and `stats()`; by default the function's.
    batch: the most rows to fuse into one call, or a `Batch`.
    replicas: how many calls it serves at once. A plain function has no limit, and a class or a batched op has one,
        or on other processes one in each.
    pool: a `Pool` or an `Executor` to run on.
    device: a GPU such as "cuda:0", or a list to spread the replicas over. Each replica gets a stream.
    retries: extra attempts after an error.
    cache: how many results to keep, found by the values of the arguments.
    outputs: how many values its result unpacks into.
    max_pending: the most calls from outside, queued and running.
    """
    settings = OpSettings(**arguments)

    def decorate(function: Callable[..., Any]) -> Op[..., Any]:
        if not callable(function):
            raise TypeError(f"an op must be callable, but got {function!r}; settings go by keyword")
        return Op(function, name_of(function) if name is None else name, settings, outputs, device)

    return decorate if fn is None else decorate(fn)


def as_step(step: Callable[P, R]) -> Step[P, R]:
    return step if isinstance(step, Step) else op(step)
