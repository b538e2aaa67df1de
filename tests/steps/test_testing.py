import threading
import traceback

import numpy as np
import pytest

import dagserve as ds
from dagserve.runtime.listening import listen
from tests.core.support import Boom, as_class, chain, double, explode, in_thread, increment, rows, run_async, same


def test_an_override_reaches_started_pipelines_combinators_views_and_threads(call):
    inner = ds.op(increment)
    users = [inner, inner.options(timeout=60), chain(chain(inner)), ds.fallback(inner, same), ds.op(lambda x: inner(x))]

    def answers():
        return {in_thread(call, user, 5).result() for user in users}

    assert answers() == {6}
    with ds.testing.override(inner, double):
        assert answers() == {10}
        with ds.testing.override(inner, same):
            assert answers() == {5}
        assert answers() == {10}
    assert answers() == {6}


def test_an_overridden_model_never_loads_and_is_still_counted():
    model = ds.Model("no such model", name="model", batch=4)
    pipeline = ds.pipeline(lambda x: model(image=x, scale=2))
    with ds.testing.override(model, lambda image, scale: image * scale):
        assert pipeline(4) == 8
        assert pipeline.stats()["model"].calls == 1
    with pytest.raises(ds.ModelError):
        pipeline(4)


def test_what_was_loaded_outlasts_an_override_and_bodies_do_not_run_again():
    log = []
    real = ds.op(as_class(increment, log))
    with ds.pipeline(lambda x: (log.append("body"), real(x))[1]) as pipeline:
        with ds.testing.override(real, double):
            assert pipeline(5) == 10
        assert pipeline(5) == 6
    assert log == ["body", "built", "closed"]


def test_an_override_ends_on_an_error():
    step = ds.op(increment)
    with pytest.raises(Boom), ds.testing.override(step, explode):
        step(1)
    assert step(1) == 2


def thread_of(_):
    return threading.get_ident()


def test_serial_runs_every_kind_of_step_on_the_calling_thread(make_step, call):
    step = make_step(thread_of)
    with ds.testing.serial():
        assert call(step, 0) == threading.get_ident()


def test_serial_covers_slow_branches_batches_executors_deadlines_and_inner_calls(executor):
    threads = []

    def note(x):
        threading.Event().wait(0.003)  # Long enough for another thread to be offered the rest.
        threads.append(threading.get_ident())
        return x

    inner = ds.op(note, pool=ds.Pool(1))
    parts = [
        ds.op(note, pool=executor),
        ds.op(lambda x: inner.submit(note(x)).result(), batch=ds.Batch(8, wait=3600)),
        ds.each(note).options(timeout=60),
        ds.shadow(note, note),
    ]
    with ds.pipeline(lambda x: [part(x) for part in parts]) as pipeline, ds.testing.serial():
        assert pipeline.options(timeout=60)([1, 2]) == [[1, 2]] * 4
    assert threads == [threading.get_ident()] * 7


def test_serial_leaves_other_threads_and_later_calls_alone():
    step = ds.op(thread_of)
    with ds.testing.serial():
        caller, worker = in_thread(lambda: (threading.get_ident(), step.submit(0).result())).result()
    assert caller != worker
    assert step.submit(0).result() != threading.get_ident()


def test_intermediates_are_kept_as_they_were_returned():
    def in_place(x):
        x += 1
        return x

    pipeline = chain(ds.op(np.copy, name="copy"), in_place, ds.each(double))
    values = ds.testing.intermediates(pipeline, rows(1, 2))
    assert {name: np.ravel(found).tolist() for name, found in values.items()} == {
        "copy": [1, 2],
        "in_place": [2, 3],
        "double": [4, 6],
    }


SAMPLES = rows([1, 2]), rows([3, 5], [8, 13])
RAGGED = rows([1, 2]), rows([3, 5, 8])


@pytest.mark.parametrize("wrap", [same, chain])
@pytest.mark.parametrize(
    ("function", "batch", "samples", "complaint"),
    [
        (double, 8, SAMPLES, None),
        (lambda x: x.sum(axis=1), ds.Batch(8, pad={"x": 0}), RAGGED, None),
        (lambda x: x - x.mean(), 8, SAMPLES, "sample 0 differs"),
        (lambda x: x[::-1], 8, SAMPLES, "differs"),
        (lambda x: x.cumsum(axis=0), 8, SAMPLES[:1], "differs"),
        (lambda x: x.mean(axis=1), ds.Batch(8, pad={"x": 0}), RAGGED, "sample 0 differs"),
        (lambda x: x[:2], 8, SAMPLES, "wrong number of rows"),
    ],
)
def test_assert_fusable(wrap, function, batch, samples, complaint):
    step = wrap(ds.op(function, batch=batch))
    if complaint is None:
        ds.testing.assert_fusable(step, *samples)
    else:
        with pytest.raises(AssertionError, match=complaint):
            ds.testing.assert_fusable(step, *samples)


def test_assert_fusable_tries_an_op_that_has_no_batch_yet():
    ds.testing.assert_fusable(ds.op(lambda x, y: x + y), (rows(1), rows(2)), (rows(3), rows(4)))
    with pytest.raises(AssertionError, match="differs"):
        ds.testing.assert_fusable(ds.op(lambda x: x / x.max()), *SAMPLES)


def test_a_traceback_leads_to_the_op_in_a_few_frames(make_step, call):
    with pytest.raises(Boom) as raised:
        call(make_step(explode), 1)
    frames = traceback.extract_tb(raised.tb)
    assert frames[-1].name == "explode"
    assert sum("dagserve/" in each.filename or "dagserve_ext/" in each.filename for each in frames) <= 4


def test_a_listener_hears_of_a_request_before_its_caller_and_cannot_fail_it(call):
    records = []
    stops = listen(explode), listen(records.append)
    pipeline = chain(double, ds.op(same, batch=4, name="fused"))
    try:
        assert call(pipeline, [1]) == [1, 1]
    finally:
        for stop in stops:
            stop()
    with pipeline:
        run_async(pipeline.acall([1]))
    (record,) = records
    assert [(event.name, [batch[1] for batch in event.batches]) for event in record.events] == [
        ("double", []),
        ("fused", [2]),
    ]
    assert all(record.began <= event.queued <= event.began <= event.ended <= record.ended for event in record.events)


@pytest.mark.parametrize("settings", [{"replicas": 1}, {"replicas": 4}, {"batch": 2}])
def test_serial_serves_a_step_that_is_both_a_node_and_called_by_an_op(settings):
    shared = ds.op(same, **settings)
    helper = ds.op(lambda x: shared(x))
    with ds.testing.serial():
        assert ds.pipeline(lambda x: (shared(x), helper(x)))([1, 2, 3]) == ([1, 2, 3],) * 2


def test_serial_waits_for_a_replica_that_another_thread_holds(hold):
    step = ds.op(lambda x: (hold(x), threading.get_ident())[1], replicas=1)
    first = hold.occupy(step, 1)

    def debug():
        with ds.testing.serial():
            return step(2) == threading.get_ident()

    assert hold.finish([in_thread(debug), first, step.submit(3)])[0] is True


def test_overriding_a_started_pipeline_keeps_its_ops_loaded():
    log = []
    with chain(as_class(increment, log)) as pipeline:
        with ds.testing.override(pipeline, double):
            assert pipeline(5) == 10
        assert pipeline(5) == 6
    assert log == ["built", "closed"]
