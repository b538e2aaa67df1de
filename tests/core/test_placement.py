"""Where an op runs: replicas, classes, the shared event loop, pools and executors."""

import asyncio
import functools
import itertools
import multiprocessing
import os
import queue
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    LATER,
    PATIENCE,
    SOON,
    WAYS,
    Boom,
    as_class,
    chain,
    double,
    explode,
    in_own_process,
    in_thread,
    meeting,
    notes,
    outcomes,
    results,
    run_async,
    same,
)


def this_thread(_=None):
    return threading.current_thread()


def test_replicas_serve_that_many_calls_at_once_and_no_more(hold):
    step = ds.op(hold, replicas=3)
    futures = [step.submit(x) for x in range(5)]
    hold.wait_for(3)
    assert [future.cancel() for future in futures] == [False] * 3 + [True] * 2


def test_a_class_is_built_at_the_start_once_per_replica_and_closed_once():
    log = []
    step = ds.op(as_class(same, log), replicas=3)
    assert log == []
    with step:
        assert list(step.map(range(20))) == list(range(20))
        assert log == ["built"] * 3
    step.close()
    assert log == ["built"] * 3 + ["closed"] * 3


def test_each_instance_serves_one_call_at_a_time():
    meet = meeting(3)

    class Engine:
        def __call__(self, x):
            self.value = x
            meet(x)
            return self.value, id(self)

    values, instances = zip(*ds.op(Engine, replicas=3).map(range(30)), strict=True)
    assert (values, len(set(instances))) == (tuple(range(30)), 3)


class Counter:
    def __init__(self, start=0):
        self.numbers = itertools.count(start)

    def __call__(self, _):
        return next(self.numbers)


@pytest.mark.parametrize(
    ("callable_", "answers"),
    [(Counter, [0, 1]), (functools.partial(Counter, start=5), [5, 6]), (str, ["-1", "-1"]), (abs, [1, 1])],
)
def test_any_callable_is_an_op(callable_, answers):
    step = ds.op(callable_)
    assert [step(-1), step(-1)] == answers


def test_a_step_can_be_wrapped_in_an_op(make_step):
    step = make_step(double)
    assert chain(ds.op(step, retries=1))(1) == ds.op(step, replicas=1).submit(1).result(PATIENCE) == 2


def test_a_ready_made_instance_stays_the_users_to_close():
    log = []
    with ds.op(as_class(double, log)()) as step:
        assert step(2) == 4
    assert log == ["built"]


def test_a_constructor_that_raises_closes_the_others_and_is_tried_again(call):
    log = []

    class Fragile(as_class(same, log)):
        def __init__(self):
            if log == ["built"]:
                raise Boom
            super().__init__()

    step = chain(ds.op(Fragile, replicas=2))
    with pytest.raises(Boom) as raised:
        call(step, 1)
    assert "Fragile" in notes(raised.value)
    assert log == ["built", "closed"]
    assert call(step, 1) == 1


def test_a_close_that_raises_is_logged_and_the_rest_still_close(caplog):
    log = []

    class Stubborn(as_class(same, log)):
        def close(self):
            super().close()
            raise Boom

    ds.op(Stubborn, replicas=2).start().close()
    assert log.count("closed") == 2
    assert "Stubborn" in caplog.text


def test_async_ops_share_one_loop_that_is_not_the_callers():
    async def loop_of(_):
        return asyncio.get_running_loop()

    first, second = ds.op(loop_of), chain(functools.partial(loop_of))

    async def main():
        return await loop_of(0), await first.acall(0), await second.acall(0)

    mine, *theirs = run_async(main())
    assert theirs[0] is theirs[1] is not mine


def test_async_calls_overlap_without_a_worker_each():
    barrier = asyncio.Barrier(200)

    async def meet(_):
        return await barrier.wait()

    step = chain(meet, workers=1)
    assert sorted(results([step.submit(x) for x in range(200)])) == list(range(200))


def test_replicas_limit_an_async_op():
    inside = set()

    async def count(x):
        inside.add(x)
        await asyncio.sleep(0.001)
        found = len(inside)
        inside.remove(x)
        return found

    assert max(ds.op(count, replicas=2).map(range(20))) <= 2


