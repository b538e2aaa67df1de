"""`ds.Model` as a step: loading, sharing, fusing and replicas."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dagserve as ds
from dagserve.backends.tensorflow.predictor import TensorFlowPredictor
from tests.checkout import CORPUS
from tests.core.support import (
    FOREVER,
    PATIENCE,
    WAYS,
    assert_same,
    chain,
    eventually,
    meeting,
    only_stats,
    outcomes,
    results,
    rows,
    run_python,
    same,
)
from tests.models.builders import DENSE_ANSWER, ROWS, frozen, graph_saved_as, tf, v1


@pytest.fixture
def engines(monkeypatch):
    """The loading and closing of the engines underneath, in order."""
    events, load = [], TensorFlowPredictor.from_file

    def noted_load(*args):
        engine = load(*args)
        close = engine.close
        engine.close = lambda: events.append("closed") or close()
        events.append("loaded")
        return engine

    monkeypatch.setattr(TensorFlowPredictor, "from_file", noted_load)
    return events


def graph(folder, build, **inputs):
    """A frozen graph with inputs of the given (dtype, shape), and the outputs that `build` names."""
    with graph_saved_as(folder / "graph.pb"):
        for name, output in build(*[v1.placeholder(*spec, name=name) for name, spec in inputs.items()]).items():
            tf.identity(output, name=name)
    return folder / "graph.pb"


def fused(source, calls, batch=None, **load):
    """The outcome of each call when all are queued before any runs, and the sizes of the batches."""
    with ds.Model(source, batch=ds.Batch(64, wait=FOREVER, **batch or {}), **load) as model:
        futures = [model.submit(call) for call in calls]
    return outcomes(futures), only_stats(model).batch_sizes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("settings", [{}, {"batch": 2}, {"replicas": 2, "retries": 1}, {"pool": ds.Pool(1)}], ids=str)
def test_a_model_answers_in_every_way_alone_and_as_a_node(dense, way, settings):
    model = ds.Model(dense, **settings)
    assert_same([WAYS[way](step, ROWS) for step in (model, chain(same, model))], [DENSE_ANSWER] * 2)


@pytest.mark.parametrize("batch", [None, 8])
def test_arguments_go_by_name_position_or_dict_and_are_cast(dense, batch):
    model = ds.Model(dense, batch=batch)
    wired = ds.pipeline(lambda x: [model(x), model(x=x), model({"x": x})])
    answers = [model(ROWS.tolist()), model(x=ROWS.astype(float)), model({"x": ROWS.astype(int)}), *wired(ROWS)]
    assert_same(answers, [DENSE_ANSWER] * 6)


def test_a_wrong_input_name_in_a_body_is_a_graph_error(dense):
    with pytest.raises(ds.GraphError, match=r"inputs are \['x'\]"):
        ds.pipeline(lambda x: ds.Model(dense)(image=x)).start()


def test_a_model_loads_at_its_start_and_a_failed_start_can_be_repeated(dense, tmp_path):
    step = chain(ds.Model(tmp_path / "late"))
    with pytest.raises(ds.ModelError, match="late"):
        step.start()
    shutil.copytree(dense, tmp_path / "late")
    assert_same(step(ROWS), DENSE_ANSWER)


def test_a_model_describes_itself_with_one_load(dense, engines):
    with ds.Model(dense, name="dense") as model:
        assert dict(model.inputs) == {"x": ds.TensorSpec(np.float32, (None, 4))}
        assert dict(model.outputs) == {"y": ds.TensorSpec(np.float32, (None, 2))}
        assert (list(model.stats()), type(dict(model.metadata))) == (["dense"], dict)
    assert engines == ["loaded", "closed"]


def test_a_shared_model_loads_once_and_is_released_by_its_last_user(dense, engines):
    model = ds.Model(dense)
    first, second = ds.pipeline(lambda x: (model(x), model(x))), chain(ds.each(model))
    assert engines == []
    with second:
        with first:
            assert_same(first(ROWS), (DENSE_ANSWER,) * 2)
        assert_same(second([ROWS]), [DENSE_ANSWER])
        assert engines == ["loaded"]
    assert engines == ["loaded", "closed"]
    assert_same(model(ROWS), DENSE_ANSWER)


def test_a_dropped_model_is_released(dense, engines):
    chain(ds.Model(dense, batch=4)).submit(ROWS).result(PATIENCE)
    eventually(lambda: engines == ["loaded", "closed"], collect=True)


def test_replicas_are_separate_engines_that_run_at_once(dense, monkeypatch):
    meet, predict, used = meeting(3), TensorFlowPredictor.predict, set()
    monkeypatch.delattr(TensorFlowPredictor, "_compiled_predict")  # So that calls pass through `predict`.
    monkeypatch.setattr(TensorFlowPredictor, "predict", lambda self, x: used.add(id(self)) or predict(self, meet(x)))
    assert_same(list(ds.Model(dense, replicas=3).map([ROWS] * 6)), [DENSE_ANSWER] * 6)
    assert len(used) == 3


def test_a_model_runs_on_an_executor(dense):
    with ThreadPoolExecutor(1) as threads, ds.Model(dense, pool=threads, batch=2) as model:
        assert_same(model(ROWS), DENSE_ANSWER)


def test_calls_fuse_after_casting_and_get_memory_of_their_own(dense):
    answers, sizes = fused(dense, [ROWS[:1].tolist(), ROWS[1:].astype(float), {"x": ROWS}])
    assert_same(answers, [DENSE_ANSWER[:1], DENSE_ANSWER[1:], DENSE_ANSWER])
    assert sizes == {6: 1}
    assert all(answer.flags.owndata and answer.flags.writeable for answer in answers)


@pytest.mark.parametrize("batch", [None, 8])
def test_a_result_shares_no_memory_with_its_input_or_a_later_result(tmp_path, batch):
    model, mine = ds.Model(frozen(tmp_path, same, shape=[None]), batch=batch), np.zeros(4096, np.float32)
    for start in range(16):  # An engine borrows only inputs that happen to be aligned.
        first, second = model(mine[start : start + 4]), model(mine[start : start + 4])
        assert not np.shares_memory(first, mine)
        assert not np.shares_memory(first, second)


def test_one_model_fuses_across_pipelines(dense):
    model = ds.Model(dense, batch=ds.Batch(3, wait=FOREVER))
    futures = [step.submit(row[None]) for step, row in zip((model, chain(model), chain(model)), ROWS, strict=True)]
    assert_same(np.concatenate(results(futures)), DENSE_ANSWER)


def test_a_bad_input_fails_alone(dense):
    answers, sizes = fused(dense, [ROWS, ROWS[:, :3], {"z": ROWS}, ROWS])
    assert_same(answers, [DENSE_ANSWER, ds.InputError, ds.InputError, DENSE_ANSWER])
    assert sizes == {6: 1}


def test_a_row_that_the_engine_refuses_fails_only_its_own_call(tmp_path):
    source = frozen(tmp_path, lambda x: tf.debugging.check_numerics(x, "bad row"), shape=[None])
    (first, error, last), _ = fused(source, [rows(1), rows(np.nan), rows(3)])
    assert_same([first, last], [rows(1), rows(3)])
    assert issubclass(error, ds.Error)


@pytest.mark.parametrize("batch", [None, 8, ds.Batch(8, sizes=[4, 8], wait=FOREVER)], ids=repr)
def test_zero_rows_give_empty_outputs_though_the_engine_cannot_run_them(tmp_path, batch):
    source = frozen(tmp_path, lambda x: tf.cast(x[:, :2] + x[0, 0], tf.int64), shape=[None, 3])
    assert_same(ds.Model(source, batch=batch)(np.empty((0, 3))), np.empty((0, 2), np.int64))


def test_a_scalar_input_is_a_setting(tmp_path):
    source = graph(tmp_path, lambda x, k: {"y": x * k}, x=(tf.float32, [None]), k=(tf.float32, []))
    answers, sizes = fused(source, [{"x": rows(x), "k": k} for x, k in [(1, 2), (2, 3), (3, 2.0)]])
    assert_same(answers, [rows(2), rows(6), rows(6)])
    assert sizes == {2: 1, 1: 1}


def test_shared_inputs_and_outputs_go_whole(tmp_path):
    specs = {"x": (tf.float32, [None]), "table": (tf.float32, [2])}
    source = graph(tmp_path, lambda x, table: {"y": x + table[1], "anchors": -table}, **specs)
    answers, sizes = fused(
        source, [{"x": rows(x), "table": rows(0, 10)} for x in (1, 2)], {"shared": ["table", "anchors"]}
    )
    for x, answer in zip((11, 12), answers, strict=True):
        assert_same([answer["y"], answer["anchors"]], [rows(x), rows(0, -10)])
    assert sizes == {2: 1}


def test_an_output_that_is_not_rows_is_named(tmp_path):
    source = graph(tmp_path, lambda x: {"y": -x, "total": tf.reduce_sum(x)}, x=(tf.float32, [None]))
    with pytest.raises(ds.BatchError, match="total"):
        ds.Model(source, batch=8)(rows(1, 2))


def test_a_lone_output_that_is_not_rows_is_named(tmp_path):
    source = graph(tmp_path, lambda x: {"first_only": x[:1]}, x=(tf.float32, [None]))
    with pytest.raises(ds.BatchError, match="first_only"):
        ds.Model(source, batch=8)(rows(1, 2))


@pytest.mark.parametrize(("batch", "expected"), [({}, {1: 2}), ({"pad": {"x": 0}}, {2: 1})], ids=["strict", "padded"])
def test_other_lengths_fuse_only_with_pad(tmp_path, batch, expected):
    source = frozen(tmp_path, lambda x: tf.reduce_sum(x, 1), shape=[None, None])
    answers, sizes = fused(source, [[[1]], [[1, 2, 3]]], batch)
    assert_same(answers, [rows(1), rows(6)])
    assert sizes == expected


def test_strings_are_padded_and_fused(tmp_path):
    source = frozen(tmp_path, lambda x: tf.strings.reduce_join(x, 1), tf.string, [None, None])
    answers, sizes = fused(source, [[["a"]], [["bc", "d"]]], {"pad": {"x": "_"}})
    assert ([answer.tolist() for answer in answers], sizes) == ([[b"a_"], [b"bcd"]], {2: 1})


def test_the_engine_sees_only_permitted_sizes(tmp_path):
    source = frozen(tmp_path, lambda x: x * 0 + tf.cast(tf.size(x), tf.float32), shape=[None])
    assert_same(fused(source, [rows(1), rows(2, 3)], {"sizes": [2, 8]})[0], [rows(8), rows(8, 8)])


@pytest.mark.parametrize("count", [0, 1, 4, 9])
def test_a_model_saved_for_one_batch_size_takes_any_number_of_rows(tmp_path, count):
    x = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    assert_same(ds.Model(frozen(tmp_path, tf.negative, shape=[4, 2]), batch=64)(x), -x)


def test_without_batch_a_fixed_size_stays_fixed(tmp_path):
    with pytest.raises(ds.InputError):
        ds.Model(frozen(tmp_path, tf.negative, shape=[4, 2]))(np.ones((3, 2)))


@pytest.mark.parametrize("batch", [ds.Batch(8, pad={"typo": 0}), ds.Batch(8, shared="typo")], ids=["pad", "shared"])
def test_an_unknown_name_in_batch_is_refused_and_the_model_released(dense, engines, batch):
    with pytest.raises(ds.ModelError, match=r"typo.*\['x'\]"):
        ds.Model(dense, batch=batch).start()
    assert engines == ["loaded", "closed"]


@pytest.mark.parametrize("started", [False, True])
def test_in_a_forked_child_a_model_works_or_names_the_fork(dense, started):
    source = f"""
