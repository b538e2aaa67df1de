"""Trying a candidate on real traffic, out of the answer's way."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import attrs

from dagserve.errors import logger
from dagserve.runtime.deadline import Deadline
from dagserve.runtime.service import Service, stop_pool
from dagserve.steps.combinators import Alias, Combinator
from dagserve.steps.op import as_step
from dagserve.steps.step import Step
from dagserve_ext.caller import is_serial
from dagserve_ext.combinators import TapRunner
from dagserve_ext.nests import count_bytes, snapshot
from dagserve_ext.pool import PoolKind, WorkerPool

P = ParamSpec("P")
R = TypeVar("R")

_THREADS = 4
_MAX_BEHIND = 256  # Calls,
_MAX_BYTES_BEHIND = 64 << 20  # and the copies that they hold.


@attrs.define(eq=False)
class _SideLane:
    """The candidate starts here too, so a slow or failed load never reaches a caller."""

    candidate: Step[..., Any]
    compare: Callable[[Any, Any], object] | None
    pool: WorkerPool
    behind: dict[object, int] = attrs.Factory(dict)
    has_failed: bool = False
    is_closed: bool = False

    def is_behind(self) -> bool:
        return len(self.behind) >= _MAX_BEHIND or sum(list(self.behind.values())) > _MAX_BYTES_BEHIND

    def remember(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return None if self.is_behind() else snapshot((args, kwargs))
        except Exception:
            return None

    def follow(self, call: Any, answer: Any) -> Any:
        if call is None or self.is_behind():
            return answer
        try:
            job = [*call, snapshot(answer)]
        except Exception:
            return answer
        self.behind[id(job)] = count_bytes(job, 4)
        run: Callable[..., None] = functools.partial(contextvars.copy_context().run, functools.partial(self._run, job))
        if is_serial():
            run(None)
        else:
            self.pool.run_soon(run, is_awaited=False)
        return answer

    def _run(self, job: list[Any], no_thread: BaseException | None) -> None:
        args, kwargs, answer = job
        try:
            if no_thread is None and not self.is_closed:
                theirs = self.candidate(*args, **kwargs)
                if self.compare is not None:
                    self.compare(answer, theirs)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_serial():
                raise
            if not self.has_failed and not self.is_closed:
                self.has_failed = True
                logger.exception("the shadow %r or its comparison failed; this is logged once", self.candidate.name)
        finally:
            del self.behind[id(job)]

    def close(self, deadline: Deadline) -> None:
        self.pool.stop()
        while self.behind and deadline.left():
            if (entrance := self.candidate._door.entrance) is not None:
                entrance.hurry()
            self.pool.join(min(deadline.left(), 0.05))
        self.is_closed = True
        self.candidate.close(deadline.left())
        stop_pool(self.pool, deadline)


@attrs.frozen(eq=False, slots=False, repr=False)
class Shadow(Combinator[P, R]):
    """`steps` is the one that answers, and then the candidate."""

    compare: Callable[[Any, Any], object] | None

    def _build(self, service: Service) -> None:
        step, candidate = self.steps
        runner = step._join(service)
        door = Alias(candidate.name, (candidate,))
        door._door.ledger = self._door.ledger
        lane = _SideLane(door, self.compare, WorkerPool(f"{candidate.name} shadow", PoolKind.DEDICATED, _THREADS))
        service.on_close(lane.close)
        service.product = TapRunner(self.name, runner, lane.remember, lane.follow, protects=True)

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        self.steps[0]._check_call(positional, keywords)

    def _unpacks_into(self) -> int | None:
        return self.steps[0]._unpacks_into()


def shadow(
    step: Callable[P, R], candidate: Callable[P, Any], compare: Callable[[R, Any], object] | None = None
) -> Step[P, R]:
    """Answer from `step`. On the side, run `candidate` on copies and call `compare(answer, candidate_answer)`.

    Neither can delay, alter or fail the answer, and calls are skipped while the candidate is behind.
    """
    steps = as_step(step), as_step(candidate)
    return Shadow(f"shadow({steps[0].name}, {steps[1].name})", steps, compare)
