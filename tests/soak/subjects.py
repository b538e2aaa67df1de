"""The steps under load. A call is known by its number, from which its argument and its right answer follow."""

import asyncio
import contextvars
import functools
import itertools
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import attrs
import numpy as np

import dagserve as ds

burst_numbers = contextvars.ContextVar("burst_numbers")
cancelled = set()  # The numbers of calls whose `cancel()` succeeded, so that no op may see them afterwards.
misdeeds = []  # What ops saw. They cannot just raise, as nobody may be waiting for them.


class Poisoned(Exception):
    pass


def is_poisoned(number):
    return number % 61 == 0


def work(number):
    if number in cancelled:
        misdeeds.append(f"call {number} ran after it was cancelled")
    return compute(number)


def compute(number):
    if is_poisoned(number):
        raise Poisoned(number)
    if number % 251 == 0:
        time.sleep(0.0003)  # A quick op that turns slow has its thread's other work taken away.
    return 3 * number


@attrs.define(eq=False)
class Subject:
    step: ds.Step
    answer: Callable = lambda number: 3 * number
    argument: Callable = lambda number: number
    read: Callable = lambda answer: answer  # Makes an answer comparable.
    fails: Callable = is_poisoned
    is_narrow: bool = False
    longest_burst: int = 300
    server: object = None
    closes: int = 0  # Each of these two is odd while one is under way.
    evictions: int = 0

    def judge(self):
        """A test of answers for the calls that begin from now on."""
        return lambda number, answer: self.read(answer) == self.answer(number)

    def is_own_error(self, number, error):
        return type(error) is Poisoned and error.args == (number,)

    def change(self, rng):
        """Change what is being served, if anything can. Gives a word for what was done."""

    def close(self):
        self.step.close()
        if self.server is not None:
            self.server.close()


def function():
    return Subject(ds.op(work))


class Replica:
    def __init__(self):
        self.state = "idle"

    def __call__(self, number):
        self._leave("idle", "busy")
        try:
            return work(number)
        finally:
            self._leave("busy", "idle")

    def close(self):
        self._leave("idle", "closed")

    def _leave(self, expected, state):
        if self.state != expected:
            misdeeds.append(f"a replica that was {self.state} became {state}")
        self.state = state


def replicas():
    return Subject(ds.op(Replica, replicas=2))


def narrow():
    return Subject(ds.op(Replica, max_pending=8), is_narrow=True)


def own_pool():
    return Subject(ds.op(work, pool=ds.Pool(2), retries=1))


def executor():
    return Subject(ds.op(Replica, replicas=2, pool=ThreadPoolExecutor(2)))


