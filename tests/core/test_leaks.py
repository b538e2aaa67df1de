"""However a call ends, it leaves behind no memory and no references."""

import asyncio
import ctypes
import itertools
import os

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    PATIENCE,
    QUEUEING,
    Boom,
    Hold,
    Token,
    as_async,
    chain,
    eventually,
    explode,
    outcomes,
    same,
)
from tests.leaks import assert_no_leak

TOKEN, ARRAY = Token(), np.ones((3, 2), np.float32)
SHARED = TOKEN, ARRAY, ARRAY.dtype, Boom, TimeoutError, ds.InputError, ds.BatchError, ds.Overloaded, ds.Closed

queueing = pytest.mark.parametrize("declare", QUEUEING.values(), ids=QUEUEING)


def assert_fails_without_a_leak(kind, function, *args):
    def work():
        with pytest.raises(kind):
            function(*args)

    assert_no_leak(work, *SHARED)


@pytest.mark.parametrize("leak", ["object", "reference", "dropped reference"])
def test_the_measure_sees_a_leak(leak):
    kept, token = [], Token()
    for _ in range(1000):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(token))
    work = {
        "object": lambda: kept.append(object()),
        "reference": lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(token)),
        "dropped reference": lambda: ctypes.pythonapi.Py_DecRef(ctypes.py_object(token)),
    }
    with pytest.raises(AssertionError, match="leaked"):
        assert_no_leak(work[leak], token)


def test_answers_leak_nothing_and_need_no_collector():
    keys = itertools.count()
    fused = ds.op(lambda x, key: {"x": x, "all": TOKEN}, batch=ds.Batch(2, wait=1e-5, shared="all"), retries=1)
    safely = ds.fallback(ds.op(explode).options(timeout=FOREVER), ds.switch({}, default=same))
    step = ds.pipeline(lambda x, key: (fused(x, key)["x"], ds.each(safely)([1, 2], TOKEN), TOKEN))

    def work():
        step(ARRAY, next(keys))
        step.options(timeout=FOREVER).submit(ARRAY, next(keys)).result(PATIENCE)
        step.submit(ARRAY, 0).cancel()

    assert_no_leak(work, *SHARED, collect=False)


def test_an_exception(make_step):
    assert_fails_without_a_leak(Boom, make_step(explode), [TOKEN, ARRAY])


def test_an_exception_by_each_way_of_calling(call):
    assert_fails_without_a_leak(Boom, call, chain(same, explode), [TOKEN, ARRAY])


def test_errors_that_are_kept_hold_no_files_of_their_closed_loops():
    def fail():
        with pytest.raises(Boom) as failure:
            asyncio.run(step.acall(TOKEN))
        return failure.value

    step = ds.op(explode)
    before = len(os.listdir("/dev/fd"))
    errors = [fail() for _ in range(50)]
    assert len(os.listdir("/dev/fd")) - before < len(errors) / 5


def test_a_failure_beside_other_branches():
    queued, fail = ds.op(same, batch=ds.Batch(64, wait=FOREVER)), ds.op(explode)
    step = ds.pipeline(lambda x: (queued(x), ds.each(fail)([x, TOKEN]), queued(queued(x))))
    assert_fails_without_a_leak(Boom, step, ARRAY)


def test_an_exception_in_an_inner_call():
    inner = ds.op(explode, replicas=1)
    assert_fails_without_a_leak(Boom, ds.op(lambda x: inner.submit(x).result(), retries=1), TOKEN)


def test_a_refused_deadlock():
    step = ds.op(lambda x: step(x), replicas=1)
    assert_fails_without_a_leak(ds.Error, step, TOKEN)


@queueing
@pytest.mark.parametrize("timeout", [0, 1e-4])
def test_a_timeout_in_a_queue(hold, declare, timeout):
    step = declare(hold)
    hold.occupy(step, [0])
    assert_fails_without_a_leak(TimeoutError, step.options(timeout=timeout), [TOKEN, ARRAY])


def test_a_timeout_of_a_running_coroutine():
    async def wait(x):
        await asyncio.sleep(FOREVER)

    assert_fails_without_a_leak(TimeoutError, chain(ds.op(wait).options(timeout=1e-3)), TOKEN)


@queueing
def test_a_cancelled_future(hold, declare):
    def work():
        assert step.submit([TOKEN, ARRAY]).cancel()

    step = declare(hold)
    hold.occupy(step, [0])
    assert_no_leak(work, *SHARED)


