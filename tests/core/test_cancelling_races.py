"""On Python 3.11 any allocation may start a collection, whose finalizers let another thread in to cancel a call."""

import gc
import threading

import pytest

import dagserve as ds
from tests.core.support import Hold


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
