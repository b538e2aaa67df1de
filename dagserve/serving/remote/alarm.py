"""Cancelling tasks that run too long. They share one timer, since a timer each is a large part of a small call."""

import asyncio
import contextvars
import math
import time
from typing import Any

_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 3600.0


class Alarm:
    def __init__(self) -> None:
        self.tasks: dict[asyncio.Task[Any], float] = {}
        """When each is due. A task removes itself."""
        self._timer: asyncio.TimerHandle | None = None
        self._set_for = math.inf

    def watch(self, due: float) -> asyncio.Task[Any]:
        """Cancel the current task once `time.monotonic()` has reached `due`."""
        task = asyncio.current_task()
        assert task is not None
        self.tasks[task] = due
        if due < self._set_for:
            self._set(due)
        return task

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._set_for = None, math.inf

    def _set(self, due: float) -> None:
        self.stop()
        seconds = min(max(due - time.monotonic(), _SHORTEST_WAIT), _LONGEST_WAIT)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._ring, context=contextvars.Context())
        self._set_for = due

    def _ring(self) -> None:
        self.stop()
        now = time.monotonic()
        for task, due in self.tasks.items():
            if due <= now:
                task.cancel()
        if self.tasks:
            self._set(min(self.tasks.values()))
