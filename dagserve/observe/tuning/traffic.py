"""Keeps a step busy from several threads, each making one call after another, and times the calls."""

import contextvars
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dagserve.runtime.deadline import Deadline
from dagserve.steps.step import Step

PATIENCE = 5.0  # Seconds past the budget for the calls under way to end.


@attrs.frozen
class Run:
    """`answers` has the latest answer to each sample that was reached, by its index. `largest_batches` is by step."""

    throughput: float
    p50: float
    p99: float
    answers: dict[int, Any]
    largest_batches: dict[str, int] = attrs.Factory(dict)


def drive(step: Step[..., Any], samples: Sequence[tuple[Any, ...]], callers: int, seconds: float, end: Deadline) -> Run:
    """Call for `seconds`, and at least once from each caller. Raises the first error of any call."""
    latencies: list[float] = []
    answers: dict[int, Any] = {}
    errors: list[BaseException] = []
    turns = itertools.cycle(list(enumerate(samples)))
    go, stop = threading.Event(), threading.Event()

    def call_until_stopped() -> None:
        go.wait()
        try:
            for index, sample in turns:
                called = time.perf_counter()
                answers[index] = step(*sample)
                answered = time.perf_counter()
                latencies.append(answered - called)
                if answered - began >= seconds or stop.is_set():
                    break
        except BaseException as error:
            errors.append(error)
            stop.set()

    threads = [
        threading.Thread(
            target=contextvars.copy_context().run, args=[call_until_stopped], name="dagserve tune", daemon=True
        )
        for _ in range(callers)
    ]
    began = time.perf_counter()
    try:
        for thread in threads:
            thread.start()
        began = time.perf_counter()
        go.set()
        give_up = Deadline.after(end.left() + PATIENCE)
        for thread in threads:
            thread.join(give_up.left())
        elapsed = time.perf_counter() - began
    finally:
        stop.set()
        go.set()
    if errors:
        raise errors[0]
    if any(thread.is_alive() for thread in threads):
        raise TimeoutError(f"calls of {step.name!r} were still running {PATIENCE:g} s after the budget was spent")
    p50, p99 = np.percentile(latencies, (50, 99)).tolist()
    largest = {name: max(stats.batch_sizes) for name, stats in step.stats().items() if stats.batch_sizes}
    return Run(len(latencies) / elapsed, p50, p99, answers, largest)
