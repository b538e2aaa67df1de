"""Ctrl-C, exit and fork, each in a process of its own."""

import asyncio
import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    KINDS,
    PATIENCE,
    SOON,
    WAYS,
    Hold,
    as_async,
    as_class,
    chain,
    double,
    eventually,
    in_own_process,
    in_thread,
    outcomes,
    results,
    same,
)

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals and fork")


def interrupted(wait_until, action, *args):
    """Send a real SIGINT once `wait_until` returns, and expect it to end `action`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    with pytest.raises(KeyboardInterrupt):
        in_thread(lambda: (wait_until(), os.kill(os.getpid(), signal.SIGINT)))
        action(*args)


def a_moment():
    """Lets the main thread reach a wait that gives no sign. The tests hold even if it has not."""
    time.sleep(SOON)


@in_own_process()
def test_ctrl_c_ends_a_running_call_and_the_step_stays_usable():
    for make in KINDS.values():
        for way in ("call", "acall", "map"):
            hold, later = Hold(), []
            with chain(make(hold), later.append) as step:
                interrupted(hold.wait_for, WAYS[way], step, "interrupted")
                hold.release()
                step("next")
            assert later == ["next"], (make, way)


@in_own_process()
def test_ctrl_c_drops_a_call_that_waits_for_its_turn():
    for settings in ({"max_pending": 1}, {"replicas": 1}, {"batch": 2}, {"pool": ds.Pool(1)}):
        hold = Hold()
        step = ds.op(hold, **settings)
        first = hold.occupy(step, ["first"])
        interrupted(a_moment, step, ["dropped"])
        assert [*hold.finish([first]), step(["last"])] == hold.seen == [["first"], ["last"]]


@in_own_process()
def test_ctrl_c_in_a_batch_spares_the_other_callers():
    hold = Hold()
    step = ds.op(hold, batch=ds.Batch(3, wait=FOREVER))
    others = [step.submit([1]), step.submit([2])]
    interrupted(hold.wait_for, step, [3])
    assert hold.finish(others) == [[1], [2]]


@in_own_process()
def test_ctrl_c_is_neither_retried_nor_backed_up():
    hold, backed_up = Hold(), []
    with ds.fallback(ds.op(hold, retries=3), backed_up.append) as step:
        interrupted(hold.wait_for, step, 1)
        hold.release()
    assert (hold.seen, backed_up) == ([1], [])


@in_own_process()
def test_ctrl_c_works_inside_a_running_loop():
    async def cell():
        interrupted(hold.wait_for, step, 1)
        hold.release()
        return step(2), await step.acall(3)

    hold = Hold()
    step = chain(ds.op(hold, pool=ds.Pool(1)))
    assert asyncio.run(cell()) == (2, 3)


@in_own_process()
def test_ctrl_c_ends_a_start_or_a_close():
    hold = Hold()

    class Slow(as_class(same)):
        def __init__(self):
            hold()

    slow, stuck = chain(Slow), ds.op(hold)
    interrupted(hold.wait_for, slow.start)
    future = hold.occupy(stuck, 1)
    interrupted(a_moment, stuck.close, FOREVER)
    hold.release()
    assert slow(1) == 1
    assert outcomes([future]) in ([ds.Closed], [1])


def interrupted_after(seconds, action, *args):
    """Repeat `action` until a timer's signal raises what Ctrl-C would, wherever the thread then is."""

    def handler(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    sys.unraisablehook = lambda _: None  # A finalizer swallows the error, so the timer repeats.
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.5)
        while True:
            action(*args)
    except KeyboardInterrupt:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)


def three_branches():
    fused, alone, pooled = ds.op(same, batch=4), ds.op(as_class(same)), ds.op(same, pool=ds.Pool(1))
    return ds.pipeline(lambda x: fused(ds.op(max)(fused(x), ds.each(alone)(x), pooled(x))), max_pending=2)


@pytest.mark.parametrize("way", ["call", "map"])
@in_own_process()
def test_a_storm_of_interrupts_loses_no_replica_and_no_place(way):
    def bystander():
        while not done.is_set():
            assert step([2]) == [2]

    step, done = three_branches().start(), threading.Event()
    beside = in_thread(bystander)
    for index in range(400):
        interrupted_after(1e-5 * (1 + index % 40), WAYS[way], step, [1])
    done.set()
    beside.result(PATIENCE)
    assert results([step.submit([3]), step.submit([3])]) == [[3], [3]]


@in_own_process()
def test_an_interrupt_at_any_moment_of_the_first_call_leaves_the_step_usable():
    for index in range(1, 150):
        step = three_branches()
        interrupted_after(2e-5 * index, step, [1])
        assert in_thread(step.options(timeout=FOREVER), [2]).result(PATIENCE) == [2]
        step.close()


class Loud(as_class(double)):
    def close(self):
        print("closed")


kept = []


