"""Tools for ordering threads, and for calling a step in each of the four ways."""

import asyncio
import dataclasses
import functools
import gc
import threading
import time
from concurrent.futures import Future

import numpy as np

import dagserve as ds
from tests.checkout import python

PATIENCE = 10  # Seconds after which a wait counts as a hang.
SOON = 0.03  # A timeout that a test waits out.
LATER = 0.4  # The same, for a call that has to reach its op first.
FOREVER = 3600


class Hold:
    """A function that gives back its argument, but not before `release`."""

    def __init__(self):
        self.seen = []
        self._released = False
        self._changed = threading.Condition()

    def __call__(self, value=None):
        with self._changed:
            self.seen.append(value)
            self._changed.notify_all()
            # In slices, because Python misses a Ctrl-C that comes just as a wait begins.
            waits = (self._changed.wait_for(lambda: self._released, 0.1) for _ in range(30 * PATIENCE))
            assert any(waits), "never released"
        return value

    def wait_for(self, count=1):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.seen) >= count, PATIENCE), f"only {len(self.seen)} came"

    def release(self):
        with self._changed:
            self._released = True
            self._changed.notify_all()

    def occupy(self, step, *args):
        """Submit a call, and return once it is inside."""
        count = len(self.seen) + 1
        future = step.submit(*args)
        self.wait_for(count)
        return future

    def finish(self, futures):
        self.release()
        return results(futures)


class Fuser:
    """A batched op whose one replica is busy until `run` has queued its calls, so that the batches are certain."""

    def __init__(self, function, batch=64, **settings):
        self.batches = batches = []
        self._plug = plug = Hold()

        @functools.wraps(function)
        def record(*args, **kwargs):
            if not plug.seen:
                return plug([None])
            batches.append(args[0] if args else kwargs)
            return function(*args, **kwargs)

        self.step = ds.op(record, batch=batch, **settings)
        plug.occupy(self.step, [None])

    def finish(self, futures):
        self._plug.release()
        return outcomes(futures)

    def run(self, *calls):
        return self.finish([self.step.submit(call) for call in calls])

    @property
    def sizes(self):
        return [len(batch) for batch in self.batches]


@dataclasses.dataclass
class Config:
    level: object


class Boom(Exception):
    pass


class Token:
    """A value that can be watched with a weak reference."""


def same(x):
    return x


def increment(x):
    return x + 1


def double(x):
    return x * 2


def add(x, y):
    return x + y


def explode(*args):
    raise Boom(*args)


def meeting(parties):
    """A function that gives back its argument once `parties` calls are inside at the same time."""
    barrier = threading.Barrier(parties, timeout=PATIENCE)

    def meet(x):
        barrier.wait()
        return x

    return meet


def chain(*steps, **settings):
    steps = [step if isinstance(step, ds.Step) else ds.op(step) for step in steps]
    return ds.pipeline(lambda x: functools.reduce(lambda value, step: step(value), steps, x), name="chain", **settings)


def as_async(function):
    async def run(*args, **kwargs):
        await asyncio.sleep(0)
        return function(*args, **kwargs)

    return run


def as_class(function, log=None):
    """A class op whose instances call `function`, and note their building and closing in `log`."""
    log = [] if log is None else log

    class Instance:
        def __init__(self):
            log.append("built")

        def __call__(self, *args, **kwargs):
            return function(*args, **kwargs)

        def close(self):
            log.append("closed")

    return Instance


# Steps that all mean `function`, and reach it by different paths.
KINDS = {
    "function": ds.op,
    "replicas": lambda function: ds.op(function, replicas=2),
    "class": lambda function: ds.op(as_class(function)),
    "async": lambda function: ds.op(as_async(function)),
    "pool": lambda function: ds.op(function, pool=ds.Pool(2)),
    "retries": lambda function: ds.op(function, retries=1),
    "pipeline": lambda function: chain(same, function, same),
    "nested": lambda function: chain(chain(ds.op(function, replicas=1)), same),
    "fallback": lambda function: ds.fallback(ds.op(explode), ds.op(function)),
    "options": lambda function: chain(ds.op(function).options(timeout=FOREVER, priority=1)),
}

# Steps that serve one call at a time, each for another reason.
QUEUEING = {
    "replica": lambda hold: ds.op(hold, replicas=1),
    "batch": lambda hold: ds.op(hold, batch=4),
    "pool": lambda hold: ds.op(hold, pool=ds.Pool(1)),
    "worker": lambda hold: chain(hold, workers=1),
    "node": lambda hold: chain(ds.op(hold, replicas=1, retries=1)),
}

WAYS = {
    "call": lambda step, *args: step(*args),
    "submit": lambda step, *args: step.submit(*args).result(PATIENCE),
    "acall": lambda step, *args: run_async(step.acall(*args)),
    "map": lambda step, *args: next(step.map(*([arg] for arg in args))),
}


def run_async(work):
    def tick():
        asyncio.get_running_loop().call_later(0.1, tick)  # An idle loop can miss a Ctrl-C.

    async def main():
        tick()
        return await asyncio.wait_for(work, 2 * PATIENCE)

    return asyncio.run(main())


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def outcomes(futures):
    """Each result, or the type of the error."""
    return [future.result() if future.exception(PATIENCE) is None else type(future.exception()) for future in futures]


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def eventually(condition, collect=False):
    """Wait for something that gives no signal of its own."""
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.002)
        if collect and not condition():
            gc.collect()


def is_closed(step, *args):
    try:
        step.submit(*args).cancel()
    except ds.Closed:
        return True
    return False


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def only_stats(step):
    (stats,) = step.stats().values()
    return stats


def rows(*values):
    return np.array(values, dtype=np.float32)


def assert_same(got, want):
    """Equal values in the same nest of the same types."""
    assert type(got) is type(want)
    if isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


def run_python(*arguments, quiet=True):
    """What a new interpreter prints. It must exit cleanly and, if `quiet`, with nothing on stderr."""
    done = python(*arguments, timeout=4 * PATIENCE)
    assert not (quiet and done.stderr), done.stdout + done.stderr
    return done.stdout


def in_own_process(prints=""):
    """Run the decorated test in a new interpreter, and check what that has printed by the time it exits."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            source = f"import {test.__module__} as tests; tests.{test.__name__}.__wrapped__(**{parameters!r})"
            assert run_python("-W", "ignore::DeprecationWarning", "-c", source).split() == prints.split()

        return run

    return decorate
