"""A second event loop, where large requests take turns, so that the first goes on answering small ones."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class SideLoop:
    """Its thread starts with the first request that needs it, and ends when this is closed or dropped."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def run(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Cancelling the result cancels the work."""
        with self._starting:
            if self._thread is None or not self._thread.is_alive():  # A forked child has no copy of the thread.
                self._start()
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def close(self) -> None:
        if self._thread is not None:
            self._stop()
            self._thread.join()

    def _start(self) -> None:
        loop = asyncio.SelectorEventLoop()
        thread = threading.Thread(target=_run, args=[loop], name="dagserve large requests", daemon=True)
        thread.start()
        self._loop, self._thread = loop, thread
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._stop.atexit = False  # A server still finishes its requests then.


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
