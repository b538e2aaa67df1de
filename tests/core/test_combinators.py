"""`each`, `switch`, `fallback` and retries."""

import asyncio
import collections
import itertools
import weakref

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import (
    FOREVER,
    LATER,
    PATIENCE,
    SOON,
    Boom,
    Token,
    add,
    as_async,
    as_class,
    chain,
    double,
    explode,
    increment,
    meeting,
    notes,
    outcomes,
    results,
    same,
)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_each_gives_a_list_in_order(make_step, count):
    assert chain(ds.each(make_step(double)))(range(count)) == list(range(0, 2 * count, 2))


@pytest.mark.parametrize("items", [(1, 2), {1: 0, 2: 0}, np.array([1, 2]), collections.deque([1, 2])], ids=type)
def test_each_takes_any_iterable(items, call):
    assert call(ds.each(double), items) == [2, 4]


def test_each_has_no_limit_on_the_items_that_wait_together():
    barrier = asyncio.Barrier(5000)

    @ds.op
    async def meet(number):
        if number % 2:  # The others end at once.
            await barrier.wait()
        return number

    assert ds.each(meet).options(timeout=PATIENCE)(range(10_000)) == list(range(10_000))


@pytest.mark.parametrize("settings", [{"replicas": 1}, {"batch": 7}, {"pool": ds.Pool(2)}])
def test_each_goes_on_after_its_items_have_filled_a_queue(call, settings):
    items = [[number] for number in range(10_000)]
    assert call(ds.each(ds.op(same, **settings)), items) == items


def test_each_starts_the_items_that_would_fill_the_batches_that_wait():
    step = ds.op(lambda rows: [len(rows)] * len(rows), batch=ds.Batch(64, wait=FOREVER))
    items = [np.zeros((1, width)) for _ in range(64) for width in range(100)]
    assert ds.each(step).options(timeout=PATIENCE)(items) == [[64]] * len(items)


def test_each_frees_quick_items_values_as_it_goes():
    alive, counts = weakref.WeakSet(), []

    def make(_):
        alive.add(token := Token())
        return token

    count = ds.op(lambda token: counts.append(len(alive)), replicas=1)
    with ds.testing.serial():  # With threads, how far it runs ahead depends on when the replica gets its turn.
        ds.each(chain(make, count))(range(5000))
    assert len(counts) == 5000 and max(counts) < 2500


def test_each_passes_the_other_arguments_to_every_item():
    assert ds.each(add)([1, 2], 10) == ds.pipeline(lambda x, y: ds.each(add)(x, y=y))([1, 2], 10) == [11, 12]


def test_items_run_at_once(call):
    assert call(chain(ds.each(meeting(4))), range(4)) == [0, 1, 2, 3]


def test_each_nests_on_one_worker(call):
    assert call(chain(ds.each(ds.each(chain(double))), workers=1), [[1], [], [2, 3]]) == [[2], [], [4, 6]]


def test_no_items_skip_the_step_and_the_join_still_runs():
    assert chain(lambda image: [], ds.each(explode), len)("blank") == 0


def test_items_fuse_across_requests():
    fused = ds.each(ds.op(lambda x: [len(x)] * len(x), batch=ds.Batch(4, wait=FOREVER)))
    assert results([fused.submit([[0]]), fused.submit([[0]] * 3)]) == [[[4]], [[4]] * 3]


def test_a_failing_item_is_named_and_drops_the_items_still_queued():
    seen = []
    step = ds.op(lambda x: seen.append(x) or 1 / x, replicas=1)
    with pytest.raises(ZeroDivisionError) as raised:
        ds.each(step)([1, 0, 2, 3])
    assert "item 1" in notes(raised.value)
    assert (step(4), seen) == (0.25, [1, 0, 4])


def test_items_that_cannot_be_read_fail_the_call(call):
    with pytest.raises(Boom):
        call(ds.each(same), map(explode, [1]))


