"""Testing pipelines on the scheduler that runs them in production."""

import concurrent.futures
import contextlib
import contextvars
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from dagserve.observe.answers import differences
from dagserve.runtime.batch import Batch
from dagserve.runtime.listening import Event, Record, listen
from dagserve.runtime.service import Service
from dagserve.steps.combinators import Alias, Combinator
from dagserve.steps.op import op
from dagserve.steps.step import Options, Step
from dagserve_ext.caller import run_serially
from dagserve_ext.device_views import DeviceView
from dagserve_ext.nests import change_leaves

__all__ = ["assert_fusable", "intermediates", "override", "serial"]

_PATIENCE = 0.25  # Seconds for the samples to meet in one batch.
_capturing: contextvars.ContextVar[object] = contextvars.ContextVar("dagserve_capturing")


@attrs.frozen(eq=False, slots=False, repr=False)
class _StandIn(Combinator[..., Any]):
    real: Step[..., Any]

    def _build(self, service: Service) -> None:
        # What is loaded stays so, for when the override ends.
        if lease := self.real._door.share.join(even_if_outdated=True):
            service.use(lease)
        service.product = self.steps[0]._join(service)


@contextlib.contextmanager
def override(step: Step[..., Any], fn: Callable[..., Any]) -> Iterator[None]:
    """Have `fn` stand in for `step` in every pipeline and thread. A step that has not started does not load.

    `fn` gets each call's own arguments, unfused. It may be a step itself.
    """
    if not isinstance(step, Step):
        raise TypeError(f"only a step can be overridden, not {step!r}")
    if not isinstance(fn, Step):
        fn = op(fn, name=step.name)
        fn._door.overall = step._door.overall
    if fn._door is step._door:
        raise ValueError(f"{step.name!r} cannot stand in for itself")
    previous = step._door.stand_in
    step._door.set_stand_in(_StandIn(step.name, (fn,), step))
    try:
        yield
    finally:
        step._door.set_stand_in(previous)


@contextlib.contextmanager
def serial() -> Iterator[None]:
    """Run everything that this thread or task calls on the calling thread, one node at a time, for a debugger."""
    undo = run_serially()
    try:
        yield
    finally:
        undo()


def intermediates(step: Step[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, list[Any]]:
    """Call `step` serially, and give by step name a copy of each value that a step inside it returned."""
    found: dict[str, list[Any]] = {}
    with _own_events(values=True) as events, serial():
        step(*args, **kwargs)
    for event in sorted(events, key=lambda event: event.ended):
        if event.error is None:
            found.setdefault(event.name, []).append(change_leaves(event.value, _on_host))
    return found


def _on_host(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, DeviceView) else value


def assert_fusable(step: Step[..., Any], *samples: Any, rtol: float = 1e-4, atol: float = 1e-5) -> None:
    """Check that each sample gives the same answer fused as alone. A sample is one argument, or a tuple of them.

    A step without `batch=` is tried as if it had one. Floats are compared within `rtol` and `atol`.
    """
    if not samples:
        raise TypeError("assert_fusable needs at least one sample")
    calls = [sample if isinstance(sample, tuple) else (sample,) for sample in samples]
    close = functools.partial(np.allclose, rtol=rtol, atol=atol, equal_nan=True)
    with contextlib.ExitStack() as stack:
        twins = []
        for part in _fusing_parts(step):
            batch = attrs.evolve(part.settings.batch or Batch(1 << 20), wait=_PATIENCE)
            twins.append(stack.enter_context(part.replace(batch=batch, cache=None, retries=0)))
            stack.enter_context(override(part, twins[-1]))
        door = stack.enter_context(Alias(step.name, (step,)))
        with serial():
            alone = [door(*copy.deepcopy(call)) for call in calls]
        # Each sample gets different neighbours, its own double among them.
        for order in (list(range(len(calls))), list(reversed(range(len(calls)))) * 2):
            with _own_events() as events:
                futures = [door.submit(*copy.deepcopy(calls[index])) for index in order]
                concurrent.futures.wait(futures)
            # Running a failed batch again in parts hides the fault from its callers.
            if reruns := [event.name for event in events if event.was_rerun]:
                raise AssertionError(f"{reruns[0]!r} raised, or gave a wrong number of rows, for a fused batch")
            for index, future in zip(order, futures, strict=True):
                if (error := future.exception()) is not None:
                    raise AssertionError(f"sample {index} works alone, but fused it raises {error!r}") from error
                for where, fused, expected in differences(future.result(), alone[index], close):
                    raise AssertionError(
                        f"sample {index} differs: {where} is {fused!r:.300} fused, {expected!r:.300} alone"
                    )


def _fusing_parts(step: Step[..., Any]) -> list[Any]:
    """The batched ops and models in `step`, or `step` itself if it is an op or a model."""
    step = step.step if isinstance(step, Options) else step
    if hasattr(step, "settings"):
        return [step]
    parts = [part for part in step._inner_steps() if getattr(getattr(part, "settings", None), "batch", None)]
    if not parts:
        raise AssertionError(f"nothing in {step.name!r} has batch=, so nothing fuses")
    return parts


@contextlib.contextmanager
def _own_events(values: bool = False) -> Iterator[list[Event]]:
    """Collect the events of the requests that this context makes."""
    events: list[Event] = []

    def collect(record: Record) -> None:
        if record.context.get(_capturing) is events:
            events.extend(record.events)

    token, stop = _capturing.set(events), listen(collect, values=values)
    try:
        yield events
    finally:
        stop()
        _capturing.reset(token)
