import contextvars
import dataclasses
import itertools
import signal
import threading

import attrs
import numpy as np
import pytest

import dagserve as ds
from dagserve.observe.answers import agree
from dagserve.observe.declared import declared
from dagserve.observe.tuning import bench, search, traffic
from dagserve.observe.tuning.variants import axes_of
from dagserve.runtime.deadline import Deadline
from tests.core.support import Boom, Hold, as_class, chain, double, explode, same
from tests.formats import builders
from tests.observe.support import AWKWARD, ESCAPED, UNPRINTABLE, Doubler, Page, hints

ROWS = [np.full((1, 2), value, np.float32) for value in range(4)]
UNASKED = dict.fromkeys(("batch", "replicas", "threads", "backend"))


@pytest.fixture
def simulated(monkeypatch):
    """In place of a clock: each step takes 10 ms and 0.1 ms a row, and more than 2 replicas get in each other's way."""

    def drive(step, samples, callers, seconds, end):
        def capacity(part):
            rows = min(declared(part)["batch"].limit, callers)
            return rows / (0.01 + 0.0001 * rows) * {1: 1, 2: 1.5}.get(declared(part).get("replicas", 1), 1.2)

        throughput = min(capacity(part) for part in step.stats().steps.values() if "batch" in declared(part))
        return traffic.Run(throughput, callers / throughput, callers / throughput, {0: step(*samples[0])})

    monkeypatch.setattr(bench, "drive", drive)


@pytest.fixture
def brief(monkeypatch):
    """Real runs, but so short that the budget never cuts the search."""
    monkeypatch.setattr(bench, "drive", lambda *args: traffic.drive(*args[:3], 0.005, args[4]))


def test_it_finds_the_best_settings(simulated):
    tuning = ds.tune(ds.op(as_class(double), name="x", batch=2), ROWS, callers=64, batch=[2, 16, 64], progress=False)
    assert tuning.settings == {"x": {"batch": ds.Batch(64), "replicas": 2}} and tuning.met
    assert tuning.code == "batch=64, replicas=2  # x" and tuning.code in str(tuning)


def test_it_finds_how_many_callers_the_bound_allows(simulated):
    tuning = ds.tune(ds.op(double, batch=8), ROWS, latency=0.05, batch=[], progress=False)
    assert 8 <= tuning.best.callers <= 37 and tuning.best.p99 <= 0.05
    assert "declared settings are the best" in str(tuning)


def test_it_says_when_nothing_meets_the_bound(simulated):
    tuning = ds.tune(ds.op(as_class(double), batch=8), ROWS, latency=0.001, progress=False)
    assert not tuning.met and tuning.best.p99 == min(trial.p99 for trial in tuning.trials)
    assert str(tuning).startswith("Nothing tried has a p99 within 1 ms")


def test_it_reaches_steps_at_any_depth_and_leaves_them_alone(simulated):
    deep = ds.op(double, name="deep", batch=2)
    trial = ds.Experiment({"a": ds.fallback(chain(deep.options(timeout=60)), same)})
    step = ds.pipeline(lambda x: ds.each(chain(same))([trial("key", x)[1]]))
    tuning = ds.tune(step, ROWS, callers=64, batch=[2, 64], progress=False)
    assert tuning.settings["deep"]["batch"] == ds.Batch(64)
    assert deep.stats()["deep"].calls == 0 and step(ROWS[1])[0].tolist() == [[2, 2]]


def test_the_rest_of_a_batch_is_kept_and_can_be_pasted(simulated):
    step = ds.op(double, batch=ds.Batch(2, pad={"x": 0}))
    tuning = ds.tune(step, ROWS, callers=64, batch=[64], progress=False)
    assert eval(f"dict({tuning.code}\n)") == {"batch": ds.Batch(64, pad={"x": 0}), "replicas": 1}


def test_names_stay_text(simulated):
    step = chain(*(ds.op(same, name=name, batch=2) for name in (AWKWARD[0], UNPRINTABLE)))
    tuning = ds.tune(step, ROWS, latency=1, callers=8, batch=[8], progress=False)
    assert [line.partition("  # ")[2] for line in tuning.code.splitlines()] == [AWKWARD[0], ESCAPED]
    assert "script" not in Page(tuning._repr_html_()).tags and "\x1b" not in str(tuning)
    assert len(hints(tuning.to_svg())) == len(tuning.trials) and AWKWARD[0] in " ".join(hints(tuning.to_svg()))


def test_a_function_is_never_fused_or_run_beside_itself_unasked():
    steps = {"plain": ds.op(same), "locked": ds.op(same, replicas=1), "fused": ds.op(same, batch=4)}
    assert [(axis.name, axis.argument) for axis in axes_of(steps, UNASKED)] == [("fused", "batch")]


def test_a_step_that_was_declared_again_is_the_one_tuned(simulated):
    embed = ds.op(double, name="embed", batch=4)
    step = chain(ds.pipeline(lambda x: embed(x)))
    step(ROWS[0])
    embed = ds.op(double, name="embed", batch=2)
    tuning = ds.tune(step, ROWS, callers=64, batch=[64], progress=False)
    assert tuning.settings["embed"]["batch"] == ds.Batch(64)
    step.close()


def test_a_remote_step_is_called_as_declared_but_without_its_cache(brief):
    with ds.serve({"double": (served := ds.op(double))}, port=0) as server:
        remote = ds.Remote(server.url, "double", batch=4, cache=8)
        tuning = ds.tune(chain(remote), ROWS[:1], callers=1, progress=False)
    assert tuning.settings == {} and served.stats()["double"].calls > 3


