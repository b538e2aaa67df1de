"""Finalizers let other threads into the middle of the bookkeeping. On Python 3.11 any allocation may start some."""

import gc
import threading

import pytest

import dagserve as ds
from tests.core.support import FOREVER, PATIENCE, Hold, results


def cancel_at_collection(number, **settings):
    """Whether a queued call could be cancelled at that collection on its op's thread, and whether it ran."""
    hold, threads, collections, litter, thresholds = Hold(), [], [], [], gc.get_threshold()

    def run(rows):
        threads.append(threading.get_ident())
        return hold(rows)

    def on_collection(phase, info):
        if phase == "stop":
            litter.append([set(), set()])  # So that the very next allocation starts another.
        elif threading.get_ident() == threads[0]:
            collections.append(len(collections) == number and queued.cancel())

    with ds.op(run, **settings) as step:
        first, queued = hold.occupy(step, [0]), step.submit([1])
        gc.callbacks.append(on_collection)
        gc.set_threshold(1)
        try:
            hold.release()
            step.close()
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(on_collection)
    assert first.result() == [0]
    return any(collections), [1] in hold.seen


@pytest.mark.parametrize("settings", [{"batch": 4}, {"replicas": 1}], ids=str)
def test_a_call_either_is_cancelled_or_runs(settings):
    for number in range(40):
        was_cancelled, has_run = cancel_at_collection(number, **settings)
        assert was_cancelled != has_run, number


@pytest.mark.parametrize("settings", [{"batch": 4}, {"replicas": 1}], ids=str)
@pytest.mark.parametrize("side", [0, 1])
def test_no_branch_starts_while_another_is_being_cancelled(settings, side):
    holds, marked = (Hold(), Hold()), threading.Event()
    steps = [ds.op(hold, name=name, **settings) for hold, name in zip(holds, "ab", strict=True)]
    mark = ds.each(ds.op(threading.Event.set))

    class FreesTheOtherBranch:
        def __del__(self):
            holds[1 - side].release()
            steps[1 - side](["later"])

    with (
        steps[0],
        steps[1],
        ds.pipeline(lambda x, y, events: (steps[0](x), steps[1](y), mark(events)), workers=1) as both,
    ):
        for hold, step in zip(holds, steps, strict=True):
            hold.occupy(step, ["busy"])
        queued = both.submit(*([FreesTheOtherBranch() if each == side else "cancelled"] for each in (0, 1)), [])
        behind = both.submit(["behind"], ["behind"], [marked])
        assert marked.wait(PATIENCE)  # So the one worker has queued both branches of the call before.
        behind.abandon()
        assert queued.cancel()
        holds[side].release()
    assert holds[1 - side].seen == [["busy"], ["later"]]


def test_a_cached_result_may_be_evicted_while_it_is_being_replaced(hold):
    class Evicts:
        def __del__(self):
            hold.seen.append(step("other"))

    @ds.op(cache=1)
    def step(x):
        return x if x != "twice" else Evicts() if hold.seen else hold(x)

    with step, ds.op(lambda x: step(x) and None) as from_inside:  # An inner call runs beside an equal one.
        first = hold.occupy(step, "twice")
        from_inside("twice")
        assert hold.finish([first]) == ["twice"]
        assert hold.seen == ["twice", "other"]
        assert [step.options(timeout=PATIENCE)(number) for number in range(10)] == list(range(10))


def test_equal_calls_fuse_although_one_arrives_while_the_other_looks_for_its_like():
    class Setting:
        def __init__(self, level):
            self.level = level

        def __eq__(self, other):
            if arrivals:
                futures.append(step.submit([arrivals.pop()], setting=Setting(1)))
            return self.level == other.level

    with ds.op(lambda x, *, setting: x, batch=ds.Batch(2, wait=FOREVER)) as step:
        arrivals, futures = [], []
        step.submit(["unlike"], setting=Setting(0))
        arrivals.append("second")
        futures.append(step.submit(["first"], setting=Setting(1)))
        assert results(futures) == [["second"], ["first"]]


def test_no_rerun_is_lost_while_those_of_abandoned_calls_are_thrown_out():
    busy, together, latecomers = Hold(), Hold(), []

    def drops_rows(rows):
        return busy(rows) if len(rows) == 1 else together([])

    class CallsAgain:
        def __del__(self):
            latecomers.append(step.submit(["late"]))

    with ds.op(drops_rows, batch=4) as step:
        busy.occupy(step, ["busy"])
        *abandoned, wanted = step.submit([CallsAgain()]), step.submit(["abandoned"]), step.submit(["wanted"])
        busy.release()
        together.wait_for()
        for future in abandoned:
            future.abandon()
        together.release()
        try:
            assert wanted.result(PATIENCE) == ["wanted"]
            assert latecomers[0].result(PATIENCE) == ["late"]
        finally:
            step.close(timeout=0)
