"""Slices in Chrome's trace event format, which Perfetto opens."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from dagserve.observe.text import printable
from dagserve.observe.traces.slices import Slice, into_lanes, runs_by_thread


def trace_events(slices: Sequence[Slice]) -> Iterator[dict[str, Any]]:
    """Runs lie on their threads. The rest belong to no thread, and become async events."""
    origin, process = slices[0].began if slices else 0, os.getpid()

    def event(each: Slice, name: str, phase: str, moment: int, **more: Any) -> dict[str, Any]:
        when = (moment - origin) / 1000
        return {"name": printable(name), "cat": each.kind, "ph": phase, "ts": when, "pid": process, "tid": 0} | more

    tracks = itertools.count(1)
    for thread, runs in runs_by_thread(slices).items():
        # Perfetto drops slices that overlap on one track, as those of async ops do. So a thread may take several.
        for index, lane in enumerate(into_lanes(runs)):
            track, name = next(tracks), printable(thread) + f" ({index + 1})" * bool(index)
            yield {"name": "thread_name", "ph": "M", "ts": 0, "pid": process, "tid": track, "args": {"name": name}}
            for run in lane:
                yield event(
                    run, run.name, "X", run.began, tid=track, dur=(run.ended - run.began) / 1000, args=_args(run)
                )
    for key, each in enumerate(slices):
        if each.thread is None:
            name = f"{each.name} {each.kind}"
            yield event(each, name, "b", each.began, id2={"local": hex(key)}, args=_args(each))
            yield event(each, name, "e", each.ended, id2={"local": hex(key)})


def _args(each: Slice) -> dict[str, Any]:
    args = {"requests": each.requests, "rows": each.rows, "error": each.error, "parent": each.parent}
    return {name: value for name, value in args.items() if value is not None}
