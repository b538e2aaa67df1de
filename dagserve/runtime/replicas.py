"""Putting an op's replicas behind a gate, and closing each one once it is idle."""

import functools
import queue
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dagserve.errors import logger
from dagserve.runtime.batch import Batch
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.placement import Placement
from dagserve.runtime.service import Service, stop_pool
from dagserve_ext.batcher import Batcher
from dagserve_ext.calls import add_note
from dagserve_ext.gate import Gate
from dagserve_ext.pool import PoolKind, WorkerPool
from dagserve_ext.rows import Layout
from dagserve_ext.threads import Crew

# A gate's threads go on to run what their results make ready, and more start meanwhile to keep the replicas busy.
_SPARE_THREADS = 64


@attrs.frozen
class Replicas:
    """Callables that each serve one call at a time. `close` is called for each, and then `close_all`."""

    callables: Sequence[Callable[..., Any]]
    close: Callable[[Any, Deadline], None] | None = None
    close_all: Callable[[], None] | None = None
    prepare: Callable[[tuple[Any, ...], dict[str, Any] | None], tuple[Any, ...]] | None = None
    batch: Batch | None = None
    layout: Layout | None = None

    def start_gate(self, service: Service, name: str, placement: Placement) -> Gate:
        threads = WorkerPool(name, PoolKind.GATE, len(self.callables) + _SPARE_THREADS)
        common = {"own_pool": threads, "pool": placement.pool, "launcher": placement.launcher, "prepare": self.prepare}
        if self.batch is None or self.layout is None:
            gate = Gate(name, self.callables, **common)
        else:
            batch = self.batch
            gate = Batcher(name, self.callables, self.layout, batch.limit, batch.wait, batch.sizes or (), **common)
        service.on_close(functools.partial(stop_pool, threads))
        service.on_close(functools.partial(self._retire, gate))
        return gate

    def _retire(self, gate: Gate, deadline: Deadline) -> None:
        idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        gate.retire(idle.put)
        if self.close is not None or self.close_all is not None:
            self._close_as_idle(idle, len(self.callables), deadline)

    def _close_as_idle(self, idle: "queue.SimpleQueue[Any]", count: int, deadline: Deadline) -> None:
        for remaining in range(count, 0, -1):
            try:
                replica = idle.get(timeout=deadline.grace())
            except queue.Empty:  # Still in a call, which must not find it closed.
                wait = functools.partial(self._close_as_idle, idle, remaining, Deadline.after(None))
                Crew("cleanup").start(wait, lambda _: None)
                return
            if self.close is not None:
                self.close(replica, deadline)
        if self.close_all is not None:
            self.close_all()


def build_instances(name: str, factory: Callable[[], Any], count: int, placement: Placement) -> list[Any]:
    instances: list[Any] = []
    try:
        for _ in range(count):
            instances.append(placement.run(factory).result())
    except BaseException as error:
        for instance in instances:
            close_instance(name, placement, instance, Deadline.after(None))
        add_note(error, f"while building {name!r}")
        raise
    return instances


def close_instance(name: str, placement: Placement, instance: Any, deadline: Deadline) -> None:
    """On another thread, so that a `close()` that hangs holds up nobody past the deadline."""

    def close() -> None:
        try:
            placement.run(instance.close).result()
        except BaseException:
            logger.exception("close() of %r failed", name)

    if hasattr(instance, "close"):
        crew = Crew(f"{name} close")
        crew.start(close, lambda _: close())
        crew.join(deadline.grace())
