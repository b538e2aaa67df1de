"""Ops that call other steps never hang: they get their answer, or an error if they never could."""

import asyncio
import concurrent.futures
import contextvars
import sys
import threading
import weakref

import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    PATIENCE,
    SOON,
    WAYS,
    as_class,
    chain,
    double,
    eventually,
    in_thread,
    increment,
    meeting,
    outcomes,
    results,
    same,
)


def test_an_op_calls_a_step_while_every_worker_is_busy(make_step, call):
    inner, meet = make_step(double), meeting(2)
    outer = chain(lambda x: call(inner, meet(x)), workers=2)
    assert results([outer.submit(x) for x in range(6)]) == list(range(0, 12, 2))


def test_a_pipeline_recurses_through_an_op_on_one_worker_and_one_slot(call):
    step = chain(lambda n: n and n + call(step, n - 1), workers=1, max_pending=1)
    assert step.submit(12).result(PATIENCE) == 78


def test_an_op_recurses_past_the_number_of_its_threads():
    step = ds.op(lambda n: n and 1 + step.submit(n - 1).result(PATIENCE))
    assert step.submit(100).result(PATIENCE) == 100


@pytest.mark.parametrize("kind", ["pool", "executor"])
@pytest.mark.parametrize("settings", [{}, {"replicas": 1}], ids=str)
def test_an_op_calls_another_on_the_same_single_thread(call, kind, settings, executor):
    pool = ds.Pool(1) if kind == "pool" else executor
    inner = ds.op(as_class(double), pool=pool) if settings else ds.op(double, pool=pool)
    assert ds.op(lambda x: call(inner, x), pool=pool).submit(2).result(PATIENCE) == 4


def test_two_executors_that_call_each_other_do_not_hang(executor):
    inner = ds.op(double, pool=executor)
    middle = ds.op(lambda x: inner(x), pool=ds.Pool(1))
    assert ds.op(lambda x: middle(x), pool=executor).submit(2).result(PATIENCE) == 4


def test_admitted_work_is_never_refused_further_in(hold, call):
    inner = ds.op(lambda x: x or hold(x), max_pending=1)
    hold.occupy(inner, 0)
    assert chain(inner).submit(1).result(PATIENCE) == 1
    assert ds.op(lambda x: call(inner, x)).submit(2).result(PATIENCE) == 2
    assert ds.each(inner).submit(range(1, 50)).result(PATIENCE) == list(range(1, 50))


@pytest.mark.parametrize("settings", [{"replicas": 1}, {"batch": 4}, {"replicas": 1, "retries": 1}], ids=str)
@pytest.mark.parametrize("through", [same, chain], ids=["directly", "through a pipeline"])
def test_an_op_that_needs_its_own_only_replica_gets_an_error(call, settings, through):
    step = ds.op(lambda items: items if items[0] else call(through(step), [1]), name="selfish", **settings)
    error = step.submit([0]).exception(PATIENCE)
    assert isinstance(error, ds.Error)
    assert "selfish" in str(error)
    assert step([1]) == [1]


def test_an_op_may_call_itself_while_replicas_last():
    step = ds.op(lambda n: n and 1 + step(n - 1), replicas=3)
    assert [outcomes([step.submit(n)]) for n in (2, 3, 2)] == [[2], [ds.Error], [2]]


def test_a_nested_call_waits_for_a_replica_that_a_stranger_holds(hold):
    step = ds.op(lambda x: hold(x) if x else step.submit("nested"), replicas=2)
    stranger = hold.occupy(step, "stranger")
    assert hold.finish([stranger, step.submit(0).result(PATIENCE)]) == ["stranger", "nested"]


def test_of_two_calls_that_hold_all_replicas_and_need_another_one_fails():
    meet = meeting(2)
    step = ds.op(lambda x: x or meet(x) or step("inner"), replicas=2)
    assert set(outcomes([step.submit(0), step.submit(0)])) == {"inner", ds.Error}


def test_of_two_ops_that_wait_for_each_other_one_fails():
    meet = meeting(2)
    ping = ds.op(lambda x: x or meet(x) or pong("inner"), replicas=1)
    pong = ds.op(lambda x: x or meet(x) or ping("inner"), replicas=1)
    assert set(outcomes([ping.submit(0), pong.submit(0)])) == {"inner", ds.Error}


def test_only_the_call_in_a_batch_that_needs_the_replica_fails():
    step = ds.op(lambda items: step(["inner"]) if "again" in items else items, batch=ds.Batch(2, wait=FOREVER))
    assert outcomes([step.submit(["again"]), step.submit(["plain"])]) == [ds.Error, ["plain"]]


async def later(x):
    return x + 1


def test_an_async_op_awaits_any_step(make_step):
    inner = make_step(double)

    async def outer(x):
        return await asyncio.gather(inner.acall(x), inner.acall(x + 1))

    assert ds.op(outer).submit(1).result(PATIENCE) == [2, 4]


