"""What is known of an executor's workers: how many there are, whether they live, and how to reach each one."""

import concurrent.futures
import contextlib
import os
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

from dagserve.runtime.deadline import Deadline
from dagserve.runtime.inherited import is_dask
from dagserve.runtime.workers.residents import Order, Reply, release

_STEP_ASIDE_SECONDS = 0.005
_MOST_UNRELEASED = 64

_unreleased: "weakref.WeakKeyDictionary[Executor, dict[str, set[int]]]" = weakref.WeakKeyDictionary()


class Size(NamedTuple):
    processes: int
    threads: int


class Workers:
    """Any executor. Only by pickling a call does it show that its workers are elsewhere."""

    owner = ""
    """What the tokens of its ops start with."""
    main_by_name = False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    @staticmethod
    def of(executor: Executor) -> "Workers":
        if is_dask(executor):
            from dagserve.runtime.workers.dask import DaskWorkers

            return DaskWorkers(executor)
        # Loky's executors have these too.
        is_process_pool = all(hasattr(executor, name) for name in ("_processes", "_max_workers", "_result_queue"))
        return ProcessWorkers(executor) if is_process_pool else Workers(executor)

    def unreleased(self) -> list[str]:
        return list(_unreleased.get(self.executor, ()))

    def note_released(self, tokens: Collection[str], process: int) -> None:
        for token in tokens:
            self._still_holding(token, {process})

    def release_later(self, token: str, holders: set[int]) -> None:
        """Have the next calls on this executor bring the news."""
        if not holders:
            return
        unreleased = _unreleased.setdefault(self.executor, {})
        unreleased.setdefault(token, set(holders)).update(holders)  # Another thread would drop an empty set.
        for oldest in list(unreleased)[:-_MOST_UNRELEASED]:
            unreleased.pop(oldest, None)

    def release(self, token: str, holders: set[int], deadline: Deadline) -> None:
        """An executor cannot address one worker, so errands go out until each of `holders` has run one."""
        self.release_later(token, holders)
        errands: set[Future[int]] = set()
        give_up = Deadline.after(deadline.grace())
        with contextlib.suppress(Exception):  # It is shut down or broken, and its workers close their ops as they end.
            while (left := self._still_holding(token, ())) and give_up.left():
                errands |= {self.executor.submit(_release_here, token) for _ in range(left - len(errands))}
                done, errands = concurrent.futures.wait(errands, give_up.left(), concurrent.futures.FIRST_COMPLETED)
                self._still_holding(token, {errand.result() for errand in done})

    def _still_holding(self, token: str, released: Collection[int]) -> int:
        unreleased = _unreleased.get(self.executor, {})
        holders = unreleased.get(token, set())
        holders.difference_update(released, [each for each in list(holders) if self._has_ended(each)])
        if not holders:
            unreleased.pop(token, None)
        return len(holders)

    def _has_ended(self, process: int) -> bool:
        return False


def _release_here(token: str) -> int:
    if not release([token]):
        time.sleep(_STEP_ASIDE_SECONDS)  # Or one quick worker would take every errand.
    return os.getpid()


class OtherProcesses(Workers):
    """An executor that is known to run calls elsewhere."""

    shares_clock = False
    calls_each = 2
    """How many keep a worker busy: one runs while the others travel."""

    def size(self) -> Size:
        raise NotImplementedError

    def send(self, order: Order) -> tuple[Future[Reply], Callable[[], object] | None]:
        """Its future, and a way to take it back."""
        raise NotImplementedError

    def failure(self) -> Exception | None:
        """Why calls that have been sent will never be answered, if that is so. It is asked a few times a second."""
        raise NotImplementedError


class ProcessWorkers(OtherProcesses):
    shares_clock = True

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        pool: Any = executor
        executor.submit(os.getpid)  # It forks now, rather than while other threads are busy pickling.
        self._count, self._processes, self._results = pool._max_workers, pool._processes, pool._result_queue
        # An initializer sets up the worker's own globals, which a copy of a function would not see.
        self.main_by_name = pool._initializer is not None and isinstance(pool, concurrent.futures.ProcessPoolExecutor)
        self._dead: set[int] = set()

    def size(self) -> Size:
        return Size(self._count, self._count)

    def send(self, order: Order) -> tuple[Future[Reply], None]:
        # Never cancelled: before Python 3.12, a cancelled future stops a broken pool from failing the others.
        return self.executor.submit(order), None

    def failure(self) -> Exception | None:
        """A pool overlooks a worker that dies while it sends a result, and at times the one that it started last."""
        processes = dict(self._processes)
        overlooked, self._dead = self._dead, {pid for pid, process in processes.items() if process.exitcode}
        for pid in overlooked & self._dead:
            for process in processes.values():
                process.terminate()
            with contextlib.suppress(OSError):
                self._results._writer.close()  # The pool's thread now meets the end of the pipe, and can end.
            return BrokenProcessPool(f"worker {pid} of the process pool ended with exit code {processes[pid].exitcode}")
        return None

    def _has_ended(self, process: int) -> bool:
        return process not in self._processes