@queueing
def test_a_cancelled_task(hold, declare):
    async def cancel():
        task = asyncio.ensure_future(step.acall([TOKEN, ARRAY]))
        await asyncio.sleep(0)
        assert task.cancel()
        await asyncio.wait([task])

    step = declare(hold)
    hold.occupy(step, [0])
    loop = asyncio.new_event_loop()
    assert_no_leak(lambda: loop.run_until_complete(cancel()), *SHARED)
    loop.close()


@pytest.mark.parametrize("ordered", [True, False])
def test_a_map_that_is_dropped_or_whose_input_fails(ordered):
    def work():
        next(step.map([[TOKEN]] * 8, ordered=ordered))
        with pytest.raises(Boom):
            list(step.map(itertools.chain([[TOKEN]], map(explode, [TOKEN])), ordered=ordered))

    step = ds.op(same, batch=2)
    assert_no_leak(work, *SHARED)


SPOILT = {
    "an exception": (lambda x: x if x.all() else explode(x), Boom),
    "too few rows": (lambda x: x[x.all(axis=1)], ds.BatchError),
    "an async exception": (as_async(lambda x: x if x.all() else explode(x)), Boom),
}


@pytest.mark.parametrize(("function", "error"), SPOILT.values(), ids=SPOILT)
def test_a_batch_that_is_run_again(function, error):
    def work():
        futures = [step.submit(rows) for rows in (ARRAY, ARRAY * 0, ARRAY[:, :1].repeat(2, axis=1))]
        assert outcomes(futures)[1] is error

    step = ds.op(function, batch=ds.Batch(9, wait=FOREVER, sizes=(4, 9), pad={"x": 1}))
    assert_no_leak(work, *SHARED)


def test_a_split_call_that_fails_halfway():
    step = ds.op(lambda x: x if len(x) == 2 else explode(x), batch=2)
    assert_fails_without_a_leak(Boom, step, ARRAY)


REFUSED = {
    "unequal rows": lambda: (ds.op(lambda x, y: x, batch=4), ARRAY, [TOKEN]),
    "no rows": lambda: (ds.op(same, batch=4), TOKEN),
    "an unknown branch": lambda: (ds.switch({1: same}), TOKEN, ARRAY),
    "a key that cannot be hashed alike everywhere": lambda: (ds.Experiment({"a": same}, name="test"), TOKEN, ARRAY),
}


@pytest.mark.parametrize("make", REFUSED.values(), ids=REFUSED)
def test_a_refused_input(make):
    assert_fails_without_a_leak(ds.InputError, *make())


def test_overload(hold):
    step = ds.op(hold, max_pending=1)
    hold.occupy(step, 0)
    assert_fails_without_a_leak(ds.Overloaded, step.submit, TOKEN)
    assert_fails_without_a_leak(TimeoutError, step.options(timeout=1e-4), TOKEN)


def test_a_closed_step(call):
    step = ds.op(same).start()
    step.close()
    assert_fails_without_a_leak(ds.Closed, call, step, TOKEN)


def test_calls_that_a_close_ends():
    async def wait(x):
        await asyncio.sleep(FOREVER)

    def work():
        futures = [step.start().submit(TOKEN) for _ in range(2)]
        step.close(timeout=0)
        assert outcomes(futures) == [ds.Closed] * 2

    step = chain(ds.op(wait, replicas=1))
    assert_no_leak(work, *SHARED)


def test_a_start_that_fails():
    class Unbuildable:
        def __init__(self):
            explode(TOKEN)

        def __call__(self, x):
            return x

    assert_fails_without_a_leak(Boom, chain(ds.op(same, batch=2), Unbuildable), [TOKEN])


def test_a_cache_that_evicts_and_shares_errors():
    def work():
        holds[:] = [hold := Hold()]
        key = next(keys)
        futures = [hold.occupy(step, key, ARRAY), *[step.submit(key, ARRAY) for _ in range(2)]]
        futures[1].cancel()
        hold.release()
        assert (outcomes(futures[::2])[1] is Boom) == key % 2

    holds, keys = [], itertools.count()
    step = ds.op(lambda key, array: explode(TOKEN) if holds[0](key) % 2 else [array, TOKEN], cache=2)
    assert_no_leak(work, *SHARED)


def test_a_shadow_that_fails():
    step = ds.shadow(same, explode)

    def work():
        failures = step.stats()["explode"].errors
        step([TOKEN, ARRAY])
        eventually(lambda: step.stats()["explode"].errors > failures)

    assert_no_leak(work, *SHARED)


def test_ops_that_a_body_no_longer_names():
    def work():
        nonlocal part
        part = ds.op(same)
        assert step(TOKEN) is TOKEN

    part = None
    step = ds.pipeline(lambda x: part(x))
    assert_no_leak(work, *SHARED)
