"""The threads on which grpcio runs calls."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from dagserve.runtime.futures import settle
from dagserve_ext import pool
from dagserve_ext.threads import Crew


class CallThreads:
    """Unlike a `ThreadPoolExecutor`'s, they end after a burst, and an open stream cannot keep Python from exiting."""

    def __init__(self) -> None:
        self._crew = Crew("gRPC call")
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._spare = 0  # The threads with nothing to do, less the jobs that wait.

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            needs_thread = self._spare <= 0
            self._spare -= not needs_thread
        self._jobs.put(functools.partial(settle, future, functools.partial(function, *args)))
        if needs_thread:
            self._crew.start(self._work, lambda error: self._count_spare(-1))  # The job waits for another thread.
        return future

    def stop(self, seconds: float) -> None:
        self._jobs.put(None)
        self._crew.join(seconds)

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job
            self._count_spare(1)

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                job = self._jobs.get(timeout=pool.SPARE_THREAD_SECONDS)
                if job is None:
                    self._jobs.put(None)
                return job
            with self._lock:
                if self._spare > 0:
                    self._spare -= 1
                    return None

    def _count_spare(self, change: int) -> None:
        with self._lock:
            self._spare += change
