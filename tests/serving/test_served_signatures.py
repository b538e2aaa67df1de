import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dagserve as ds
from dagserve_ext import tf_session
from tests.checkout import CORPUS
from tests.live.support import adder
from tests.models.builders import new_session, tf, v1
from tests.serving.calling import ask, refusal, serving, values

COLUMN = tf.TensorSpec([None, 1], name="x")


def save(folder, functions, weight=2.0):
    """`functions` maps each signature to a function of the weight and `x`, with a spec if `x` is not a column."""
    module = tf.Module()
    module.weight = tf.Variable(weight)

    def concrete(function, spec=COLUMN):
        return tf.function(lambda x: {"y": function(module.weight, x)}).get_concrete_function(spec)

    signatures = {name: concrete(*(each if isinstance(each, tuple) else [each])) for name, each in functions.items()}
    tf.saved_model.save(module, str(folder), signatures=signatures)
    return folder


def times(weight, x):
    return x * weight


def plus(weight, x):
    return x + weight


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    functions = {
        "serving_default": times,
        "plus": plus,
        "total": lambda _, x: tf.reduce_sum(x),
        "distinct": (lambda _, x: tf.unique(x).y, tf.TensorSpec([None], name="x")),
        "softmax": (lambda _, x: tf.nn.softmax(x), tf.TensorSpec([None, 2], name="x")),
        "pick": (lambda _, x: tf.gather([5, 6], x), tf.TensorSpec([None], tf.int32, name="x")),
        "python": lambda _, x: tf.numpy_function(abs, [x], tf.float32),
        "grow": lambda weight, x: weight.assign_add(tf.reduce_sum(x)) + 0 * x,
    }
    return save(tmp_path_factory.mktemp("several"), functions)


@pytest.fixture
def sessions(monkeypatch):
    """One item for each session that has been opened."""
    opened, real = [], tf_session.Session
    monkeypatch.setattr(tf_session, "Session", lambda *arguments: opened.append(1) or real(*arguments))
    return opened


def test_signatures_share_one_session_and_its_weights(several, sessions):
    model = ds.Model(several, replicas=2, cache=4)
    with serving(model) as served:
        assert list(served.signatures()) == ["serving_default", "distinct", "grow", "pick", "plus", "softmax", "total"]
        assert (served.platform, served.versions) == ("tensorflow_savedmodel", [1])
        assert values(served.endpoint(signature="plus"), x=[[1.0]]) == {"y": [[3.0]]}
        grow = served.endpoint(signature="grow")
        assert [values(grow, x=[[1.0]]) for _ in range(2)] == [{"y": [[3.0]]}, {"y": [[4.0]]}]
        assert values(served.endpoint(), x=[[2.0]]) == {"y": [[8.0]]}
        assert model([[3.0]]).tolist() == [[12.0]]
        assert model.stats()[model.name].calls == 5
    assert len(sessions) == 1


def test_the_chosen_signature_is_first_and_the_default(several):
    with serving(ds.Model(several, signature="plus").options(timeout=30)) as served:
        assert next(iter(served.signatures())) == served.endpoint().signature == "plus"
        assert served.endpoint().tensor_names["inputs", "x"] == "plus_x:0"
        assert values(served.endpoint(signature="serving_default"), x=[[3.0]]) == {"y": [[6.0]]}


def test_a_signature_that_cannot_run_fails_alone(several):
    with serving(ds.Model(several)) as served:
        status, message = refusal(served.endpoint, signature="python")
        assert status == 400 and "runs Python code" in message
        assert "'plus'" in refusal(served.endpoint, signature="minus")[1]
        status, message = refusal(ask, served.endpoint(signature="pick"), x=[2])
        assert status == 400 and "is not in [0, 2)" in message


@pytest.mark.parametrize("own", ["serving_default", "zeta"])
def test_a_signature_whose_weights_are_missing_fails_alone(tmp_path, own):
    with new_session() as session:
        x = v1.placeholder(tf.float32, [None])
        kept, lost = v1.Variable(2.0, name="kept"), v1.Variable(3.0, name="lost")
        outputs = {own: x * kept, "lost": x * lost, "plus": x + kept}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signatures = {name: v1.saved_model.predict_signature_def({"x": x}, {"y": y}) for name, y in outputs.items()}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
        v1.train.Saver([kept]).save(session, str(tmp_path / "model/variables/variables"), write_meta_graph=False)
    with serving(ds.Model(tmp_path / "model")) as served:
        assert values(served.endpoint(signature=own), x=[4.0]) == {"y": [8.0]}
        assert values(served.endpoint(signature="plus"), x=[4.0]) == {"y": [6.0]}
        assert "lost not found in checkpoint" in refusal(served.endpoint, signature="lost")[1]


@pytest.mark.skipif(not CORPUS.exists(), reason="needs the shared corpus")
@pytest.mark.parametrize("name", ["half_plus_two_tf1", "half_plus_two_tf2"])
def test_one_signature_may_feed_what_another_computes(name):
    example = tf.train.Example(features={"feature": {"x": {"float_list": {"value": [4.0]}}}}).SerializeToString()
    with serving(ds.Model(CORPUS / "models" / name, batch=8)) as served:
        assert values(served.endpoint(), False, x=[1.0, 2.0, 5.0]) == {"y": [2.5, 3.0, 4.5]}
        regress = served.endpoint(signature="regress_x_to_y")
        assert values(regress, inputs=np.array([example], object)) == {"outputs": [[4.0]]}
        assert regress.method == "tensorflow/serving/" + ("regress" if name.endswith("tf1") else "predict")


