"""The one event loop that all async ops share."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from dagserve.errors import Closed
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.service import Lease, Service, Share
from dagserve_ext.deadlock import is_shared_loop_thread, mark_shared_loop_thread
from dagserve_ext.invocation import Invocation
from dagserve_ext.mailbox import mailbox_of
from dagserve_ext.threads import Crew

_share = Share("the event loop")


def acquire() -> Lease:
    return _share.acquire(LoopLauncher.build)


class LoopLauncher:
    uses_shared_loop = True

    @classmethod
    def build(
        cls,
        service: Service,
        name: str = "event loop",
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
    ) -> None:
        service.product = Context().run(cls, name, new_loop)  # Or the loop would keep its first caller's variables.
        service.on_close(service.product.stop)

    def __init__(self, name: str, new_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._loop = new_loop()
        self._mailbox = mailbox_of(self._loop)
        self._stopped = self._loop.create_future()
        self._stopped.add_done_callback(lambda _: self._loop.stop())
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._crew = Crew(name)
        started: Future[None] = Future()
        self._loop.call_soon(started.set_result, None)
        self._crew.start(self._run, started.set_exception)
        started.result()

    def _run(self) -> None:
        if self.uses_shared_loop:
            mark_shared_loop_thread()
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while not self._stopped.done():
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a task that an op left behind.
                    self._loop.run_forever()

    def stop(self, deadline: Deadline) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set_result, None)
        self._crew.join(deadline.grace())

    def launch(
        self, call: Invocation, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], object]:
        if self._stopped.done():
            raise Closed("the event loop of async ops has stopped")
        self._mailbox.post(functools.partial(self._start, call, call.context(), function, args, kwargs))
        self._mailbox.ring()
        return functools.partial(self._loop.call_soon_threadsafe, self._cancel, call)

    def note_inner_call(self, call: Invocation) -> None:
        """An op that awaits holds nothing, so there is nothing to rescue either."""

    def rescue(self) -> None:
        pass

    def run_here(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On a loop of its own on this thread. One that is running here, a notebook's say, stands aside meanwhile."""
        running = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(function(*args, **kwargs))
        finally:
            asyncio._set_running_loop(running)

    def _start(self, call: Invocation, context: Context, *work: Any) -> None:
        def drop(_: object = None) -> None:
            del self._tasks[call]
            call.resolve(None, TimeoutError("the call was dropped"))

        # Not `create_task`: an op may have set a task factory that is eager, or takes no context.
        self._tasks[call] = asyncio.Task(self._invoke(call, drop, *work), loop=self._loop, context=context)
        self._tasks[call].add_done_callback(drop)  # Cancelled before its first step, it never enters `_invoke`.

    async def _invoke(
        self,
        call: Invocation,
        drop: Callable[..., None],
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._tasks[call].remove_done_callback(drop)  # A callback would cost the loop another turn.
        try:
            if call.proceed():
                call.resolve(await function(*args, **kwargs), None)
        except BaseException as error:
            call.resolve(None, error)
        finally:
            drop()

    def _keep(self, key: object, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = self._loop.create_task(work)
        self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))

    def _cancel(self, call: Invocation) -> None:
        if call in self._tasks:
            self._tasks[call].cancel()

    def run_soon(self, future: Future[Any], action: Callable[[], Any]) -> None:
        """Settle `future` with `action()`, awaited if need be."""
        if is_shared_loop_thread():
            self._run_now(future, action)
        else:
            self._loop.call_soon_threadsafe(self._run_now, future, action)

    def _run_now(self, future: Future[Any], action: Callable[[], Any]) -> None:
        async def finish(pending: Any) -> None:
            try:
                future.set_result(await pending)
            except BaseException as error:
                future.set_exception(error)

        try:
            outcome = action()
        except BaseException as error:
            future.set_exception(error)
        else:
            if inspect.iscoroutine(outcome):
                self._keep(future, finish(outcome))
            else:
                future.set_result(outcome)
