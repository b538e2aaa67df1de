"""Plain calls, `submit` and `acall`, and how errors come back through them."""

import asyncio
import concurrent.futures
import dataclasses
import inspect
import pickle
import queue
import sys
import threading
import traceback

import pytest

import dagserve as ds
from tests.core.support import (
    PATIENCE,
    QUEUEING,
    WAYS,
    Boom,
    add,
    chain,
    double,
    explode,
    increment,
    meeting,
    notes,
    results,
    run_async,
    same,
)


def test_every_step_answers_in_every_way(make_step, call):
    assert call(make_step(double), 21) == 42


@pytest.mark.parametrize("value", [None, Boom("returned"), StopIteration(), concurrent.futures.Future(), ()], ids=type)
def test_any_object_can_be_a_result(call, value):
    assert call(chain(same, ds.op(same, replicas=1)), value) is value


def test_keywords_reach_the_op_whatever_their_names():
    step = ds.op(lambda **kwargs: kwargs)
    given = {"self": 1, "timeout": 2, "fn": 3, "priority": 4}
    assert step(**given) == step.submit(**given).result(PATIENCE) == run_async(step.acall(**given)) == given


def test_an_op_looks_like_its_function():
    @ds.op
    def scale(x, factor=2):
        """Multiply."""

    assert (scale.name, scale.__name__, scale.__doc__) == ("scale", "scale", "Multiply.")
    assert list(inspect.signature(scale).parameters) == ["x", "factor"]


def test_an_error_arrives_as_itself_with_its_traceback_and_a_note(make_step, call):
    error = Boom()

    def fail(x):
        raise error

    with pytest.raises(Boom) as raised:
        call(make_step(fail), 1)
    assert raised.value is error
    assert "fail" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert notes(error)


def test_the_note_names_the_node_that_failed(call):
    with pytest.raises(Boom) as raised:
        call(chain(ds.op(same, name="sound"), ds.op(explode, name="broken")), 1)
    assert "broken" in notes(raised.value)
    assert "sound" not in notes(raised.value)


def test_an_error_that_is_raised_again_does_not_pile_up_notes():
    error = Boom()

    def fail(x):
        raise error

    counts = {len(raised.__notes__) for raised in chain(fail).map(range(20), return_exceptions=True)}
    assert counts == {1}


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize("way", WAYS)
def test_stop_iteration_is_wrapped_only_where_it_would_be_swallowed(way):
    with pytest.raises(RuntimeError if way in ("acall", "map") else StopIteration):
        WAYS[way](chain(raising(StopIteration())), 1)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class FalsyError(Exception):
    def __bool__(self):
        return False


class Fatal(BaseException):
    pass


@pytest.mark.parametrize(
    "kind", [FrozenError, FalsyError, Fatal, SystemExit, KeyboardInterrupt, GeneratorExit, TimeoutError]
)
@pytest.mark.parametrize("way", ["call", "submit", "map"])
def test_an_odd_error_arrives_and_leaves_the_step_usable(kind, way):
    error = kind(3)
    step = chain(ds.op(lambda x: x or raising(error)(), replicas=1))
    try:
        outcome = WAYS[way](step, 0)
    except BaseException as raised:
        outcome = raised
    assert outcome is error
    assert step(1) == 1


@pytest.mark.parametrize("name", ["GraphError", "ModelError", "InputError", "BatchError", "Overloaded", "Closed"])
def test_library_errors_share_a_base_and_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(ds, name)("why")))
    assert isinstance(error, ds.Error)
    assert (type(error).__name__, error.args) == (name, ("why",))


def test_a_wrong_argument_count_is_a_type_error(call):
    for step in (ds.op(increment), chain(increment)):
        with pytest.raises(TypeError):
            call(step, 1, 2)


def test_a_future_has_all_that_the_base_class_sets():
    assert vars(concurrent.futures.Future()).keys() <= vars(ds.op(increment).submit(1)).keys()


def test_every_thread_that_waits_for_a_future_gets_its_result(hold):
    future = hold.occupy(ds.op(lambda x: hold(x)), 7)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert hold.finish([threads.submit(future.result) for _ in range(8)]) == [7] * 8


def test_submit_gives_a_real_future(hold):
    future = hold.occupy(ds.op(hold), 1)
    assert isinstance(future, concurrent.futures.Future)
    assert (future.running(), future.done(), future.cancel()) == (True, False, False)
    with pytest.raises(TimeoutError):
        future.result(0)
    hold.release()
    assert concurrent.futures.wait([future], PATIENCE).done == {future}
    assert (future.running(), future.cancel(), future.result()) == (False, False, 1)


def test_futures_work_with_as_completed_and_wrap_future():
    step = chain(double)

    async def wrapped():
        return await asyncio.wrap_future(step.submit(4))

    finished = concurrent.futures.as_completed([step.submit(x) for x in range(9)], PATIENCE)
    assert sorted(results(finished)) == list(range(0, 18, 2))
    assert run_async(wrapped()) == 8


@pytest.mark.parametrize("make", QUEUEING.values(), ids=QUEUEING)
def test_cancelling_a_queued_future_drops_its_work(hold, make):
    step = make(hold)
    first, dropped, last = hold.occupy(step, [0]), step.submit([1]), step.submit([2])
    told = []
    dropped.add_done_callback(told.append)
    assert not dropped.running()
    assert (dropped.cancel(), dropped.cancel(), dropped.cancelled()) == (True, True, True)
    assert concurrent.futures.wait([dropped], PATIENCE).done == {dropped}
    assert hold.finish([first, last]) == hold.seen == [[0], [2]]
    assert told == [dropped]