import os, signal, sys
import dagserve as ds
model = ds.Model(sys.argv[1], batch=4)
if {started}:
    model([[1, 0, 0, 0]])
if child := os.fork():
    print(os.waitpid(child, 0)[1], model.submit([[1, 0, 0, 0]]).result().sum())
else:
    signal.alarm({2 * PATIENCE})
    try:
        print(model([[1, 0, 0, 0]]).sum())
    except ds.Error as error:
        print("refused" if {started} and "fork" in str(error) else error)
"""
    printed = run_python("-W", "ignore", "-c", source, str(dense), quiet=False).split()
    assert printed in (["3.0", "0", "3.0"], ["refused", "0", "3.0"])


BATCHABLE = {
    case["name"]: case
    for case in (json.loads((CORPUS / "manifest.json").read_text()) if CORPUS.is_dir() else [])
    if case["batchable"] and case["format"].startswith(("checkpoint", "graphdef", "frozen_graph", "saved_model"))
}


@pytest.mark.parametrize("name", BATCHABLE)
def test_a_corpus_model_gives_its_recorded_answer_when_fused(name):
    from tests.models.test_corpus import recorded

    case = BATCHABLE[name]
    inputs, expected = recorded(case, "in"), recorded(case, "out")
    load = {key: CORPUS / value if key == "checkpoint" else value for key, value in case["load"].items()}
    parts = [slice(None, 1), slice(None), slice(0), slice(-1, None)]
    calls = [{key: array[part] for key, array in inputs.items()} for part in parts]
    answers, sizes = fused(CORPUS / case["path"], calls, **load)
    assert sum(sizes.values()) == 1
    for part, answer in zip(parts, answers, strict=True):
        for key, want in expected.items():
            got = answer[key] if isinstance(answer, dict) else answer
            if want.dtype.kind == "S":
                assert got.tolist() == want[part].tolist()
            else:
                np.testing.assert_allclose(got, want[part], rtol=0, atol=case["atol"], strict=True)