def test_a_file_with_no_default_is_served_by_name(tmp_path):
    model = ds.Model(save(tmp_path / "1", {"plus": plus, "times": times}).parent)
    with serving(model) as served:
        assert values(served.endpoint(signature="times"), x=[[3.0]]) == {"y": [[6.0]]}
        assert refusal(served.endpoint) == (400, "'m' has no signature 'serving_default'; it has ['plus', 'times']")
        with pytest.raises(ds.ModelError, match="pass signature="):
            model([[3.0]])
        in_flight = served.endpoint(signature="plus")
        save(tmp_path / "2", {"a": (plus, tf.TensorSpec([], name="x")), "times": times}, weight=5.0)
        assert model.reload()
        assert values(served.endpoint(signature="times"), x=[[3.0]]) == {"y": [[15.0]]}
        assert served.endpoint(signature="a").inputs["x"].shape == ()
        assert refusal(ask, in_flight, x=[[3.0]])[0] == 404


def test_a_model_that_was_running_gains_its_other_signatures(several):
    with ds.Model(several) as model, serving(model) as served:
        assert values(served.endpoint(signature="plus"), x=[[1.0]]) == {"y": [[3.0]]}


def test_serving_never_resets_a_running_models_state(several, caplog):
    with ds.Model(several, signature="grow") as model:
        model([[1.0]])
        with serving(model) as served:
            assert values(served.endpoint(), x=[[1.0]]) == {"y": [[4.0]]}
            assert refusal(served.endpoint, signature="plus")[0] == 400
    assert "would lose its state" in caplog.text


def test_no_request_reads_a_file(several, tmp_path):
    with serving(ds.Model(shutil.copytree(several, tmp_path / "model"))) as served:
        shutil.rmtree(tmp_path / "model")
        assert values(served.endpoint(signature="plus"), x=[[1.0]]) == {"y": [[3.0]]}


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def test_signatures_and_unchecked_calls_fuse(several):
    model = ds.Model(several, batch=ds.Batch(2, wait=30))
    with serving(model) as served:
        own, other = served.endpoint(), served.endpoint(signature="plus")
        assert together(
            lambda: values(own, False, x=[[1.0]]),
            lambda: model([[2.0]]).tolist(),
            lambda: values(own, False, x=[3.0]),
            lambda: values(own, False, x=[4.0]),
            lambda: values(other, x=[[5.0]]),
            lambda: values(other, x=[[6.0]]),
        ) == [{"y": [[2.0]]}, [[4.0]], {"y": [6.0]}, {"y": [8.0]}, {"y": [[7.0]]}, {"y": [[8.0]]}]
        assert model.stats()[model.name].batch_sizes == {2: 3}


def test_what_has_no_rows_runs_alone(several):
    with serving(ds.Model(several, batch=ds.Batch(4, wait=30))) as served:
        assert values(served.endpoint(signature="total"), x=[[1.0], [2.0]]) == {"y": 3.0}
        assert values(served.endpoint(signature="distinct"), x=[1.0, 1.0, 2.0, 2.0]) == {"y": [1.0, 2.0]}
        assert values(served.endpoint(), False, x=3.0) == {"y": 6.0}
        softmax = served.endpoint(signature="softmax")
        assert together(*[lambda: values(softmax, False, x=[1.0, 1.0])] * 2) == [{"y": [0.5, 0.5]}] * 2


def test_only_tensorflow_is_left_to_judge_shapes(several, tmp_path):
    with serving(ds.Model(several)) as served:
        assert values(served.endpoint(), False, x=[1.0, 2.0]) == {"y": [2.0, 4.0]}
        assert "expects float32 of shape (None, 1)" in refusal(ask, served.endpoint(), x=[1.0, 2.0])[1]
        assert "missing input 'x'" in refusal(ask, served.endpoint(), False, z=[1.0])[1]
        assert "cast would change" in refusal(ask, served.endpoint(signature="pick"), False, x=[[0.5]])[1]
    with serving(ds.Model(adder(tmp_path, 1))) as served:
        assert served.platform == "onnxruntime_onnx"
        assert "expects float32 of shape (None, 2)" in refusal(ask, served.endpoint(), False, x=[1.0, 2.0])[1]


def test_a_new_version_must_answer_recent_calls_to_any_signature(tmp_path):
    model = ds.Model(save(tmp_path / "1", {"serving_default": times, "plus": plus}).parent)
    with serving(model) as served:
        ask(served.endpoint(signature="plus"), False, x=[1.0])
        save(tmp_path / "2", {"serving_default": times, "plus": lambda _, x: tf.debugging.check_numerics(x / 0, "")})
        with pytest.raises(ds.ModelError, match="fails on a recent call"):
            model.reload()
        save(tmp_path / "3", {"serving_default": times, "plus": plus}, weight=7.0)
        assert model.reload()
        answer = ask(served.endpoint(signature="plus"), x=[[1.0]])
        assert (answer.version, answer.outputs["y"].tolist()) == (3, [[8.0]])
