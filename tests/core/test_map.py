"""`map`: a lazy iterator with bounded read-ahead."""

import itertools
import sys
import threading

import pytest

import dagserve as ds
from tests.core.support import FOREVER, PATIENCE, SOON, Boom, add, chain, double, in_thread, meeting, notes, same


def test_results_keep_their_order_though_they_finish_backwards():
    finished = [threading.Event() for _ in range(4)]

    def after_the_next(index):
        assert index == 3 or finished[index + 1].wait(PATIENCE)
        finished[index].set()
        return index

    assert list(ds.op(after_the_next).map(range(4))) == [0, 1, 2, 3]


def test_unordered_results_come_as_they_finish(hold):
    answers = ds.op(lambda x: x or hold(x)).map(range(3), ordered=False)
    assert {next(answers), next(answers)} == {1, 2}
    hold.release()
    assert list(answers) == [0]


def test_several_iterables_stop_at_the_shortest():
    assert list(ds.op(add).map([1, 2], itertools.count(10))) == [11, 13]


def test_an_empty_input_gives_nothing_and_no_input_is_an_error():
    assert list(ds.op(same).map([])) == []
    with pytest.raises(TypeError):
        ds.op(same).map()


@pytest.mark.parametrize("ordered", [True, False])
def test_an_endless_input_is_read_lazily_and_not_far_ahead(make_step, ordered):
    source = itertools.count()
    answers = make_step(same).map(source, ordered=ordered)
    assert next(source) == 0
    assert len(set(itertools.islice(answers, 1000))) == 1000
    assert next(source) < 1300


def test_items_overlap():
    assert list(chain(meeting(4)).map(range(8))) == list(range(8))


def test_read_ahead_fills_a_large_batch():
    step = ds.op(lambda items: [len(items)] * len(items), batch=ds.Batch(500, wait=PATIENCE))
    assert list(step.map([x] for x in range(1000))) == [[500]] * 1000


def fail_on_two(x):
    if x == 2:
        raise Boom
    return x


def test_an_error_comes_in_its_turn_and_ends_the_results():
    answers = chain(fail_on_two).map(range(5))
    assert [next(answers), next(answers)] == [0, 1]
    with pytest.raises(Boom):
        next(answers)
    assert list(answers) == []


def test_errors_can_be_returned_in_place():
    answers = list(chain(fail_on_two).map(range(4), return_exceptions=True))
    assert "fail_on_two" in notes(answers.pop(2))
    assert answers == [0, 1, 3]


def test_a_returned_stop_iteration_is_a_runtime_error():
    (error,) = ds.op(next).map([iter(())], return_exceptions=True)
    assert (type(error), type(error.__cause__)) == (RuntimeError, StopIteration)


@pytest.mark.parametrize("ordered", [True, False])
def test_an_error_from_the_input_follows_the_results_before_it(ordered):
    answers = []
    with pytest.raises(Boom):
        answers.extend(ds.op(double).map(map(fail_on_two, range(5)), ordered=ordered, return_exceptions=True))
    assert sorted(answers) == [0, 2]


def test_closing_the_iterator_drops_the_calls_that_are_queued(hold):
    step = ds.op(lambda x: x and hold(x), replicas=1)
    answers = step.map(range(100))
    assert next(answers) == 0
    answers.close()
    assert hold.finish([step.submit("last")]) == ["last"]
    assert hold.seen in ([1, "last"], ["last"])


@pytest.mark.parametrize("max_pending", [1, 3])
def test_maps_wait_their_turn_at_max_pending(max_pending):
    step = chain(double, max_pending=max_pending)
    readers = [in_thread(list, step.map(range(100))) for _ in range(3)]
    assert [reader.result(PATIENCE) for reader in readers] == [list(range(0, 200, 2))] * 3


def test_a_map_may_feed_another_on_the_same_step():
    step = ds.op(double, max_pending=2, replicas=1)
    assert in_thread(list, step.map(step.map(range(50)))).result(PATIENCE) == list(range(0, 200, 4))


def test_each_item_has_the_timeout(hold):
    answers = ds.op(hold).options(timeout=SOON).map(range(3), return_exceptions=True)
    assert [type(answer) for answer in answers] == [TimeoutError] * 3


def test_a_map_can_be_continued_on_another_thread():
    answers = chain(double).options(timeout=FOREVER).map(range(200))
    assert [next(answers), *in_thread(list, answers).result(PATIENCE)] == list(range(0, 400, 2))


def test_closing_the_step_ends_its_map_with_closed():
    step = ds.op(same)
    answers = step.map(itertools.count())
    next(answers)
    step.close()
    with pytest.raises(ds.Closed):
        list(answers)


def test_progress_draws_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("tqdm").tqdm, "monitor_interval", 0)  # Or it leaves a thread of its own.
    assert list(ds.op(double).map(range(3), progress=True)) == [0, 2, 4]
    assert "3/3" in capsys.readouterr().err


def test_progress_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ds.Error, match=r"dagserve\[progress\]"):
        list(ds.op(double).map(range(3), progress=True))


@pytest.mark.parametrize("ordered", [True, False])
def test_quick_results_do_not_wait_for_stuck_calls_behind_them(hold, ordered):
    results = ds.op(lambda x: x if x < 3 else hold(x), replicas=1).map(range(30), ordered=ordered)
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    hold.release()
    assert list(results) == list(range(3, 30))
