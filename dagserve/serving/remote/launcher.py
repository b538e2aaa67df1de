"""The thread on which all `Remote`s do their talking. Users' async ops have another, and so cannot hold it up."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from dagserve.runtime.event_loop import LoopLauncher
from dagserve.runtime.service import Lease, Share
from dagserve.serving.remote.balancer import Terms
from dagserve_ext.invocation import Invocation

T = TypeVar("T")

_share = Share("the connections to servers")


def acquire() -> Lease:
    return _share.acquire(functools.partial(Launcher.build, name="remote", new_loop=uvloop.new_event_loop))


class Launcher(LoopLauncher):
    """Its functions are `Balancer.call`."""

    uses_shared_loop = False

    def launch(
        self, call: Invocation, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], object]:
        seconds = call.seconds_left()
        terms = Terms(None if seconds is None else time.monotonic() + seconds, call.request_priority())
        return super().launch(call, function, (terms, args, kwargs), {})

    def run_here(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.wait_for(function(Terms(), args, kwargs))

    def wait_for(self, work: Coroutine[Any, Any, T], seconds: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(seconds)
        finally:
            future.cancel()
