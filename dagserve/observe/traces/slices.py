"""Recorded requests as stretches of time, for the timeline and the trace file."""

import heapq
import threading
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import attrs

from dagserve.runtime.listening import Event
from dagserve.steps.views import unique_names


class FailedEvent(NamedTuple):
    """An event with only the name of its error. The error itself would keep its frames alive, and all their data."""

    name: str
    thread: int
    queued: int
    began: int
    ended: int
    batches: Sequence[tuple[int, int, int, int, int]]
    has_parts: bool
    error: str

    @classmethod
    def of(cls, event: Event) -> "FailedEvent":
        times = event.queued, event.began, event.ended
        return cls(event.name, event.thread, *times, event.batches, event.has_parts, type(event.error).__name__)


class Request(NamedTuple):
    name: str
    serial: int
    parent: int | None
    began: int
    ended: int
    error: str | None
    thread_names: dict[int, str]
    events: list[Event | FailedEvent]


@attrs.frozen
class Slice:
    """A stretch of time, in nanoseconds of `time.monotonic_ns`.

    A `run` is an op or a model at work on `thread`; for a batch it has `rows`, and all the `requests` that shared it.
    A `queue` is one call's wait for a thread, a replica or a batch. A `pipeline` is one nested in a `request`.
    """

    kind: Literal["request", "pipeline", "queue", "run"]
    name: str
    began: int
    ended: int
    requests: list[int]
    thread: int | None = None
    rows: int | None = None
    error: str | None = None
    parent: int | None = None
    """For a request that an op made, the request that the op was serving."""
    thread_name: str = ""


def name_of_thread(ident: int) -> str:
    """`threading.enumerate` would lock and copy all the threads, for each request."""
    thread = threading._active.get(ident)  # type: ignore[attr-defined]
    return f"thread {ident}" if thread is None else str(thread.name)


def slices_of(requests: Iterable[Request]) -> list[Slice]:
    """In order of their start, and a longer one before those inside it."""
    slices: list[Slice] = []
    batches: dict[int, Slice] = {}
    for name, serial, parent, began, ended, error, thread_names, events in requests:
        slices.append(Slice("request", name, began, ended, [serial], error=error, parent=parent))
        for event in events:
            error = event.error if isinstance(event, FailedEvent) else None
            if event.has_parts:
                slices.append(Slice("pipeline", event.name, event.began, event.ended, [serial], error=error))
                continue
            if event.began > event.queued:
                slices.append(Slice("queue", event.name, event.queued, event.began, [serial]))
            if not event.batches:
                span, where = (event.name, event.began, event.ended), thread_names[event.thread]
                slices.append(Slice("run", *span, [serial], event.thread, error=error, thread_name=where))
            for key, rows, start, end, thread in event.batches:
                if key not in batches:
                    where = thread_names.get(thread) or name_of_thread(thread)  # For a split call's later parts.
                    batches[key] = Slice("run", event.name, start, end, [], thread, rows, thread_name=where)
                batch = batches[key]
                if serial not in batch.requests[-1:]:
                    batch.requests.append(serial)
                if error is not None:
                    batches[key] = attrs.evolve(batch, error=error)
    return sorted([*slices, *batches.values()], key=lambda each: (each.began, -each.ended))


def into_lanes(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Share out slices, given in order of their start, among as few lanes as leave none overlapping."""
    lanes: list[list[Slice]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for each in slices:
        while busy and busy[0][0] <= each.began:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = heapq.heappop(free)
        lanes[lane].append(each)
        heapq.heappush(busy, (each.ended, lane))
    return lanes


def runs_by_thread(slices: Iterable[Slice]) -> dict[str, list[Slice]]:
    """The threads of a pool have one name, so they are numbered here."""
    threads: dict[tuple[int, str], list[Slice]] = {}
    for each in slices:
        if each.thread is not None:
            threads.setdefault((each.thread, each.thread_name), []).append(each)
    return dict(zip(unique_names(name for _, name in threads), threads.values(), strict=True))