@pytest.mark.parametrize("make", QUEUEING.values(), ids=QUEUEING)
def test_cancelling_a_queued_task_drops_its_work(hold, make):
    step = make(hold)
    first = hold.occupy(step, [0])

    async def give_up():
        task = asyncio.ensure_future(step.acall([1]))
        await asyncio.sleep(0)
        task.cancel()
        return await asyncio.gather(task, return_exceptions=True)

    assert isinstance(run_async(give_up())[0], asyncio.CancelledError)
    assert hold.finish([first, step.submit([2])]) == hold.seen == [[0], [2]]


def test_cancelling_a_running_task_drops_its_later_nodes(hold):
    later = []
    step = chain(ds.op(hold, replicas=1), later.append)

    async def give_up():
        task = asyncio.ensure_future(step.acall("dropped"))
        await asyncio.to_thread(hold.wait_for)
        task.cancel()
        await asyncio.wait([task])

    run_async(give_up())
    hold.finish([step.submit("kept")])
    assert later == ["kept"]


@pytest.mark.parametrize("callback", [explode, sys.exit])
def test_a_callback_that_raises_harms_no_other_call(hold, callback):
    step = ds.op(hold, batch=8)
    futures = [hold.occupy(step, [0]), step.submit([1]), step.submit([2])]
    for future in futures:
        future.add_done_callback(callback)
    assert hold.finish(futures) == [[0], [1], [2]]
    assert step([3]) == [3]


def test_a_callback_that_blocks_delays_no_other_result(hold):
    go = threading.Event()
    step = ds.op(lambda items: go.wait(PATIENCE) and items, batch=ds.Batch(3, wait=PATIENCE))
    blocked, *others = [step.submit([x]) for x in range(3)]
    blocked.add_done_callback(hold)
    go.set()
    hold.wait_for()
    assert results(others) == [[1], [2]]


@pytest.mark.parametrize("make", QUEUEING.values(), ids=QUEUEING)
def test_a_callback_may_call_its_own_step(hold, make, call):
    step, answers = make(hold), queue.SimpleQueue()
    hold.occupy(step, [0]).add_done_callback(lambda _: answers.put(call(step, [1])))
    hold.release()
    assert answers.get(timeout=PATIENCE) == [1]


def test_a_plain_call_works_inside_a_running_loop(make_step):
    async def cell():
        step = make_step(increment)
        return step(1), await step.acall(2), list(step.map([3]))

    assert run_async(cell()) == (2, 3, [4])


def test_acall_runs_no_user_code_on_the_callers_loop():
    threads = []

    def note(x=None):
        threads.append(threading.current_thread())
        return x

    class Built:
        def __init__(self):
            note()

        def __call__(self, x):
            return note(x)

    def items():
        yield note(1)

    steps = ds.each(note), ds.op(note, batch=2), ds.op(Built), ds.op(note)
    step = ds.pipeline(lambda x: note() or chain(*steps)(x))
    assert [run_async(step.acall(items())) for _ in range(2)] == [[1], [1]]
    assert threading.current_thread() not in threads


def test_the_loop_runs_on_while_a_step_starts(hold):
    class Slow:
        def __init__(self):
            hold()

        def __call__(self, x):
            return x

    async def main(step):
        calls = asyncio.gather(*map(step.acall, range(5)))
        await asyncio.to_thread(hold.wait_for)
        hold.release()
        return await calls

    assert run_async(main(ds.op(Slow))) == list(range(5))
    assert len(hold.seen) == 1


def test_several_loops_share_a_step():
    step = chain(meeting(3), double)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda x: run_async(step.acall(x)), range(3))) == [0, 2, 4]


def test_a_result_for_a_closed_loop_harms_nothing(hold):
    step = ds.op(hold, replicas=1).start()
    loop = asyncio.new_event_loop()
    waiting = step.acall(1)
    loop.call_soon(waiting.send, None)
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    assert hold.finish([step.submit(2)]) == [2]
    waiting.close()


def test_a_function_has_no_limit_of_its_own():
    step = ds.op(meeting(20))
    assert results([step.submit(x) for x in range(20)]) == list(range(20))


@pytest.mark.parametrize(
    ("declare", "error"),
    [
        (lambda: ds.op(3), TypeError),
        (lambda: ds.op(add, replicas=0), ValueError),
        (lambda: ds.op(add, replicas=1.5), TypeError),
        (lambda: ds.op(add, retries=-1), ValueError),
        (lambda: ds.op(add, outputs=0), ValueError),
        (lambda: ds.op(add, max_pending=0), ValueError),
        (lambda: ds.op(add, batch=0), ValueError),
        (lambda: ds.op(add, batch=True), TypeError),
        (lambda: ds.op(add, pool=4), TypeError),
        (lambda: ds.op(add, replica=2), TypeError),
        (lambda: ds.op(asyncio.sleep, pool=ds.Pool(1)), TypeError),
        (lambda: ds.op(add).options(timeout="1"), TypeError),
        (lambda: ds.op(add).options(priority=float("nan")), ValueError),
        (lambda: ds.pipeline("name"), TypeError),
        (lambda: ds.pipeline(add, workers=0), ValueError),
        (lambda: ds.Pool(0), ValueError),
        (lambda: ds.Pool(1, initializer=3), TypeError),
        (lambda: ds.Batch(4, wait=-1), ValueError),
        (lambda: ds.Batch(4, sizes=[8]), ValueError),
        (lambda: ds.Batch(4, sizes=[]), ValueError),
        (lambda: ds.Batch(4, pad=0), TypeError),
        (lambda: ds.switch({}), ValueError),
        (lambda: ds.each(3), TypeError),
    ],
)
def test_a_bad_setting_is_refused_where_it_is_declared(declare, error):
    with pytest.raises(error):
        declare()