@functools.cache
def processes():
    """One worker for the whole run. It is forked, which is quick, so the first call must come before any thread."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pool.submit(end_with_the_soak).result()
    return pool


def end_with_the_soak():
    """A soak that hangs is ended with no chance to shut the pool down."""
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True).start()


def other_process():
    return Subject(ds.op(Replica, pool=processes()), longest_burst=12)


def coroutine():
    async def yielding(number):
        await asyncio.sleep(0)
        return work(number)

    return Subject(ds.op(yielding))


def diamond():
    def in_context(number):
        return number in burst_numbers.get()

    first, negate, slow, context = ds.op(work), ds.op(lambda x: -x), ds.op(Replica), ds.op(in_context)
    add = ds.op(lambda *values: sum(values))

    def body(number):
        tripled = first(number)
        return add(negate(tripled), slow(number), tripled), context(number)

    return Subject(ds.pipeline(body, workers=3, max_pending=100), lambda number: (3 * number, True), is_narrow=True)


def nested():
    """Ops that call steps, with fewer workers than they would need to wait for each other."""
    inner = ds.op(lambda numbers: [compute(number) for number in numbers], batch=8)
    blocking = ds.op(lambda number: inner([number])[0], replicas=2)
    submitting = ds.op(lambda number: inner.submit([number]).result()[0])

    @ds.op
    async def awaiting(number):
        return (await inner.acall([number]))[0]

    choose = ds.switch({0: blocking, 1: submitting}, default=awaiting)
    kind = ds.op(lambda number: number % 3)
    return Subject(ds.pipeline(lambda number: choose(kind(number), number), workers=2))


def fused_lists():
    step = ds.op(lambda numbers: [work(number) for number in numbers], batch=32)
    return Subject(step, lambda number: [3 * number], lambda number: [number])


def fused_arrays():
    """Calls of 1 to 13 rows in two widths are padded, rounded up and split, by an op that reuses its output."""

    class Summing:
        def __init__(self):
            self.totals = np.empty(8, np.int64)

        def __call__(self, rows):
            for number in set(rows[:, 0].tolist()):
                work(number)
            return np.sum(rows, axis=1, out=self.totals[: len(rows)])

    def argument(number):
        return np.array([(number, row, 1)[: 2 + number % 2] for row in range(count(number))])

    def count(number):
        return 13 if number % 7 == 0 else 1 + number % 3

    step = ds.op(Summing, batch=ds.Batch(8, wait=0.0002, sizes=(2, 4, 8), pad={"rows": 0}), replicas=2)
    answer = lambda number: [number + row + number % 2 for row in range(count(number))]  # noqa: E731
    return Subject(step, answer, argument, np.ndarray.tolist)


def fan_out():
    """0 to 4 items, each a row of a batch that fails or drops a row when it holds a poisoned one."""

    def careless(numbers):
        return [compute(number) for number in numbers if len(numbers) == 1 or number % 122]

    spread = ds.op(lambda number: [[number]] * (number % 5))
    each = ds.each(ds.op(careless, batch=16))
    return Subject(
        ds.pipeline(lambda number: each(spread(number))),
        lambda number: [[3 * number]] * (number % 5),
        fails=lambda number: is_poisoned(number) and number % 5 > 0,
    )


def retried():
    """One task is scheduled three times, while its caller is busy with another branch."""

    def third_time(attempts, number):
        if (attempt := next(attempts)) < 2:
            raise OSError
        if attempt > 2:
            misdeeds.append(f"call {number} was tried again after it succeeded")
        return number

    count, flaky = ds.op(lambda number: itertools.count()), ds.op(third_time, retries=5, pool=ds.Pool(2))
    branch = ds.op(compute)
    step = ds.pipeline(lambda number: (flaky(count(number), number), branch(number)))
    return Subject(step, lambda number: (number, 3 * number))


@attrs.frozen
class Mortal:
    """Lets other threads in wherever it is freed."""

    number: int

    def __del__(self):
        time.sleep(0)


def mortal_values():
    """As rows, settings and results, in batches that fail or drop a row, and in a small cache."""

    def scale(values, *, factor):
        kept = [value.number for value in values if len(values) == 1 or value.number % 122]
        return [Mortal(compute(number) * factor.number) for number in kept]

    wrap, fused = ds.op(lambda number: [Mortal(number)]), ds.op(scale, batch=8, replicas=2)
    factor_of = ds.op(lambda rest: Mortal(1 + rest % 2), cache=2)
    rest = ds.op(lambda number: number % 4)
    step = ds.pipeline(lambda number: fused(wrap(number), factor=factor_of(rest(number))))
    return Subject(step, lambda number: [Mortal(3 * number * (1 + number % 2))])


def fallback():
    hurried = ds.op(Replica).options(timeout=0.0005)
    return Subject(ds.fallback(hurried, ds.op(lambda number: 3 * number)), fails=lambda number: False)


def experiment():
    def compare(ours, theirs):
        if ours != theirs:
            misdeeds.append(f"a shadow compared {ours} with {theirs}")

    shadowed = ds.shadow(ds.op(work), ds.op(compute), compare=compare)
    choose = ds.Experiment({"plain": ds.op(work), "shadowed": shadowed}, name="soak")
    return Subject(ds.pipeline(lambda number: choose(number, number)[1]))


def congested():
    """Its values count as 20 MB each, though they take none, so requests are held back while a few wait."""
    inflate = ds.op(lambda number: np.broadcast_to(work(number), (1, 2_500_000)), replicas=2)
    deflate = ds.op(lambda values: int(values[0, 0]), replicas=1)
    return Subject(ds.pipeline(lambda number: deflate(inflate(number))))


class Rebound(Subject):
    """A pipeline whose body is run again under load, because a name that it reads has a new op."""

    def __init__(self):
        def rebind():
            nonlocal part
            part = ds.op(Replica)

        part, self._rebind = ds.op(Replica), rebind
        super().__init__(ds.pipeline(lambda number: part(number)))

    def change(self, rng):
        self._rebind()
        return "rebinding"


class Cached(Subject):
    def is_own_error(self, number, error):
        return super().is_own_error(self.argument(number), error)


def cached():
    """Calls share 150 arguments, so they hit, miss and wait for each other."""
    return Cached(
        ds.op(compute, cache=100, replicas=2),
        lambda number: 3 * (number % 150),
        lambda number: number % 150,
        fails=lambda number: is_poisoned(number % 150),
    )


PLAIN = [
    function,
    replicas,
    narrow,
    own_pool,
    executor,
    other_process,
    coroutine,
    diamond,
    nested,
    fused_lists,
    fused_arrays,
    fan_out,
    retried,
    mortal_values,
    fallback,
    experiment,
    congested,
    Rebound,
    cached,
]