@pytest.mark.parametrize("way", ["call", "submit", "map"])
def test_an_async_op_that_blocks_gets_an_answer_unless_that_needs_the_loop(way):
    async def blocking(step):
        return WAYS[way](step, 1)

    inner = [chain(increment), ds.op(later), chain(same, later), ds.op(lambda x: ds.op(later)(x))]
    step = ds.op(blocking)
    assert [outcomes([step.submit(each)]) for each in inner] == [[2], [ds.Error], [ds.Error], [ds.Error]]


def test_an_async_op_that_awaits_its_own_only_replica_gets_an_error():
    async def selfish(x):
        return x or await step.acall(1)

    step = ds.op(selfish, replicas=1)
    assert outcomes([step.submit(0), step.submit(2)]) == [ds.Error, 2]


def test_an_async_op_can_start_an_async_class_by_awaiting_it():
    class Client:
        async def __call__(self, x):
            return x + 1

    async def outer(x):
        return await ds.op(Client).acall(x)

    assert ds.op(outer).submit(1).result(PATIENCE) == 2


def test_a_constructor_that_calls_its_own_step_gets_an_error():
    class Eager(as_class(same)):
        def __init__(self):
            step(0)

    step = ds.op(Eager)
    assert isinstance(in_thread(step, 1).exception(PATIENCE), ds.Error)


def test_an_initializer_may_call_a_step():
    found = []
    step = ds.op(same, pool=ds.Pool(1, initializer=lambda: found.append(chain(double)(2))))
    assert (step.submit(1).result(PATIENCE), found) == (1, [4])


def test_a_nested_call_passes_a_stranger_that_waits_in_the_same_executor(hold, executor):
    inner = ds.op(double, pool=executor, replicas=1)
    running = hold.occupy(ds.op(lambda x: inner(hold(x)), pool=executor), 1)
    stranger = inner.submit(2)
    with pytest.raises(TimeoutError):
        stranger.result(SOON)
    hold.release()
    assert outcomes([running, stranger]) in ([2, 4], [ds.Error, 4])


def test_an_op_starts_a_class_on_its_own_pool_while_a_stranger_is_starting_it(hold):
    pool = ds.Pool(1)
    inner = ds.op(as_class(double), pool=pool)
    running = hold.occupy(ds.op(lambda x: inner(hold(x)), pool=pool), 1)
    stranger = in_thread(inner, 2)
    with pytest.raises(TimeoutError):
        stranger.result(SOON)
    assert hold.finish([running, stranger]) == [2, 4]


def test_a_batch_whose_rows_wait_for_each_other_ends():
    fused = ds.op(lambda items: [x and single(0) for x in items], batch=ds.Batch(2, wait=FOREVER))
    single = ds.op(lambda x: x and fused([0])[0], replicas=1)
    first, second = outcomes([fused.submit([1]), single.submit(1)])
    assert first in ([0], ds.Error)
    assert second in (0, ds.Error)


def test_a_blocking_call_from_an_async_op_to_a_busy_async_op_is_an_error():
    entered, finish = threading.Event(), concurrent.futures.Future()

    async def busy(x):
        entered.set()
        return await asyncio.wrap_future(finish)

    async def blocking(x):
        return inner(x)

    inner = ds.op(busy, replicas=1)
    stranger = inner.submit(0)
    assert entered.wait(PATIENCE)
    assert outcomes([ds.op(blocking).submit(1)]) == [ds.Error]
    finish.set_result("done")
    assert results([stranger]) == ["done"]


@pytest.mark.parametrize("settings", [{}, {"replicas": 1}], ids=str)
def test_a_call_left_running_by_a_finished_op_outlives_a_later_failure(hold, settings):
    left, inner = [], ds.op(hold)
    step = chain(ds.op(lambda x: left.append(inner.submit(x)), **settings), lambda _: 1 / 0)
    assert outcomes([step.submit("done")]) == [ZeroDivisionError]
    assert hold.finish(left) == ["done"]


def test_an_executors_worker_waits_for_a_replica_whose_holder_needs_that_executor(executor, hold):
    last = ds.op(same, pool=executor)
    middle = ds.op(lambda x: last(hold(x)), replicas=1)
    entered = threading.Event()
    first = ds.op(lambda x: (entered.set(), middle(x))[1], pool=executor)
    futures = [hold.occupy(middle, 1), first.submit(2)]
    assert entered.wait(PATIENCE)
    assert hold.finish(futures) == [1, 2]


def test_calls_from_a_thread_that_an_op_left_behind_keep_no_executor_alive():
    inner, helpers, interval = ds.op(same), [], sys.getswitchinterval()

    def leave_a_thread(x):
        helpers.append(in_thread(contextvars.copy_context().run, lambda: [inner(x) for _ in range(30)]))

    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as executor, ds.op(leave_a_thread, pool=executor) as outer:
            for number in range(300):
                outer(number)
            results(helpers)
    finally:
        sys.setswitchinterval(interval)
    watched = weakref.ref(executor)
    del executor, outer
    eventually(lambda: watched() is None, collect=True)
