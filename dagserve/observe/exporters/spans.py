"""Requests as OpenTelemetry spans, made from their records once they have ended."""

import os
import threading
import time
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Self

from dagserve.errors import import_extra, logger
from dagserve.runtime.listening import Event, Record, listen

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

_MOST_REMEMBERED = 4096


class SpanExport:
    """Made by `ds.export_spans`. It runs until `close()`, or the end of a `with` block."""

    def __init__(self, tracer_provider: "TracerProvider | None") -> None:
        self._api = import_extra("opentelemetry.trace", "opentelemetry")
        self._provider = tracer_provider  # Held, since `export_spans` goes by its id.
        self._tracer = self._api.get_tracer("dagserve", tracer_provider=tracer_provider)
        self._is_closed = self._has_failed = False
        self._forget_requests()
        self._stop = listen(self._receive)

    def _forget_requests(self) -> None:
        # A request that an op makes usually ends first, and then waits here for its parent's span to exist.
        self._waiting: OrderedDict[int, list[Record]] = OrderedDict()
        self._waiting_count = 0
        self._exported: OrderedDict[int, tuple[Span, Span]] = OrderedDict()  # A request's span, and its caller's.
        self._lock = threading.RLock()

    def close(self) -> None:
        self._stop()
        with self._lock:
            self._is_closed = True
            orphans = [record for records in self._waiting.values() for record in records]
            self._waiting.clear()
        for record in orphans:
            self._export(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self, record: Record) -> None:
        ready = [record]
        with self._lock:
            if record.parent is not None and record.parent not in self._exported and not self._is_closed:
                self._waiting.setdefault(record.parent, []).append(record)
                self._waiting_count += 1
                ready = self._take_waiting(next(iter(self._waiting))) if self._waiting_count > _MOST_REMEMBERED else []
        for each in ready:
            self._export(each)

    def _take_waiting(self, parent: int) -> list[Record]:
        records = self._waiting.pop(parent, [])
        self._waiting_count -= len(records)
        return records

    def _export(self, record: Record) -> None:
        try:
            # In the caller's context, where its span and its baggage are, whichever thread this is.
            spans = record.context.copy().run(self._make_spans, record)
        except Exception:
            spans = self._api.INVALID_SPAN, self._api.INVALID_SPAN
            if not self._has_failed:
                self._has_failed = True
                logger.exception("exporting spans failed; this is logged once")
        with self._lock:
            self._exported[record.serial] = spans
            if len(self._exported) > _MOST_REMEMBERED:
                self._exported.popitem(last=False)
            children = self._take_waiting(record.serial)
        for child in children:
            self._export(child)

    def _make_spans(self, record: Record) -> "tuple[Span, Span]":
        """Gives the request's span and its caller's, with nothing left of them but their ids."""
        current = self._api.get_current_span()
        parent, outer = current, None if record.parent is None else self._exported.get(record.parent)
        # A span that the op opened around its call is nearer than the op's request.
        if outer and current.get_span_context() in (outer[1].get_span_context(), self._api.INVALID_SPAN_CONTEXT):
            parent = outer[0]
        offset = time.time_ns() - time.monotonic_ns()
        request = self._start(record.name, parent, record.began + offset, {"dagserve.request": record.serial})
        if request.is_recording():
            for event in record.events:
                span = self._start(event.name, request, event.began + offset, _attributes(event))
                self._end(span, event.error, event.ended + offset)
        self._end(request, record.error, record.ended + offset)
        ids = self._api.NonRecordingSpan
        return ids(request.get_span_context()), ids(current.get_span_context())

    def _start(self, name: str, parent: "Span", moment: int, attributes: dict[str, Any]) -> "Span":
        context = self._api.set_span_in_context(parent)
        return self._tracer.start_span(name, context, attributes=attributes, start_time=moment)  # type: ignore[no-any-return]

    def _end(self, span: "Span", error: BaseException | None, moment: int) -> None:
        if error is not None and span.is_recording():
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(self._api.StatusCode.ERROR)
            span.record_exception(error, timestamp=moment)
        span.end(moment)


def _attributes(event: Event) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "dagserve.queue_seconds": (event.began - event.queued) / 1e9,
        "thread.id": event.thread,
    }
    if batches := event.batches:
        attributes["dagserve.batch.ids"] = [batch[0] for batch in batches]
        attributes["dagserve.batch.rows"] = [batch[1] for batch in batches]
    return attributes


def export_spans(tracer_provider: "TracerProvider | None" = None) -> SpanExport:
    """From now on, give each request a span in its caller's trace, with a child for each step that it calls.

    The provider is by default OpenTelemetry's global one. A later export to the same provider takes over from this
    one, so that running a cell again doubles nothing.
    """
    export = SpanExport(tracer_provider)
    earlier = _latest.get(id(tracer_provider))
    _latest[id(tracer_provider)] = export
    if earlier is not None:
        earlier.close()
    return export


def _after_fork() -> None:
    """The parent exports its own requests, and one of its threads may have held a lock."""
    for export in list(_latest.values()):
        export._forget_requests()


_latest: "weakref.WeakValueDictionary[int, SpanExport]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_after_fork)
