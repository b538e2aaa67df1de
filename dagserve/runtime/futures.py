"""The future that `submit` gives."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import TypeVar

from dagserve.errors import Error
from dagserve_ext.condition import Condition
from dagserve_ext.delivery import FutureRequest

R = TypeVar("R")


class CallFuture(Future[R]):
    """Its request knows whether the call has begun, so the scheduler never has to take this future's lock to say so."""

    request: FutureRequest

    def __init__(self) -> None:
        # What `Future.__init__` sets, but for a lighter condition.
        self._condition = Condition()  # type: ignore[assignment]
        self._state, self._result, self._exception = PENDING, None, None
        self._waiters = []
        self._done_callbacks: list[Callable[[Future[R]], object]] = []
        self._process = os.getpid()

    def cancel(self) -> bool:
        if self.request.cancel():
            super().cancel()
            self.set_running_or_notify_cancel()  # What `wait` and `as_completed` listen for.
        return self.request.cancelled

    def abandon(self) -> None:
        """Drop whatever has not begun, even if some has. The future then fails at once."""
        self.request.abandon()

    def running(self) -> bool:
        return self.request.has_begun() and not self.done()

    def result(self, timeout: float | None = None) -> R:
        try:
            error = self.exception(timeout)
            if error is not None:  # The base class would overlook an exception that is falsy.
                raise error
            return self._result  # type: ignore[return-value]
        finally:
            error = None  # Or the error's traceback would hold the error, and the future that holds it.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._process != os.getpid() and not self.done():
            raise Error("this call began before a fork, and goes on only in the parent process")
        self.request.before_blocking()
        try:
            return super().exception(timeout)
        finally:
            self.request.after_blocking()


def settle(future: Future[R], action: Callable[[], R], error: BaseException | None = None) -> None:
    """Give `future` the outcome of `action`, or `error` if it cannot be run."""
    try:
        if error is not None:
            raise error
        result = action()
    except BaseException as failure:
        future.set_exception(failure)
    else:
        future.set_result(result)