def test_an_async_class_is_built_and_closed_on_the_loop():
    loops = []

    class Client:
        def __init__(self):
            loops.append(asyncio.get_running_loop())

        async def __call__(self, x):
            return asyncio.get_running_loop()

        async def close(self):
            await asyncio.sleep(0)
            loops.append(asyncio.get_running_loop())

    with ds.op(Client) as step:
        loop = step(0)
    assert loops == [loop, loop]


@pytest.mark.parametrize("settings", [{}, {"replicas": 1}], ids=str)
def test_a_deadline_cancels_an_async_op_and_frees_its_replica(settings):
    ended = queue.SimpleQueue()

    async def nap(seconds):
        try:
            return await asyncio.sleep(seconds, "woke")
        except asyncio.CancelledError:
            ended.put("cancelled")
            raise

    step = ds.op(nap, **settings)
    assert outcomes([step.options(timeout=LATER).submit(FOREVER), step.submit(0)]) == [TimeoutError, "woke"]
    assert ended.get(timeout=PATIENCE) == "cancelled"


@pytest.mark.parametrize("kind", [asyncio.CancelledError, SystemExit, KeyboardInterrupt])
def test_the_loop_outlives_an_op_that_raises_a_base_exception(kind):
    async def leave(x):
        if not x:
            raise kind
        return x

    step = ds.op(leave)
    assert outcomes([step.submit(0), step.submit(1)]) == [kind, 1]


def test_the_loop_outlives_an_op_that_stops_it():
    async def stop(x):
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0)
        return x

    step = ds.op(stop)
    assert [step.submit(x).result(PATIENCE) for x in range(2)] == [0, 1]


@pytest.mark.parametrize("settings", [{}, {"replicas": 2}, {"batch": 2}], ids=str)
def test_an_op_runs_only_on_its_pools_initialised_threads(call, settings):
    ready = []
    pool = ds.Pool(2, initializer=lambda: ready.append(this_thread()))
    step = ds.op(lambda items: [this_thread() in ready for _ in items], pool=pool, **settings)
    assert call(step, [0]) == call(chain(same, step), [0]) == [True]
    assert len(ready) == len(set(ready)) <= 2


def test_the_next_node_does_not_take_up_a_pools_thread(call):
    first, second = call(chain(ds.op(this_thread, pool=ds.Pool(1)), lambda thread: (thread, this_thread())), 0)
    assert first is not second


def test_ops_share_a_pools_threads_which_end_with_the_last():
    pool = ds.Pool(1)
    first, second = ds.op(this_thread, pool=pool), ds.op(this_thread, pool=pool)
    thread = first()
    assert second() is thread
    first.close()
    assert second() is thread
    second.close()
    assert not thread.is_alive()


def test_a_pool_runs_as_many_calls_at_once_as_it_has_threads(call):
    assert call(chain(ds.each(ds.op(meeting(3), pool=ds.Pool(3))), workers=1), range(6)) == list(range(6))


@pytest.mark.parametrize("wrap", [same, as_class])
def test_an_initializer_that_raises_fails_the_call(call, wrap):
    attempts = itertools.count()
    step = ds.op(wrap(double), pool=ds.Pool(1, initializer=lambda: next(attempts) or explode()))
    with pytest.raises(Boom):
        call(step, 1)
    assert call(step, 1) == 2


@pytest.mark.parametrize("kind", ["pool", "executor"])
def test_a_class_is_built_and_called_on_its_pool(kind, executor):
    class Bound:
        def __init__(self):
            self.built_on = this_thread()

        def __call__(self):
            return self.built_on, this_thread()

    built_on, called_on = ds.op(Bound, pool=executor if kind == "executor" else ds.Pool(1))()
    assert built_on is called_on is not this_thread()


def test_a_class_is_closed_on_its_pool():
    threads = []

    class Bound(as_class(this_thread)):
        def close(self):
            threads.append(this_thread())

    with ds.op(Bound, pool=ds.Pool(1)) as step:
        thread = step()
    assert threads == [thread]


def test_an_executor_runs_the_op_and_stays_the_users(executor, call):
    log = []
    with ds.op(as_class(this_thread, log), pool=executor) as step:
        thread = call(step, 0)
    assert executor.submit(this_thread).result() is thread
    assert log == ["built", "closed"]