@pytest.mark.parametrize("how", ["kept", "dropped", "closed"])
@in_own_process(prints="closed closed")
def test_exit_closes_each_instance_once(how):
    step = chain(as_async(same), ds.op(Loud, replicas=2, pool=ds.Pool(1)), ds.op(same, batch=2))
    assert step.submit([1]).result(PATIENCE) == [1, 1]
    if how != "dropped":
        kept.append(step)
    if how == "closed":
        step.close()


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these versions start no thread at exit")
@in_own_process(prints="[1, 1] closed")
def test_exit_lets_admitted_calls_finish():
    inner = ds.op(print)
    step = chain(ds.op(same, batch=ds.Batch(8, wait=FOREVER)), Loud, lambda items: inner(items))
    step.submit([1])


@in_own_process(prints="Closed")
def test_exit_does_not_hang_on_a_stuck_op():
    hold = Hold()
    kept.append(ds.op(as_class(hold)))
    hold.occupy(kept[0], 1).add_done_callback(lambda future: print(type(future.exception()).__name__))


@in_own_process()
def test_exit_is_quiet_while_other_threads_still_call():
    step = chain(ds.op(same, batch=4), ds.op(same, replicas=1))

    def keep_calling():
        while True:
            step([1])

    for _ in range(4):
        in_thread(keep_calling)
    kept.append(step.map([x] for x in range(10**9)))
    assert next(kept[0]) == [0]


@in_own_process(prints="closed")
def test_exit_closes_steps_while_an_op_starts_others():
    @ds.op
    async def keep_starting():
        async def start_steps():
            while True:
                kept.append(ds.op(same).start())
                await asyncio.sleep(0)

        kept.append(asyncio.create_task(start_steps()))

    kept.extend([keep_starting, ds.op(Loud).start(), *(ds.op(same).start() for _ in range(3000))])
    keep_starting()
    sys.setswitchinterval(1e-5)


@in_own_process(prints="2")
def test_a_thread_that_outlives_the_main_one_can_still_call():
    step = chain(double)
    threading.Thread(target=lambda: (threading.main_thread().join(), print(step(1)))).start()


@in_own_process(prints="2")
def test_an_exit_handler_can_still_call():
    step = chain(double).start()
    atexit.register(lambda: print(step(1)))


def in_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("started", [False, True])
@in_own_process()
def test_steps_work_in_a_forked_child_and_still_in_the_parent(started):
    steps = [make(double) for make in KINDS.values()]
    fused = ds.op(same, batch=ds.Batch(2, wait=0.001))
    step = ds.pipeline(lambda x: [each(x) for each in steps])

    def check():
        for call in WAYS.values():
            assert call(step, 2) == [4] * len(KINDS)
            assert {call(each, 2) for each in steps} == {4}
            assert call(fused, [2]) == [2]

    if started:
        check()
    in_child(check)
    check()


@in_own_process()
def test_a_child_has_its_own_replica_and_none_of_the_parents_calls():
    hold = Hold()
    step = ds.op(lambda x: x or hold(x), replicas=1, max_pending=2)
    futures = [hold.occupy(step, 0), step.submit(1)]

    def check():
        assert step.submit(2).result(PATIENCE) == 2
        with pytest.raises(ds.Error, match="fork"):
            futures[1].result()
        step.close(FOREVER)

    in_child(check)
    assert hold.finish(futures) == [0, 1]


@in_own_process()
def test_a_child_starts_a_step_that_the_parent_was_starting():
    hold, parent = Hold(), os.getpid()

    class Slow(as_class(double)):
        def __init__(self):
            if os.getpid() == parent:
                hold()

    step = chain(Slow)
    starting = in_thread(step, 1)
    hold.wait_for()
    in_child(lambda: sys.exit(step(2) - 4))
    assert hold.finish([starting]) == [2]


@in_own_process()
def test_an_executor_left_in_the_parent_is_an_error_that_names_the_fork():
    def check():
        with pytest.raises(ds.Error, match="fork"):
            step(1)

    with ThreadPoolExecutor(1) as threads:
        step = ds.op(double, pool=threads)
        assert step(1) == 2
        in_child(check)


@in_own_process()
def test_an_op_may_fork_a_child_that_calls_steps():
    inner = chain(ds.op(double, replicas=1))
    step = chain(inner, lambda x: in_child(lambda: sys.exit(inner.submit(x).result(PATIENCE) - 4)))
    assert step.submit(1).result(2 * PATIENCE) is None


@in_own_process(prints="child closed")
def test_a_childs_exit_neither_hangs_nor_closes_the_parents_instances():
    kept.append(chain(as_async(same), Loud))
    assert kept[0].submit(1).result(PATIENCE) == 2
    if not (child := os.fork()):
        kept.clear()
        print("child")
        return
    eventually(lambda: os.waitpid(child, os.WNOHANG) == (child, 0))


@in_own_process()
def test_an_exit_from_a_signal_handler_is_not_taken_for_a_batchs_fault():
    def terminated(items):
        if threading.current_thread() is threading.main_thread() and len(items) > 1:
            signal.raise_signal(signal.SIGTERM)
        return items

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with pytest.raises(SystemExit):
        ds.each(ds.op(terminated, batch=8))([[1], [2]])