@pytest.mark.parametrize("items", [3, None, np.array(3)])
def test_what_is_no_collection_is_the_callers_mistake_and_still_a_type_error(items, call):
    with pytest.raises(ds.InputError, match="takes a collection of items") as raised:
        call(ds.each(same), items)
    assert isinstance(raised.value, TypeError)


def test_switch_runs_one_branch_only(call):
    step = ds.switch({"up": increment, 2: chain(double), "never": explode}, default=str)
    piped = ds.pipeline(lambda key, x: step(key, x))
    assert [call(each, key, 5) for each in (step, piped) for key in ("up", np.int64(2), None)] == [6, 10, "5"] * 2


@pytest.mark.parametrize("key", ["absent", [], np.zeros(2)], ids=repr)
def test_an_unknown_key_is_an_input_error(key, call):
    with pytest.raises(ds.InputError):
        call(ds.switch({"known": same}), key, 1)


def test_a_branch_that_fails_does_not_take_the_default():
    with pytest.raises(KeyError):
        ds.switch({1: {}.__getitem__}, default=same)(1, "absent")


def test_a_combinator_without_its_first_argument_is_an_input_error():
    assert outcomes([ds.each(same).submit(), ds.switch({1: same}).submit()]) == [ds.InputError] * 2


def test_the_backup_runs_only_after_a_failure(make_step, call):
    backed_up = []
    step = ds.fallback(make_step(lambda x: 1 / x), lambda x: backed_up.append(x) or "backup")
    assert [call(step, 2), call(step, 0), backed_up] == [0.5, "backup", [0]]


@pytest.mark.parametrize("settings", [{}, {"replicas": 1}, {"batch": 2}], ids=str)
def test_the_backup_answers_while_a_step_that_timed_out_still_runs(hold, call, settings):
    step = chain(ds.fallback(ds.op(hold, **settings).options(timeout=SOON), double), workers=1)
    assert [call(step, [x]) for x in range(2)] == [[0, 0], [1, 1]]


def test_the_backup_does_not_start_after_the_requests_own_deadline(hold):
    backed_up = []
    step = ds.fallback(hold, backed_up.append)
    with pytest.raises(TimeoutError):
        step.options(timeout=SOON)(1)
    hold.release()
    step.close()
    assert backed_up == []


def test_when_both_fail_the_backups_error_follows_the_first():
    with pytest.raises(ZeroDivisionError) as raised:
        ds.fallback(explode, lambda x: 1 / x)(0)
    assert isinstance(raised.value.__context__, Boom)


def test_an_exit_is_neither_backed_up_nor_retried():
    attempts = []

    def leave(x):
        attempts.append(x)
        raise SystemExit

    assert isinstance(ds.fallback(ds.op(leave, retries=2), same).submit(1).exception(PATIENCE), SystemExit)
    assert attempts == [1]


@pytest.mark.parametrize("wrap", [same, as_async, as_class])
@pytest.mark.parametrize(("retries", "outcome"), [(0, Boom), (1, Boom), (2, 2), (5, 2)])
def test_retries_counts_extra_attempts(wrap, retries, outcome):
    attempts = itertools.count()
    step = ds.op(wrap(lambda x: 2 if next(attempts) == 2 else explode()), retries=retries)
    assert outcomes([step.submit(0)]) == [outcome]
    assert next(attempts) == min(retries, 2) + 1


def test_thousands_of_retries_need_no_stack():
    attempts = itertools.count()
    assert ds.op(lambda: next(attempts) == 5000 or explode(), retries=5000)() is True


def test_no_retry_starts_after_the_deadline(hold):
    step = ds.op(lambda x: explode(hold(x)), retries=3, replicas=1)
    late = hold.occupy(step.options(timeout=LATER), "late")
    assert outcomes([late]) == [TimeoutError]
    hold.release()
    assert outcomes([step.submit("next")]) == [Boom]
    assert hold.seen == ["late"] + ["next"] * 4
