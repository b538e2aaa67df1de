"""Where an op runs: on any thread, on a `Pool`, on an executor, or on the shared event loop."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import attrs

from dagserve.errors import Error
from dagserve.runtime.checks import positive_int
from dagserve.runtime.executors import ExecutorLauncher
from dagserve.runtime.futures import settle
from dagserve.runtime.inherited import is_inherited
from dagserve.runtime.service import Service, Share, stop_pool
from dagserve_ext.pool import PoolKind, WorkerPool


@attrs.frozen(eq=False)
class Pool:
    """Threads set aside for the ops that name it, each of which calls `initializer` first.

    They start with the first such op and end when the last one closes.
    """

    threads: int = attrs.field(validator=positive_int)
    initializer: Callable[[], object] | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.is_callable())
    )
    _share: Share = attrs.field(init=False, repr=False, factory=lambda: Share("pool"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.threads, self.initializer)

    def _build(self, service: Service) -> None:
        service.product = WorkerPool("pool", PoolKind.DEDICATED, self.threads, self.initializer)
        service.on_close(functools.partial(stop_pool, service.product))


def pool_for_a_copy(pool: Pool | Executor | None) -> Pool | None:
    """An executor stays in its process. A step that was sent to a worker runs there, on as many threads as it had."""
    if isinstance(pool, ThreadPoolExecutor):
        return Pool(pool._max_workers, pool._initializer and functools.partial(pool._initializer, *pool._initargs))
    return None if isinstance(pool, Executor) else pool


@attrs.frozen
class Placement:
    pool: WorkerPool | None = None
    launcher: Any = None

    @classmethod
    def start(cls, service: Service, name: str, pool: Pool | Executor | None, is_async: bool) -> "Placement":
        if is_async:
            from dagserve.runtime import event_loop  # Importing asyncio is slow.

            return cls(launcher=service.use(event_loop.acquire()))
        if isinstance(pool, Pool):
            return cls(pool=service.use(pool._share.acquire(pool._build)))
        if pool is not None and (service.forked or is_inherited(pool)):
            raise Error(f"the executor of {name!r} was made before a fork, and its workers did not come along")
        return cls(launcher=None if pool is None else ExecutorLauncher(pool))

    def run(self, action: Callable[[], Any]) -> Future[Any]:
        """Build or close an instance where its calls run."""
        future: Future[Any] = Future()
        if self.launcher is not None and self.launcher.uses_shared_loop:
            self.launcher.run_soon(future, action)
        elif self.pool is not None:
            self.pool.run_soon(functools.partial(settle, future, action))
        else:
            settle(future, action)
        return future
