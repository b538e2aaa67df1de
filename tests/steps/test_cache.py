import dataclasses
import functools
import random
import re
import threading
import weakref

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import PATIENCE, Boom, Token, chain, eventually, notes, only_stats, outcomes, results
from tests.steps.versioned import versioned


def counting(function=lambda *args, **kwargs: 0, **settings):
    """A cached op, and the list of the calls that reached its function."""
    runs = []

    def run(*args, **kwargs):
        runs.append(args)
        return function(*args, **kwargs)

    return ds.op(run, **{"cache": 8, **settings}), runs


@dataclasses.dataclass
class Config:
    scale: int


def test_an_equal_call_is_answered_without_running(call):
    step, runs = counting(lambda x: x.sum())
    assert [call(step, np.arange(1000)) for _ in range(3)] == [499500] * 3
    assert (len(runs), only_stats(step).calls) == (1, 3)


LONG = np.zeros(1000)
DIFFERENT = [
    (1, 1.0),
    (1, True),
    (0.0, -0.0),
    ("a", b"a"),
    ([1], (1,)),
    ({"a": 1}, {"a": 2}),
    ("a" * 999, "a" * 998 + "b"),
    (LONG, LONG.astype("i8")),
    (LONG, LONG.reshape(10, 100)),
    (LONG, np.where(np.arange(1000) == 500, 1.0, 0)),
    (np.eye(3, k=1), np.eye(3, k=1).T),
    (np.array(["a"], object), np.array(["b"], object)),
    (np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])),
    (np.float32(1), np.float64(1)),
    (Config(1), Config(2)),
]


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_values_that_differ_are_kept_apart(one, other):
    step, runs = counting()
    for value in (one, other, one, other):
        step(value)
    assert len(runs) == 2


def test_keywords_count_in_any_order():
    step, runs = counting(lambda a, b: a - b)
    assert [step(a=3, b=1), step(b=1, a=3), step(a=1, b=3)] == [2, 2, -2]
    assert len(runs) == 2


def test_an_argument_that_was_changed_is_a_new_call():
    step, _ = counting(lambda x, config: x.sum() * config.scale)
    x, config = np.ones(3), Config(1)
    answers = [step(x, config)]
    x[0] = 5
    answers.append(step(x, config))
    config.scale = 2
    assert [*answers, step(x, config)] == [3, 7, 14]


def test_an_argument_whose_value_cannot_be_read_is_not_cached():
    step, runs = counting()
    lock = threading.Lock()
    assert [step(lock), step(lock)] == [0, 0]
    assert len(runs) == 2


def test_no_caller_can_change_what_is_kept():
    step, _ = counting(lambda x: {"rows": [x]})
    x = np.ones(2)
    first = step(x)
    with pytest.raises(ValueError, match="read-only"):
        first["rows"][0][0] = 9
    first["rows"].append("more")
    x[0] = 7
    assert [row.tolist() for row in step(np.ones(2))["rows"]] == [[1, 1]]


def test_it_keeps_the_results_that_were_used_last():
    generator = random.Random(5)
    step, runs = counting(cache=4)
    reference = functools.lru_cache(4)(abs)
    for _ in range(500):
        step(key := generator.randrange(8))
        reference(key)
    assert len(runs) == reference.cache_info().misses


def test_an_evicted_result_is_freed():
    step, _ = counting(lambda x: Token(), cache=1)
    first = weakref.ref(step(1))
    assert first() is not None
    step(2)
    assert first() is None


def following(step, hold, *args):
    """A call that is inside, and three equal ones that wait for it."""
    step = chain(step, workers=2)
    futures = [hold.occupy(step, *args), *(step.submit(*args) for _ in range(3))]
    marker = step.submit("marker")  # The one free worker has looked up the others before this.
    hold.wait_for(2)
    return futures, marker


def test_equal_calls_in_flight_share_one_run(hold):
    step = ds.op(hold, cache=4)
    futures, marker = following(step, hold, "x")
    assert hold.finish([*futures, marker]) == ["x"] * 4 + ["marker"]
    assert hold.seen == ["x", "marker"]


def test_a_shared_error_reaches_each_caller_as_a_copy_and_is_not_kept(hold):
    def fail(x):
        raise Boom(hold(x))

    step = ds.op(fail, cache=4)
    futures, marker = following(step, hold, "x")
    hold.release()
    assert outcomes([*futures, marker]) == [Boom] * 5
    errors = [future.exception() for future in futures]
    assert len({id(error) for error in errors}) == 4
    assert {(error.args, notes(error)) for error in errors} == {(("x",), notes(marker.exception()))}
    assert re.fullmatch(r"in node 'fail' of 'chain', at .*support.py:\d+", notes(errors[0]))
    again = step.submit("x")
    assert (outcomes([again]), notes(again.exception())) == ([Boom], "in 'fail'")
    assert hold.seen.count("x") == 2


def test_the_others_carry_on_when_the_first_call_times_out(hold):
    step = ds.op(hold, cache=4).start()
    first = hold.occupy(step.options(timeout=0.4), "x")
    second = step.submit("x")
    assert outcomes([first]) == [TimeoutError]
    assert hold.finish([second]) == ["x"]


def test_a_cached_op_may_call_itself():
    @ds.op(cache=100)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    with fibonacci:
        assert fibonacci.submit(40).result(PATIENCE) == 102334155


def test_it_works_with_batches_and_retries_and_inside_pipelines():
    step, runs = counting(lambda x: x * 2, batch=8, retries=1)
    pipeline = chain(step)
    answers = results([pipeline.submit(np.full(1, index % 3)) for index in range(60)])
    assert [answer.item() for answer in answers] == [0, 2, 4] * 20
    assert sum(len(args[0]) for args in runs) == 3
    eventually(lambda: sum(rows * count for rows, count in only_stats(step).batch_sizes.items()) == 3)


@pytest.mark.parametrize("batch", [None, 4])
def test_a_result_from_an_older_version_is_not_used(batch):
    with versioned() as model:
        step, runs = counting(lambda x: [model(x)], batch=batch)
        assert [step([0]), step([0])] == [[1], [1]]
        model.swap()
        assert [step([0]), step([0])] == [[2], [2]]
        assert len(runs) == 2


def test_a_function_that_was_defined_again_is_a_new_argument():
    step, _ = counting(lambda function: function())
    answers = []
    for number in (1, 2):
        exec(f"def cell(): return {number}", globals())
        answers += [step(globals()["cell"]), step(functools.partial(globals()["cell"]))]
    assert answers == [1, 1, 2, 2]


def test_a_result_does_not_outlast_an_override():
    inner = ds.op(lambda x: "real")
    step, _ = counting(lambda x: inner(x))
    with ds.testing.override(inner, lambda x: "fake"):
        assert step(1) == "fake"
    assert step(1) == "real"


def test_a_result_is_filed_under_the_arguments_that_made_it():
    class Meddler:
        def __reduce__(self):
            x[0] = 5  # As the array's owner might, just after the array has been read for the key.
            return int, ()

    x = np.zeros(1)
    step, _ = counting(lambda x, _: x.item())
    step(x, Meddler())
    assert step(np.zeros(1), Meddler()) == 0


def test_an_immutable_container_passes_through():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("immutable")

    step, _ = counting(lambda x: x)
    assert step(Frozen(a=1)) == ds.testing.intermediates(step, Frozen(a=1))["run"][0] == {"a": 1}
