import os

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from google.protobuf import text_format

import dagserve as ds
from dagserve.backends.converters.isolation import isolated
from dagserve.models.conversion import checked
from tests.formats import builders
from tests.formats.builders import assert_close, dense_answer
from tests.formats.support import answer

pytestmark = pytest.mark.usefixtures("conversions")


def graph_def_in(path):
    if path.suffix == ".pbtxt":
        return text_format.Parse(path.read_text(), tf.compat.v1.GraphDef())
    return tf.compat.v1.GraphDef.FromString(path.read_bytes())


def run_without_dagserve(path, x):
    if path.suffix == ".onnx":
        onnx.checker.check_model(path)
        return onnxruntime.InferenceSession(path).run(["y"], {"x": x})[0]
    if path.suffix == ".tflite":
        return Interpreter(model_path=str(path)).get_signature_runner("serving_default")(x=x)["y"]
    if path.is_dir():
        return tf.saved_model.load(str(path)).signatures["serving_default"](x=tf.constant(x))["y"]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def_in(path), name="")
        return session.run("y:0", {"x:0": x})


@pytest.fixture(scope="module")
def sources(tmp_path_factory, dense):
    folder = tmp_path_factory.mktemp("sources")
    prefix = builders.checkpoint(folder)
    network = keras.Sequential([keras.Input((16,), name="x"), keras.layers.Dense(256, "relu", False, name="y")])
    network.set_weights([builders.WEIGHTS])
    network.save(folder / "m.keras")
    return {
        "SavedModel": (dense, {}),
        "checkpoint": (prefix, {"outputs": "y"}),
        "GraphDef": (folder / "graph.pb", {"outputs": "y:0", "checkpoint": prefix}),
        "Keras": (folder / "m.keras", {}),
        "live": (network, {}),
    }


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt", ".onnx", ".tflite", ""])
@pytest.mark.parametrize("kind", ["SavedModel", "checkpoint", "GraphDef", "Keras", "live"])
def test_each_result_opens_in_its_own_engine(tmp_path, sources, rows, kind, suffix):
    source, load = sources[kind]
    target = tmp_path / "new folder" / f"é{suffix}"
    result = ds.convert(source, target, **load)
    assert (result.target, result.checked_on) == (target, "2 made-up samples")
    assert result.difference < 1e-4
    assert os.listdir(tmp_path) + os.listdir(target.parent) == ["new folder", target.name]
    assert_close(run_without_dagserve(target, rows), dense_answer(rows))
    assert_close(answer(target, {"x": rows}), dense_answer(rows))


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.6), ("int8", 0.6)])
def test_lower_precision_is_smaller_and_reports_its_true_difference(tmp_path, dense, rows, suffix, precision, share):
    target = tmp_path / f"m{suffix}"
    result = ds.convert(dense, target, precision=precision, samples=[{"x": rows[:2]}, {"x": rows[2:]}])
    assert target.stat().st_size < share * builders.WEIGHTS.nbytes
    actual = np.abs(run_without_dagserve(target, rows) - dense_answer(rows)).max()
    assert 1e-4 < result.difference == pytest.approx(actual, rel=0.01)
    with pytest.raises(ds.ModelError, match="'y' differs from the source's by"):
        ds.convert(dense, tmp_path / f"strict{suffix}", precision=precision, samples={"x": rows}, tolerance=1e-5)
    assert os.listdir(tmp_path) == [target.name]


def test_onnx_and_tflite_as_sources(tmp_path, dense, rows):
    source = builders.dense_onnx(tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    ds.convert(source, tmp_path / "half.onnx", precision="fp16")
    (tmp_path / "weights").unlink()
    assert_close(run_without_dagserve(tmp_path / "half.onnx", rows), dense_answer(rows), atol=0.05)
    ds.convert(dense, tmp_path / "m.tflite")
    ds.convert(tmp_path / "m.tflite", tmp_path / "back.onnx")
    assert_close(run_without_dagserve(tmp_path / "back.onnx", rows), dense_answer(rows))


def test_binary_to_text_and_back_keeps_every_node(tmp_path, sources):
    original = sources["GraphDef"][0]
    ds.convert(original, tmp_path / "graph.PBTXT")
    text = (tmp_path / "graph.PBTXT").read_bytes()
    (tmp_path / "crlf.pbtxt").write_bytes(text.replace(b"\n", b"\r\n"))
    assert ds.convert(tmp_path / "crlf.pbtxt", tmp_path / "graph.pb").difference == 0
    assert graph_def_in(tmp_path / "graph.pb") == graph_def_in(original)


def test_freezing_keeps_the_names_of_a_signature(tmp_path):
    scale = tf.Variable(2.0, name="first")

    def function(x, unused):
        first, second = tf.split(x * scale, 2, axis=1)
        return {"first": first, "both": first + second, "x": x, "odd name": second}

    specs = tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int32)
    source = builders.saved_model(tmp_path / "model", function, *specs, scale=scale)
    for suffix in (".pb", ".onnx"):
        result = ds.convert(source, tmp_path / f"m{suffix}")
        assert result.outputs == {"first": "first", "both": "both", "x": "x_", "odd name": "odd_name"}
        assert "odd name is now called odd_name" in str(result)
    outputs = answer(tmp_path / "m.onnx", {"x": [[1, 10]], "unused": [0]})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "first": [[2]],
        "both": [[22]],
        "x_": [[1, 10]],
        "odd_name": [[20]],
    }


