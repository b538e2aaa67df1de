"""`stats()` as Prometheus metrics. They are read when Prometheus asks, so requests pay nothing."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from dagserve.errors import import_extra, logger
from dagserve.runtime.stats import NodeStats, Timing
from dagserve.steps.step import Options, Step

if TYPE_CHECKING:
    from prometheus_client import Metric

_Sample: TypeAlias = tuple[str, str, dict[str, str], float]  # A family, a suffix, labels and a value.

_ROW_BOUNDS = [2**power for power in range(13)]
_FAMILIES = {
    "dagserve_requests": ("counter", "Calls of the exported step itself, failed and cancelled ones too."),
    "dagserve_request_errors": ("counter", "Requests that failed or timed out."),
    "dagserve_request_seconds": ("summary", "Time from a request to its result, waits included."),
    "dagserve_calls": ("counter", "Calls, failed ones too."),
    "dagserve_errors": ("counter", "Calls that failed."),
    "dagserve_run_seconds": ("summary", "Time from a call's start to its end."),
    "dagserve_queue_seconds": ("summary", "Time that a call waited for a thread, a replica or a batch."),
    "dagserve_batch_rows": ("histogram", "Rows in a batch."),
    "dagserve_replica_busy_seconds": ("counter", "Time that a replica worked, for all its callers."),
    "dagserve_unfused_batches": ("counter", "Batches that left with room to spare while other calls waited."),
}


class PrometheusCollector:
    """A collector to register with `prometheus_client`. It does not keep its steps alive."""

    def __init__(self, *steps: Step[..., Any]) -> None:
        self._client = import_extra("prometheus_client", "prometheus")
        # Copying a `WeakValueDictionary` fails if another thread adds to it meanwhile.
        self._steps: dict[str, weakref.ref[Step[..., Any]]] = {}
        for step in steps:
            if getattr(step, "name", None) in self._steps:
                raise ValueError(f"two steps are named {step.name!r}; give one another with add(step, name=...)")
            self.add(step)

    def add(self, step: Step[..., Any], name: str | None = None) -> None:
        """Export `step` too, in place of any earlier one of that name."""
        if not isinstance(step, Step):
            raise TypeError(f"expected an op, a model or a pipeline, not {step!r}")
        self._steps[step.name if name is None else name] = weakref.ref(step.step if isinstance(step, Options) else step)

    def describe(self) -> "list[Metric]":
        return [self._client.Metric(name, about, kind) for name, (kind, about) in _FAMILIES.items()]

    def collect(self) -> "list[Metric]":
        families = {family.name: family for family in self.describe()}
        for name, reference in dict(self._steps).items():
            step = reference()
            try:
                samples = [] if step is None else list(_step_samples(step))
            except Exception:  # Such as a pipeline whose body has a mistake. The others are still reported.
                logger.exception("cannot read the stats of %r", name)
                continue
            for family, suffix, labels, value in samples:
                families[family].add_sample(family + suffix, {"step": _encodable(name)} | labels, value)
        return list(families.values())


def _encodable(name: str) -> str:
    """A file's name can hold lone surrogates, and one would fail the whole scrape."""
    return name.encode(errors="backslashreplace").decode()


def _step_samples(step: Step[..., Any]) -> Iterator[_Sample]:
    requests = NodeStats.of(step._door.requests)
    yield "dagserve_requests", "_total", {}, requests.calls
    yield "dagserve_request_errors", "_total", {}, requests.errors
    yield from _summary("dagserve_request_seconds", requests.latency, requests.calls)
    for node, stats in step.stats().items():
        for family, suffix, labels, value in _node_samples(stats):
            yield family, suffix, {"node": _encodable(node)} | labels, value


def _summary(family: str, timing: Timing, count: int) -> Iterator[_Sample]:
    yield family, "", {"quantile": "0.5"}, timing.p50
    yield family, "", {"quantile": "0.99"}, timing.p99
    yield family, "_count", {}, count
    yield family, "_sum", {}, timing.total


def _node_samples(stats: NodeStats) -> Iterator[_Sample]:
    yield "dagserve_calls", "_total", {}, stats.calls
    yield "dagserve_errors", "_total", {}, stats.errors
    yield from _summary("dagserve_run_seconds", stats.latency, stats.calls)
    yield from _summary("dagserve_queue_seconds", stats.queue_wait, stats.calls)
    if sizes := stats.batch_sizes:
        for bound in _ROW_BOUNDS:
            within = sum(count for rows, count in sizes.items() if rows <= bound)
            yield "dagserve_batch_rows", "_bucket", {"le": str(float(bound))}, within
        yield "dagserve_batch_rows", "_bucket", {"le": "+Inf"}, sum(sizes.values())
        yield "dagserve_batch_rows", "_count", {}, sum(sizes.values())
        yield "dagserve_batch_rows", "_sum", {}, sum(rows * count for rows, count in sizes.items())
    for replica, seconds in enumerate(stats.replica_seconds):
        yield "dagserve_replica_busy_seconds", "_total", {"replica": str(replica)}, seconds
    for reason, count in stats.unfused.items():
        yield "dagserve_unfused_batches", "_total", {"reason": reason}, count
