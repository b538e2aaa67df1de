"""Pipelines: graphs of steps, as one step."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import attrs

from dagserve.graph.bytecode import function_of
from dagserve.graph.compiling import compile_plan
from dagserve.graph.rebinding import watch_names
from dagserve.graph.spec import GraphSpec, Place
from dagserve.graph.tracing import cycle_message, parameters_of, trace
from dagserve.runtime.checks import optional_positive_int
from dagserve.runtime.service import Cycle, Service
from dagserve.steps.decorated import Decorated, declared_length, name_of
from dagserve.steps.step import Step
from dagserve_ext.bindings import Bindings

P = ParamSpec("P")
R = TypeVar("R")


def default_workers() -> int:
    return max(8, (os.cpu_count() or 1) + 4)


def build_graph(step: Step[..., Any], graph: GraphSpec, service: Service) -> None:
    """Start the steps in `graph`, and make its plan the product of `service`."""
    runners = {}
    for part in graph.steps():
        try:
            runners[part] = part._join(service)
        except Cycle:
            raise next(node for node in graph.nodes if node.step is part).place.mistake(
                *cycle_message(step.name)
            ) from None
    service.product = compile_plan(step.name, graph, runners)
    for plan in filter(None, (service.product, service.product.resident)):
        plan.measure(step._door.overall, None)


@attrs.define
class _Trace:
    graph: GraphSpec
    bindings: Bindings
    was_built: bool = False


@attrs.frozen(eq=False, slots=False, repr=False)
class Pipeline(Decorated[P, R]):
    """Made by `ds.pipeline`."""

    workers: int | None = attrs.field(validator=optional_positive_int)
    max_pending: int | None = attrs.field(validator=optional_positive_int)
    place: Place
    _traces: list[_Trace] = attrs.field(init=False, factory=list)  # The latest, if any.

    def __attrs_post_init__(self) -> None:
        self._look_like_function()
        self._declare(self.workers or default_workers(), self.max_pending)

    def _trace(self, to_build: bool = False) -> _Trace:
        """The body runs once per start: a trace that was needed ahead of a start is kept for it."""
        for latest in list(self._traces):
            if not latest.bindings.changed() and not (to_build and latest.was_built):
                return latest
        function = function_of(self.function)
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise self.place.mistake(
                f"the body of pipeline {self.name!r} must be a plain function",
                "Call async ops without `await` there, and await the pipeline's acall().",
            )
        bindings = watch_names(self.function)
        self._traces[:] = [latest := _Trace(trace(self.name, self.function, self.place), bindings())]
        return latest

    def _declaration(self) -> dict[str, Any]:
        return super()._declaration() | {"_traces": []}

    def _build(self, service: Service) -> None:
        latest = self._trace(to_build=self._door.share.service is None)
        latest.was_built = True
        service.bindings = latest.bindings
        build_graph(self, latest.graph, service)

    def _graph(self) -> GraphSpec:
        return self._trace().graph

    def _parts(self) -> Sequence[Step[..., Any]]:
        return (self._traces[0] if self._traces else self._trace()).graph.steps()

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        parameters_of(self.function, self.place).check_call(positional, keywords)

    def _unpacks_into(self) -> int | None:
        return self._trace().graph.unpacks_into() or declared_length(inspect.signature(self.function))


@overload
def pipeline(
    fn: Callable[P, R], *, name: str | None = None, workers: int | None = None, max_pending: int | None = None
) -> Pipeline[P, R]: ...
@overload
def pipeline(
    fn: None = None, *, name: str | None = None, workers: int | None = None, max_pending: int | None = None
) -> Callable[[Callable[P, R]], Pipeline[P, R]]: ...
def pipeline(
    fn: Any = None, *, name: str | None = None, workers: int | None = None, max_pending: int | None = None
) -> Any:
    """Make a step of a function or method that wires other steps together.

    Its body runs when the pipeline starts, on stand-in values, and again when a global or closure name that it reads
    has been rebound. `workers` is how many threads run its nodes, beside callers that wait. `max_pending` is the most
    calls from outside, queued and running.
    """
    if fn is None:
        return functools.partial(pipeline, name=name, workers=workers, max_pending=max_pending)
    if not callable(fn):
        raise TypeError(f"a pipeline must be callable, but got {fn!r}; settings go by keyword")
    return Pipeline(fn, name_of(fn) if name is None else name, workers, max_pending, Place.of(sys._getframe(1)))