@pytest.mark.parametrize("settings", [{}, {"replicas": 1}, {"batch": 2}], ids=str)
def test_an_executor_that_is_shut_down_fails_the_call(executor, call, settings):
    step = ds.op(same, pool=executor, **settings).start()
    executor.shutdown()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shutdown"):
            call(step, [1])


def test_work_that_an_executor_cancels_fails_with_closed(executor, hold):
    step = ds.op(hold, pool=executor)
    hold.occupy(step, 0)
    queued = step.submit(1)
    executor.shutdown(wait=False, cancel_futures=True)
    assert outcomes([queued]) == [ds.Closed]


def test_a_call_queued_in_an_executor_can_be_cancelled_or_time_out(executor, hold):
    step = ds.op(hold, pool=executor)
    first = hold.occupy(step, "first")
    assert step.submit("cancelled").cancel()
    assert outcomes([step.options(timeout=SOON).submit("late")]) == [TimeoutError]
    assert hold.finish([first, step.submit("last")]) == hold.seen == ["first", "last"]


def processes(count=1):
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"))


class Resident:
    def __init__(self, greeting):
        print(greeting, flush=True)

    def __call__(self, items):
        return [os.getpid() for _ in items]

    def close(self):
        print("closed", flush=True)


@ds.op
def cube(x):
    return x**3


@in_own_process()
def test_functions_and_their_errors_cross_to_other_processes():
    with processes() as pool:
        assert ds.op(os.getpid, pool=pool)() != os.getpid()
        assert list(chain(ds.op(double, pool=pool)).map(range(3))) == [0, 2, 4]
        error = chain(ds.op(explode, pool=pool)).submit("why").exception(PATIENCE)
        assert (type(error), error.args, "explode" in notes(error)) == (Boom, ("why",), True)


@in_own_process()
def test_a_decorated_function_is_sent_to_a_process_by_name():
    with processes() as pool:
        assert ds.op(cube.__wrapped__, pool=pool)(2) == pool.submit(cube, 2).result(PATIENCE) == 8


@in_own_process(prints="built closed")
def test_a_class_is_built_once_in_a_worker_process_and_closed_there():
    with processes() as pool, ds.op(functools.partial(Resident, "built"), pool=pool, batch=4) as step:
        (worker,) = {pid for (pid,) in step.map([x] for x in range(20))}
        assert worker != os.getpid()


@in_own_process()
def test_what_cannot_be_pickled_and_a_worker_that_dies_are_errors():
    with processes() as pool:
        assert outcomes([ds.op(same, pool=pool).submit(threading.Lock())]) == [TypeError]
        assert outcomes([ds.op(threading.Lock, pool=pool).submit()]) == [TypeError]
        assert isinstance(ds.op(os._exit, pool=pool).submit(1).exception(PATIENCE), RuntimeError)


@pytest.mark.parametrize("way", ["call", "submit", "map"])
def test_when_no_thread_can_be_started_a_call_ends_and_the_step_recovers(make_step, way, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def attempt():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            return WAYS[way](step, 2)

    step = make_step(double)
    assert outcomes([in_thread(attempt)]) in ([4], [RuntimeError])
    assert step.submit(2).result(PATIENCE) == 4


def test_a_busy_op_does_not_starve_another_on_its_pool(hold):
    pool, order = ds.Pool(1), []
    busy = ds.op(lambda x: order.append(hold(x)), pool=pool, replicas=1)
    futures = [hold.occupy(busy, "busy"), ds.op(order.append, pool=pool).submit("other")]
    hold.finish(futures + [busy.submit("busy") for _ in range(20)])
    assert order.index("other") < 5


def test_a_pool_of_one_keeps_one_thread_when_priorities_mix(hold):
    pool = ds.Pool(1)
    slow, urgent = ds.op(lambda x: this_thread(hold(x)), pool=pool, replicas=1), ds.op(this_thread, pool=pool)
    futures = [hold.occupy(slow, 0), *map(slow.submit, range(4)), urgent.options(priority=1).submit()]
    assert len(set(hold.finish(futures))) == 1
