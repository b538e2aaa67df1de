"""`ds.trace`."""

import json
import os
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from dagserve.observe import markup
from dagserve.observe.traces import chrome, timeline
from dagserve.observe.traces.slices import FailedEvent, Request, Slice, name_of_thread, slices_of
from dagserve.runtime.checks import check_count
from dagserve.runtime.listening import Event, Record, listen

_MOST_DRAWN = 1500  # Calls. More would bloat a notebook, and be too thin to see.


class Trace:
    """The latest requests of the whole process that began and ended inside a `with` block. Made by `ds.trace`."""

    def __init__(self, limit: int) -> None:
        check_count("limit", limit, 2)
        # Each request's events, and then a plain tuple of its other fields. One `extend` adds them and needs no lock.
        self._items: deque[Any] = deque(maxlen=limit)
        self._seen = 0
        self._stop: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        if self._stop is not None:
            raise RuntimeError("this trace is already recording; make another with ds.trace()")
        self._stop = listen(self._keep)
        return self

    def __exit__(self, *exception: object) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()

    @property
    def dropped(self) -> int:
        """How many requests made way for later ones. The oldest that is left may have lost its first calls."""
        return self._seen - sum(type(item) is tuple for item in self._items.copy())

    @property
    def slices(self) -> list[Slice]:
        """Every request, wait and run, in order of their start."""
        return slices_of(self._kept())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, for Perfetto or `chrome://tracing`."""
        events = list(chrome.trace_events(self.slices))
        document = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"dropped_requests": self.dropped}}
        with open(path, "w", encoding="ascii") as file:
            file.write(json.dumps(document))

    def to_svg(self) -> str:
        """The timeline of the latest requests."""
        return markup.to_svg(timeline.draw(slices_of(self._drawn())))

    def __repr__(self) -> str:
        return f"<dagserve.Trace of {self._seen:,} requests>"

    def _repr_html_(self) -> str:
        drawn = self._drawn()
        if not drawn:
            return markup.to_html(markup.paragraph("No request has begun and ended during this trace."))
        parts = [timeline.draw(slices_of(drawn))]
        if (seen := self._seen) > len(drawn):
            shown = f"The last {len(drawn):,} of {seen:,} requests. save() writes the last {seen - self.dropped:,}."
            parts.append(markup.paragraph(shown))
        return markup.to_html(*parts)

    def _keep(self, record: Record) -> None:
        """Runs for each request, before its caller has the result. It keeps no value, context or exception."""
        if self._stop is None:
            return
        items: list[Any] = []
        threads = {}  # Named for each request, since a thread that ends leaves its id to the next one.
        for event in record.events:
            items.append(event if event.error is None else FailedEvent.of(event))
            if event.thread not in threads:
                threads[event.thread] = name_of_thread(event.thread)
        error = None if record.error is None else type(record.error).__name__
        self._seen += 1
        items.append((record.name, record.serial, record.parent, record.began, record.ended, error, threads))
        self._items.extend(items)

    def _kept(self) -> list[Request]:
        requests: list[Request] = []
        events: list[Event | FailedEvent] = []
        for item in self._items.copy():
            if type(item) is tuple:
                requests.append(Request._make((*item, events)))
                events = []
            else:
                events.append(item)
        return requests

    def _drawn(self) -> list[Request]:
        drawn: list[Request] = []
        room = _MOST_DRAWN
        for request in reversed(self._kept()):
            if drawn and len(request.events) >= room:
                break
            drawn.append(request._replace(events=request.events[:room]))
            room -= len(request.events) + 1
        return drawn[::-1]


def trace(limit: int = 100_000) -> Trace:
    """`with ds.trace() as t:` records what runs where and when. It keeps the latest `limit` requests and calls."""
    return Trace(limit)