def test_trials_see_the_callers_context(brief):
    factor = contextvars.ContextVar("factor")
    factor.set(2)
    assert ds.tune(ds.op(lambda x: x * factor.get()), ROWS, callers=2, progress=False).best.throughput > 0


def test_a_real_model_is_tried_with_each_setting_and_a_progress_bar(brief, tmp_path, capsys):
    model = ds.Model(builders.dense_onnx(tmp_path / "dense.onnx"))
    samples = list(np.random.default_rng(0).normal(size=(4, 1, 16)).astype(np.float32))
    tuning = ds.tune(model, samples, callers=4, batch=[8], replicas=[2], backend=["nonesuch"])
    tried = {argument for trial in tuning.trials for argument in trial.settings.get("dense", ())}
    assert tried == {"batch", "replicas", "threads"} and "there is no backend 'nonesuch'" in " ".join(tuning.notes)
    assert all(trial.throughput > 0 and trial.p50 <= trial.p99 for trial in tuning.trials)
    builders.assert_close(model.replace(**tuning.settings["dense"])(samples[0]), builders.dense_answer(samples[0]))
    assert "tuning dense" in capsys.readouterr().err


def test_the_backends_are_those_that_the_format_converts_to():
    def backends(source, **load):
        return [axis.values for axis in axes_of({"m": ds.Model(source, **load)}, UNASKED) if axis.argument == "backend"]

    assert backends("saved") == [("onnxruntime", "litert")] and backends("m.tflite") == [("onnxruntime",)]
    assert backends("m.onnx") == backends("sealed", key=ds.generate_key()) == []


def test_settings_that_change_the_answers_are_left_out(brief):
    class Centred(Doubler):
        def predict(self, x):
            return [x - x.mean(axis=0)]

    model = ds.Model("centred", backend=Centred)
    tuning = ds.tune(model, ROWS, callers=4, batch=[ds.Batch(4, wait=0.2)], replicas=[], progress=False)
    assert tuning.best.settings == {} and "differs from that of the declared step" in tuning.notes[0]


def test_limits_that_no_batch_reaches_are_not_tried(brief):
    def settings_tried(rows):
        tuning = ds.tune(ds.op(double, batch=8), ROWS, callers=2, batch=[rows], progress=False)
        return len({str(trial.settings) for trial in tuning.trials})

    assert (settings_tried(1), settings_tried(128)) == (2, 1)


def test_a_machine_that_slows_down_does_not_hide_a_gain(simulated, monkeypatch):
    steady, runs = bench.drive, itertools.count()

    def slowing(*args):
        run = steady(*args)
        return attrs.evolve(run, throughput=run.throughput / (1 if next(runs) < 1 else 3))

    monkeypatch.setattr(bench, "drive", slowing)
    tuning = ds.tune(ds.op(as_class(double), name="x", batch=64), ROWS, callers=64, batch=[], progress=False)
    assert tuning.settings["x"]["replicas"] == 2


def test_answers_that_never_repeat_are_not_checked(brief):
    step = ds.op(lambda x, count=itertools.count(): next(count), replicas=2)  # noqa: B008
    assert "not checked" in ds.tune(step, [1], callers=2, progress=False).notes[0]


def test_a_spent_budget_still_measures_the_declared_step(simulated, monkeypatch):
    monkeypatch.setattr(search.Search, "_time_to_explore", lambda self: 0)
    tuning = ds.tune(ds.op(double, batch=2), ROWS, progress=False)
    assert [trial.settings for trial in tuning.trials] == [{}] and "budget ran out" in tuning.notes[0]


def test_an_error_of_the_declared_step_reaches_the_caller_and_closes_the_copies():
    log = []
    with pytest.raises(Boom):
        ds.tune(ds.op(as_class(explode, log)), [(1, 2)], progress=False)
    assert log == ["built", "closed"]


def test_an_interrupt_ends_the_callers_and_closes_the_copies():
    log, calls = [], itertools.count()

    def interrupting(x):
        if next(calls) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return x

    with pytest.raises(KeyboardInterrupt):
        ds.tune(ds.op(as_class(interrupting, log)), [1], callers=4, progress=False)
    assert log.count("built") == log.count("closed") > 0


def test_a_stuck_call_ends_the_run(monkeypatch):
    monkeypatch.setattr(traffic, "PATIENCE", 0.01)
    hold = Hold()
    with pytest.raises(TimeoutError, match="still running"):
        traffic.drive(ds.op(hold), [(1,)], 2, 0, Deadline.after(0))
    hold.release()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"step": same}, "an op, a model or a pipeline"),
        ({"samples": []}, "at least one sample"),
        ({"samples": np.ones((4, 2))}, "one item for each call"),
        ({"latency": 0}, "latency"),
        ({"budget": float("nan")}, "budget"),
        ({"callers": 0}, "callers"),
        ({"batch": 8}, r"as in \[8\]"),
        ({"replicas": [0]}, "replicas"),
    ],
)
def test_mistakes_are_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ds.tune(**{"step": ds.op(same, batch=2), "samples": ROWS} | arguments)


def test_answers_agree_up_to_rounding():
    box = dataclasses.make_dataclass("Box", ["corners"])

    def answer(value, label="a"):
        return {"boxes": [box(np.array([value, 100, np.nan]))], "label": np.array([label], object)}

    assert agree(answer(1.001), answer(1))
    assert not agree(answer(2), answer(1)) and not agree(answer(1, "b"), answer(1))
    assert not agree(np.ones(2), np.ones((1, 2))) and not agree(np.array([10000]), np.array([10001]))
