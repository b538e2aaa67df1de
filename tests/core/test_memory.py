"""Values are protected from their other readers and freed after the last, and queues are bounded."""

import asyncio
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    PATIENCE,
    SOON,
    Boom,
    Token,
    chain,
    eventually,
    explode,
    in_thread,
    outcomes,
    results,
    run_async,
    same,
)


def scribble(array, *others):
    array[...] = 9


def scribble_inside(nest):
    scribble(nest["a"][0][0])


copy, echo, write = ds.op(np.copy), ds.op(same), ds.op(scribble)
TABLE = np.zeros(2)
one_at_a_time = pytest.mark.parametrize(
    "settings", [{"replicas": 1}, {"batch": 2}, {"pool": ds.Pool(1)}], ids=["replica", "batch", "pool"]
)


def shared(use):
    return lambda x: use(copy(x))


READ_AGAIN = {
    "two nodes": shared(lambda x: (write(x), echo(x))),
    "the writer last": shared(lambda x: write(x, echo(x))),
    "one node twice": shared(lambda x: write(x, x)),
    "the result": shared(lambda x: (write(x), x)),
    "an input": lambda x: (write(x), echo(x)),
    "a keyword": shared(lambda x: (write(array=x), x)),
    "a constant": lambda x: write(TABLE),
    "a nest from an op": shared(lambda x: (ds.op(scribble_inside)(nest := echo({"a": [(x,)]})), nest)),
    "a nest from the body": shared(lambda x: (ds.op(scribble_inside)({"a": [(x,)]}), x)),
    "an overlapping part": shared(lambda x: (write(x[:1]), echo(x[:2]))),
    "an inner pipeline": shared(lambda x: (chain(write)(x), x)),
    "an inner pipeline's two results": lambda x: write(*ds.pipeline(shared(lambda y: (y, y)))(x)),
    "a retry": shared(ds.op(scribble, retries=1)),
    "a backup": shared(ds.fallback(write, write)),
    "the items of each": shared(lambda x: ds.each(lambda item, array: scribble(array))([1, 2], x)),
    "a batch's setting": shared(lambda x: ds.op(lambda items, *, table: scribble(table), batch=2)([1], table=x)),
    "a batch's list of arrays": shared(lambda x: ds.op(lambda items: scribble(items[0]), batch=2)([x])),
}


@pytest.mark.parametrize("body", READ_AGAIN.values(), ids=READ_AGAIN)
def test_an_array_that_may_be_read_again_arrives_read_only(body):
    mine = np.zeros(2)
    with pytest.raises(ValueError, match="read-only"):
        ds.pipeline(body)(mine)
    assert (mine.flags.writeable, mine.any(), TABLE.flags.writeable) == (True, False, True)


def test_an_array_with_one_reader_is_writable_and_not_copied(call):
    mine = np.ones(2)
    assert call(chain(same, lambda x: np.negative(x, out=x)), mine) is mine


def test_a_shared_array_is_not_copied_and_is_returned_writable():
    seen, returned = ds.pipeline(shared(lambda x: (echo(x), x)))(np.zeros(2))
    assert np.shares_memory(seen, returned)
    assert returned.flags.writeable


def test_other_shared_objects_arrive_as_themselves():
    looped = []
    looped.append(looped)
    step = ds.pipeline(lambda x: (echo(x), echo(x)))
    for value in (Token(), [1, {"a": 2}], looped):
        assert all(each is value for each in step(value))


def test_a_value_is_freed_after_its_last_reader(make_step, call):
    def make(_):
        made.append(weakref.ref(token := Token()))
        return token

    def is_freed(_):
        eventually(lambda: made[0]() is None)
        return True

    made = []
    assert call(chain(make, make_step(id), is_freed), 0)


def test_a_value_that_nobody_reads_is_freed_at_once():
    alive = weakref.WeakSet()
    make = ds.op(lambda _: alive.add(token := Token()) or token)
    count = ds.op(lambda _: eventually(lambda: not alive) or len(alive))
    assert ds.pipeline(lambda x: [make(x), count(x)][1], workers=1).submit(0).result(PATIENCE) == 0


def test_nothing_of_a_finished_call_is_kept(make_step, call):
    step = make_step(lambda token: Token())
    for _ in range(2):
        argument = Token()
        watched = weakref.WeakSet([argument, call(step, argument)])
        del argument
        eventually(lambda: not watched)  # noqa: B023