def test_a_recurrent_model(tmp_path):
    network = keras.Sequential([keras.Input((5,), dtype="int32", name="x"), keras.layers.Embedding(9, 3)])
    network.add(keras.layers.LSTM(2, name="y"))
    ids = np.arange(10, dtype=np.int32).reshape(2, 5) % 9
    for name in ("m.pb", "m.onnx"):
        ds.convert(network, tmp_path / name)
        assert_close(run_without_dagserve(tmp_path / name, ids), network(ids))
    with pytest.raises(ds.ModelError, match=r"TensorListReserve.*shapes="):
        ds.convert(network, tmp_path / "m.tflite")
    ds.convert(network, tmp_path / "m.tflite", shapes={"x": (1, 5)})
    assert_close(answer(tmp_path / "m.tflite", ids, batch=2), network(ids))


def test_a_lookup_table_survives_only_in_a_saved_model(tmp_path):
    source = builders.table_saved_model(tmp_path / "model")
    with pytest.raises(ds.ModelError, match="lookup table HashTableV2"):
        ds.convert(source, tmp_path / "m.pb")
    ds.convert(source, tmp_path / "copy")
    assert answer(tmp_path / "copy", ["dog", "eel"]).tolist() == [2, -1]


@pytest.mark.parametrize(
    ("function", "suffix", "message"),
    [
        (lambda x, total: tf.linalg.det(tf.linalg.cholesky(tf.eye(2) * (x + 2))), ".onnx", "cannot express Cholesky"),
        (lambda x, total: tf.linalg.det(tf.eye(2) * x), ".tflite", "cannot express MatrixDeterminant"),
        (lambda x, total: total.assign_add(x), ".pb", "AssignAddVariableOp"),
        (lambda x, total: x + tf.random.uniform([2]), ".onnx", "differs from the source"),
        (lambda x, total: (tf.io.write_file("note", "text"), x)[1], ".pb", "WriteFile.*trusted=True"),
        (lambda x, total: tf.gather(x, [70]) + tf.gather(x, tf.cast(x * 0 + 70, tf.int32)), ".pb", "pass samples="),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, function, suffix, message):
    total = tf.Variable([0.0, 0.0])
    source = builders.saved_model(tmp_path / "model", lambda x: function(x, total), tf.TensorSpec([2]), total=total)
    with pytest.raises(ds.ModelError, match=message):
        ds.convert(source, tmp_path / "out" / f"m{suffix}")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("m.h5", {}, r"suffix must be one of \.pb"),
        ("m.onnx", {"precision": "int8"}, "needs samples="),
        ("m.pb", {"precision": "fp16"}, "applies only to ONNX"),
        ("m.pb", {"samples": {"z": [1]}}, "unknown input 'z'"),
        ("m.pb", {"shapes": {"z": [1]}}, r"shapes= names \['z'\]"),
    ],
)
def test_mistakes_in_the_arguments(tmp_path, dense, target, options, message):
    with pytest.raises(ds.ModelError, match=message):
        ds.convert(dense, tmp_path / target, **options)
    assert not os.listdir(tmp_path)


def test_a_file_is_replaced_only_when_asked_and_only_by_a_good_one(tmp_path, dense, rows):
    target = tmp_path / "m.onnx"
    target.write_text("mine")
    with pytest.raises(ds.ModelError, match="overwrite=True"):
        ds.convert(dense, target)
    with pytest.raises(ds.ModelError, match="differs"):
        ds.convert(dense, target, precision="fp16", tolerance=0, overwrite=True)
    assert target.read_text() == "mine"
    ds.convert(dense, target, overwrite=True)
    assert_close(answer(target, rows), dense_answer(rows))
    with pytest.raises(ds.ModelError, match="replace the source"):
        ds.convert(target, target, precision="fp16", overwrite=True)


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, dense, monkeypatch):
    convert = checked.isolated
    monkeypatch.setattr(checked, "isolated", lambda *args: ((tmp_path / "m.pb").write_text("mine"), convert(*args))[1])
    with pytest.raises(ds.ModelError, match="exists"):
        ds.convert(dense, tmp_path / "m.pb")
    assert (tmp_path / "m.pb").read_text() == "mine"


def test_a_folder_is_replaced_only_if_it_is_a_saved_model(tmp_path, dense, rows):
    target = builders.dense_saved_model(tmp_path / "v1.0", builders.WEIGHTS * 2)
    ds.convert(dense, f"{target}/", overwrite=True)
    assert_close(answer(target, rows), dense_answer(rows))
    (target / "thesis.tex").write_text("mine")
    with pytest.raises(ds.ModelError, match="something other than a SavedModel"):
        ds.convert(dense, f"{target}/", overwrite=True)
    assert (target / "thesis.tex").exists()


def test_a_converter_that_crashes_takes_only_its_own_process():
    with pytest.raises(ds.ModelError, match="crashed with exit status 3"):
        isolated(os._exit, 3)


@pytest.mark.parametrize("name", ["m.onnx", "saved"])
def test_the_result_of_a_sealed_source_is_sealed(dense, rows, tmp_path, conversions, name):
    source = ds.encrypt(dense, tmp_path / "sealed", key := ds.generate_key())
    with pytest.raises(ds.ModelError, match="pass its key"):
        ds.convert(source, tmp_path / name)
    for given in (source, tmp_path):
        with pytest.raises(ds.ModelError, match="replace the source"):
            ds.convert(given, source, key=key, overwrite=True)
    assert "sealed with" in str(ds.convert(source, tmp_path / name, key=key))
    assert sorted(os.listdir(tmp_path)) == sorted([name, "sealed"])
    assert_close(answer(tmp_path / name, rows, key=key), dense_answer(rows))
    [(*_, plaintext)] = conversions
    assert plaintext.is_relative_to("/dev/shm") and not plaintext.exists()
