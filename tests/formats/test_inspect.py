"""`ds.inspect`, and the `dagserve` command."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import dagserve as ds
from dagserve.cli import main
from tests.checkout import python
from tests.formats import builders
from tests.formats.builders import assert_close, dense_answer
from tests.formats.support import answer


def by_its_own_line(found, *args):
    with eval(found.load) as model:
        return model(*args)


def test_a_saved_model(dense):
    found = ds.inspect(dense / "saved_model.pb")
    (signature,) = found.signatures
    assert (found.format, found.tags) == ("SavedModel", [("serve",)])
    assert (signature.name, signature.method) == ("serving_default", "tensorflow/serving/predict")
    x = found.inputs["x"]
    assert (x.dtype, x.shape, x.tensor) == ("float32", (None, 16), "serving_default_x:0")
    assert found.variables["kernel"].shape == (16, 256)
    assert found.functions == {"predict": ["x: float32 (None, 16)"]}
    assert found.operations["MatMul"] == 1


def test_the_line_chooses_among_tags_and_signatures(tmp_path):
    v1 = tf.compat.v1
    builder = v1.saved_model.Builder(str(tmp_path / "it's here"))
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None])
        signatures = {name: v1.saved_model.predict_signature_def({"x": x}, {"y": x * 2}) for name in ("one", "two")}
        builder.add_meta_graph_and_variables(session, ["eval"], signatures)
        builder.add_meta_graph(["train", "gpu"], signatures)
        builder.save()
    found = ds.inspect(tmp_path / "it's here")
    assert (found.tags, len(found.signatures)) == ([("eval",), ("train", "gpu")], 4)
    assert by_its_own_line(found, [4]).tolist() == [8]


@pytest.mark.parametrize("name", ["model.ckpt", "model.ckpt.index", "graph.pb"])
def test_the_prediction_of_a_training_graph_is_found(tmp_path, rows, name):
    builders.checkpoint(tmp_path)
    found = ds.inspect(tmp_path / name)
    assert (list(found.inputs), list(found.outputs), found.signatures[0].guessed) == (["x"], ["y"], True)
    assert_close(by_its_own_line(found, rows), dense_answer(rows))


def test_weights_only_find_their_architecture(tmp_path, rows):
    network = keras.Sequential([keras.Input((16,), name="x"), keras.layers.Dense(2)])
    network.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "labels.json").write_text("[]")
    assert "architecture=" in ds.inspect(tmp_path / "m.weights.h5").load
    (tmp_path / "net.json").write_text(network.to_json())
    found = ds.inspect(tmp_path / "m.weights.h5")
    assert sorted(info.shape for info in found.variables.values()) == [(2,), (16, 2)]
    assert_close(by_its_own_line(found, rows), network(rows))


def test_a_graph_that_writes_files_is_flagged(tmp_path):
    function = lambda x: (tf.io.write_file(str(tmp_path / "note"), x), x)[1]  # noqa: E731
    found = ds.inspect(builders.saved_model(tmp_path / "model", function, tf.TensorSpec([], tf.string)))
    assert "writes files" in found.notes[0]


def test_no_framework_is_imported(tmp_path, dense):
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save(tmp_path / "m.keras")
    lite = builders.tflite(tmp_path / "m.tflite", {"f": (lambda x: x + 1, tf.TensorSpec([1]))})
    paths = [dense, builders.checkpoint(tmp_path), tmp_path / "m.keras", lite, builders.dense_onnx(tmp_path / "m.onnx")]
    script = """
import sys, dagserve as ds
assert all(ds.inspect(path).inputs for path in sys.argv[1:])
print({"tensorflow", "keras", "tf_keras", "onnx", "onnxruntime"} & set(sys.modules))
"""
    assert python("-c", script, *paths).stdout.strip() == "set()"


def test_the_table_and_the_json(tmp_path, capsys):
    path = builders.dense_onnx(tmp_path / "m.onnx", metadata={"author": "é\x1b[2J"})
    table = python("-m", "dagserve", "inspect", path).stdout
    assert "input   x  float32  (None, 16)" in table
    assert "é\\x1b[2J" in table
    assert table.endswith(f"ds.Model({str(path)!r})\n")
    assert main(["inspect", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["outputs"]["y"]["shape"]) == ("ONNX model", [None, 256])


def test_tensorboard(tmp_path, dense, capsys):
    assert main(["inspect", str(dense), "--tensorboard", str(tmp_path / "board")]) == 0
    (log,) = (tmp_path / "board").glob("events.out.tfevents.*")
    (graph,) = (event.graph_def for event in tf.compat.v1.train.summary_iterator(str(log)) if event.graph_def)
    assert "serving_default_x" in [node.name for node in tf.compat.v1.GraphDef.FromString(graph).node]
    assert main(["inspect", str(builders.dense_onnx(tmp_path / "m.onnx")), "--tensorboard", str(tmp_path / "no")]) == 1
    assert "TensorBoard shows TensorFlow graphs" in capsys.readouterr().err


def test_convert_from_the_shell(tmp_path, rows, capsys):
    prefix = builders.checkpoint(tmp_path)
    np.savez(tmp_path / "sample.npz", pixels=rows)
    target = tmp_path / "m.tflite"
    command = ["convert", tmp_path / "graph.pb", target, "--checkpoint", prefix, "--inputs", "pixels=x:0"]
    command += ["--outputs", "y,matmul", "--samples", tmp_path / "sample.npz", "--shape", "pixels=5,16"]
    assert "the largest difference from the source is" in python("-m", "dagserve", *command).stdout
    assert_close(answer(target, {"pixels": rows})["matmul"], rows @ builders.WEIGHTS)
    assert ds.inspect(target).inputs["pixels"].shape == (5, 16)
    assert main(list(map(str, command))) == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(None, "no such file"), (b"", "empty"), (b"<html>", "web page")])
def test_a_bad_file_is_one_line_and_status_1(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    assert main(["inspect", str(tmp_path / "m.onnx")]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize("option", [["--samples", __file__], ["--shape", "x=big"], ["--tolerance", "-1"]])
def test_a_bad_option_is_a_usage_error(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b.pb", *option])
    assert f"argument {option[0]}" in capsys.readouterr().err
