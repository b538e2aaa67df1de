"""The workers of a Dask cluster.

Calls go through the executor's client, because the executor's own futures never end if the cluster closes or a result
cannot be fetched.
"""

import asyncio
import contextlib
import functools
import re
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, TypeVar, cast

from distributed import SchedulerPlugin
from distributed.client import FutureCancelledError
from distributed.protocol.pickle import dumps

from dagserve.errors import Closed
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.workers.pools import OtherProcesses, Size
from dagserve.runtime.workers.residents import Order, Reply, release, release_all

T = TypeVar("T")

_START_SECONDS = 5.0


class DaskWorkers(OtherProcesses):
    calls_each = 4

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._executor = cast(Any, executor)
        self._client = self._executor._client
        self.owner = self._client.id
        self._size = Size(1, 1)
        self._require_running()
        self._counting = self._on_loop(self._start())
        with contextlib.suppress(TimeoutError):
            self._counting.result(_START_SECONDS)

    async def _start(self) -> None:
        await self._client.register_plugin(_ReleaseAfterClients())
        await self._count()

    async def _count(self) -> None:
        if threads := await self._client.nthreads():
            self._size = Size(len(threads), sum(threads.values()))

    def size(self) -> Size:
        """As last counted. Asking starts the next count."""
        if self._counting.done() and self.failure() is None:
            self._counting = self._on_loop(self._count())
        return self._size

    def send(self, order: Order) -> tuple[Future[Reply], Callable[[], object]]:
        self._require_running()
        label = re.sub(r"\W+", "_", order.terms.name)
        # With a key of its own, no call is taken for an earlier one, whatever `pure=` says.
        key = f"{label}-{uuid.uuid4().hex}"
        task = self._client.submit(functools.partial(_serve, order), key=key, **self._executor._kwargs)
        self._executor._futures.add(task)  # For its `shutdown`.
        return self._on_loop(_reply_to(task)), functools.partial(self._cancel, task)

    def _cancel(self, task: Any) -> None:
        async def cancel() -> None:
            await task.cancel()

        self._on_loop(cancel())

    def failure(self) -> Exception | None:
        if self._client.status in ("running", "newly-created"):
            return None
        state = "has lost its scheduler" if self._client.status == "connecting" else "is closed"
        return Closed(f"the Dask client {state}")

    def _require_running(self) -> None:
        if self._executor._shutdown:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if error := self.failure():
            raise error

    def release(self, token: str, holders: set[int], deadline: Deadline) -> None:
        with contextlib.suppress(Exception):  # If the client has gone, the scheduler tells the workers.
            self._tell_all(token).result(deadline.grace())

    def release_later(self, token: str, holders: set[int]) -> None:
        with contextlib.suppress(Closed):
            self._tell_all(token)

    def _tell_all(self, token: str) -> Future[None]:
        """Not only those that have answered: a call that was withdrawn may have begun."""

        async def tell() -> None:
            await self._client.run(_off_loop, release, [token], on_error="ignore")

        if error := self.failure():
            raise error
        return self._on_loop(tell())

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)
        except RuntimeError:
            work.close()
            raise Closed("the Dask client is closed") from None


def _serve(order: Order) -> tuple[Any, ...]:
    """Dask moves arrays in a tuple three times as fast as arrays in an object, and counts them towards its memory."""
    reply = order()
    if reply.outcome is None:
        return (reply,)
    buffers, reply.outcome = reply.outcome.buffers, reply.outcome._replace(buffers=())
    return reply, *buffers


async def _reply_to(task: Any) -> Reply:
    try:
        reply, *buffers = await task
    except FutureCancelledError as error:
        raise Closed(f"the call was cancelled, or its Dask cluster or client was closed: {error}") from None
    finally:
        task.release()
    if buffers:
        reply.outcome = reply.outcome._replace(buffers=buffers)
    return cast(Reply, reply)


async def _off_loop(action: Callable[[Any], object], argument: Any) -> None:
    """A worker must go on answering while an instance closes."""
    await asyncio.to_thread(action, argument)


class _ReleaseAfterClients(SchedulerPlugin):
    """A cluster outlives its clients, and they may leave or die with their ops open."""

    name = "dagserve"
    idempotent = True

    def __init__(self) -> None:
        self._telling: set[asyncio.Task[Any]] = set()

    def remove_client(self, scheduler: Any, client: str) -> None:
        function, args = dumps(_off_loop), dumps((release_all, client))  # type: ignore[no-untyped-call]
        message = {"op": "run", "function": function, "args": args}
        task = asyncio.create_task(scheduler.broadcast(msg=message, on_error="ignore"))
        self._telling.add(task)
        task.add_done_callback(self._telling.discard)