@pytest.mark.parametrize("ending", ["error", "cancel", "timeout"])
@one_at_a_time
def test_nothing_of_a_call_that_gave_no_result_is_kept(hold, ending, settings):
    step = chain(ds.op(lambda items: explode() if items[0] else hold(items), **settings))
    hold.occupy(step, [0])
    watched = weakref.WeakSet(argument := [Token()])
    future = step.options(timeout=SOON if ending == "timeout" else FOREVER).submit(argument)
    if ending == "error":
        hold.release()
    assert future.cancel() if ending == "cancel" else future.exception(PATIENCE)
    del argument, future
    eventually(lambda: not watched, collect=True)


@pytest.mark.parametrize("declare", [ds.op, chain])
def test_past_max_pending_submit_and_acall_are_refused_and_a_plain_call_waits(hold, declare):
    step = declare(hold, max_pending=2)
    futures = [step.submit(0), step.submit(1), in_thread(step, 2)]
    for refused in (lambda: step.submit(3), lambda: run_async(step.acall(3))):
        with pytest.raises(ds.Overloaded):
            refused()
    hold.wait_for(2)
    assert sorted(hold.seen) == [0, 1]
    assert hold.finish(futures) == [0, 1, 2]


def test_there_is_a_default_limit_and_a_cancelled_call_gives_its_place_back(hold):
    step = ds.op(hold, batch=4096)
    futures = [hold.occupy(step, [0]), *[step.submit([x]) for x in range(1, 4096)]]
    with pytest.raises(ds.Overloaded):
        step.submit([0])
    assert futures.pop().cancel()
    assert hold.finish([*futures, step.submit([4095])]) == [[x] for x in range(4096)]


def test_every_ending_gives_its_place_back(call):
    step = ds.op(lambda x: x or explode(), max_pending=1)
    for _ in range(20):
        with pytest.raises(Boom):
            call(step, 0)
        assert outcomes([step.options(timeout=0).submit(1)]) == [TimeoutError]
        assert call(step, 1) == 1


def test_many_plain_callers_take_turns_at_a_narrow_entrance():
    inside = threading.BoundedSemaphore(2)

    def visit(x):
        assert inside.acquire(blocking=False)
        asyncio.run(asyncio.sleep(0))
        inside.release()
        return x

    step = chain(visit, max_pending=2)
    assert results([in_thread(step, x) for x in range(40)]) == list(range(40))


@one_at_a_time
@pytest.mark.parametrize("way", ["submit", "threads"])
@pytest.mark.parametrize("decoders", [None, 1])
def test_a_quick_decoder_cannot_fill_memory_in_front_of_a_slow_op(hold, settings, way, decoders):
    decoded = []

    def decode(x):
        decoded.append(x)
        return np.broadcast_to(np.uint8(x), (1, 10 << 20))  # It counts as 10 MB, and takes none.

    step = chain(
        ds.op(decode, replicas=decoders),
        ds.op(lambda images: hold() or images[:, 0], **settings),
        np.ndarray.item,
        workers=2,
    )
    futures = [hold.occupy(step, 0)]
    futures += [step.submit(x) if way == "submit" else in_thread(step, x) for x in range(1, 40)]
    with pytest.raises(TimeoutError):
        futures[-1].result(3 * SOON)
    assert len(decoded) < 30
    assert hold.finish(futures) == list(range(40))


def test_a_task_that_submits_its_successor_keeps_no_history():
    done, counts, undelivered = threading.Event(), [], set()

    @ds.op
    async def tick(left):
        if left % 1000 == 0:
            while len(undelivered) > 1:  # Futures are settled by another thread, which may be behind.
                await asyncio.sleep(0.001)
            gc.collect()
            counts.append(len(gc.get_objects()))
        if left:
            undelivered.add(future := tick.submit(left - 1))
            future.add_done_callback(undelivered.discard)
        else:
            done.set()

    tick(2000)
    assert done.wait(PATIENCE)
    assert counts[2] - counts[1] < 500


def test_the_result_of_a_split_call_is_in_memory_once():
    step, x = ds.op(lambda x: {"x": x + 1, "odd": x[:, 0] % 2 > 0}, batch=64), np.arange(2e6).reshape(-1, 500)
    step(x[:1])
    tracemalloc.start()
    try:
        result = step(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result["x"], x + 1)
    assert peak < 1.2 * x.nbytes
