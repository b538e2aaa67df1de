"""`backend=`: another engine by way of a cached conversion, or the user's own."""

import functools
import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import dagserve as ds
from dagserve.models.conversion import cache as conversion_cache
from dagserve.models.storage.files import FileSet
from tests.checkout import python
from tests.formats import builders
from tests.formats.builders import WEIGHTS, assert_close, dense_answer
from tests.formats.support import answer, start


@pytest.mark.parametrize("backend", ["onnxruntime", "litert"])
def test_a_conversion_is_found_again_by_content(tmp_path, dense, rows, conversions, backend):
    with ds.Model(dense, backend=backend, replicas=2) as model:
        assert_close(model(x=rows), dense_answer(rows))
        assert model.outputs == {"y": ds.TensorSpec(np.float32, (None, 256))}
        assert model.metadata["difference"] < 1e-4
    moved = shutil.copytree(dense, tmp_path / "moved")
    assert_close(answer(moved, rows, backend=backend), dense_answer(rows))
    assert len(conversions) == 1

    retrained = builders.dense_saved_model(tmp_path / "retrained", -WEIGHTS)
    shutil.copytree(retrained / "variables", moved / "variables", dirs_exist_ok=True)
    assert_close(answer(moved, rows, backend=backend), dense_answer(rows, -WEIGHTS))


def test_a_checkpoints_weights_and_the_options_are_part_of_the_key(tmp_path, rows, conversions):
    prefix = builders.checkpoint(tmp_path)
    assert_close(answer(prefix, rows, outputs="y", backend="onnxruntime"), dense_answer(rows))
    assert_close(answer(prefix, rows, outputs="matmul", backend="onnxruntime"), rows @ WEIGHTS)
    for scale in (1, 100):
        options = {"outputs": "y", "backend": "onnxruntime", "precision": "int8", "warmup": {"x": rows * scale}}
        assert_close(answer(prefix, rows * scale, **options), dense_answer(rows * scale), atol=0.5 * scale)
    assert len(conversions) == 4


@pytest.mark.parametrize("damaged", ["model.onnx", "conversion.json"])
def test_a_damaged_entry_is_made_again(dense, rows, cache, conversions, damaged):
    start(dense, backend="onnxruntime")
    (path,) = cache.glob(f"*/{damaged}")
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    for _ in range(2):
        assert_close(answer(dense, rows, backend="onnxruntime"), dense_answer(rows))
    assert len(conversions) == 2


def test_past_its_limit_the_cache_drops_what_was_used_longest_ago(tmp_path, cache, conversions, monkeypatch):
    def start_old(rows):
        start(builders.dense_onnx(tmp_path / "m.onnx", rows), backend="onnxruntime", precision="fp16")
        for entry in cache.iterdir():
            os.utime(entry, (entry.stat().st_mtime - 3600,) * 2)

    (theirs := cache / ("0" * 64)).mkdir()
    start_old("a")
    monkeypatch.setattr(conversion_cache, "_MAX_BYTES", 2.5 * FileSet.of(cache).size)
    for rows in "baca":
        start_old(rows)
    assert len(conversions) == 3 and len([*cache.iterdir()]) == 3 and theirs.exists()
    monkeypatch.setattr(conversion_cache, "_MAX_BYTES", 0)
    start_old("b")
    assert len(conversions) == 4 and len([*cache.iterdir()]) == 2  # What is in use stays.


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, dense, rows, conversions, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DAGSERVE_CACHE", str(tmp_path / "file" / "cache"))
    assert_close(answer(dense, rows, backend="onnxruntime"), dense_answer(rows))
    assert "the cache cannot keep it" in caplog.text


@pytest.mark.parametrize("how", ["passed", "in scope"])
def test_a_model_with_the_users_code_is_never_stale(tmp_path, rows, cache, conversions, how):
    class Scaling(keras.layers.Layer):
        factor = 1

        def call(self, x):
            return x * self.factor

    keras.Sequential([keras.Input((16,)), Scaling()]).save(tmp_path / "m.h5")
    objects = {"Scaling": Scaling}
    for Scaling.factor in (2, 3):
        with keras.saving.custom_object_scope(objects if how == "in scope" else {}):
            passed = objects if how == "passed" else None
            result = answer(tmp_path / "m.h5", rows, backend="onnxruntime", custom_objects=passed)
        assert_close(result, rows * Scaling.factor)
    assert not any(cache.iterdir())


def test_strings_and_names_are_those_of_the_source(tmp_path, conversions):
    function = lambda x: {"x": tf.gather(["no", "yes"], x), "the count": x + 1}  # noqa: E731
    source = builders.saved_model(tmp_path / "model", function, tf.TensorSpec([None], tf.int32))
    result = answer(source, [1, 0], backend="onnxruntime")
    assert {name: array.tolist() for name, array in result.items()} == {"x": [b"yes", b"no"], "the count": [2, 1]}


def test_converting_keeps_tensorflow_and_its_noise_out_of_the_process(tmp_path):
    keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(3)]).save(tmp_path / "m.keras")
    script = f"""
import os, sys, dagserve as ds
os.dup2(1, 2)
print(ds.Model({str(tmp_path / "m.keras")!r}, backend="onnxruntime")([[2]]), "tensorflow" in sys.modules)
"""
    assert python("-c", script).stdout == "[[6.]] False\n"


def test_what_no_engine_can_do_is_an_error(tmp_path, dense, conversions, cache):
    for source, options, message in [
        (dense, {"backend": "tvm"}, "no backend 'tvm'.*onnxruntime"),
        (dense, {"precision": "fp16"}, "add backend="),
        (dense, {"providers": "CPUExecutionProvider"}, "add backend="),
        (builders.dense_onnx(tmp_path / "m.onnx"), {"backend": "tensorflow"}, "converts only to ONNX"),
        (builders.table_saved_model(tmp_path / "table"), {"backend": "litert"}, "lookup table"),
    ]:
        with pytest.raises(ds.ModelError, match=message):
            start(source, **options)
    assert not any(cache.iterdir())


class Matrix(ds.Predictor):
    def __init__(self, path, log):
        self.weights, self.log = np.load(path), log
        self.inputs = {"x": ds.TensorSpec(np.float32, (None, 16))}
        self.outputs = {"y": ds.TensorSpec(np.float32, (None, 256))}
        log.append("load")

    def predict(self, x):
        return [dense_answer(x, self.weights)]

    def close(self):
        self.log.append("close")


@pytest.fixture
def weights(tmp_path):
    np.save(tmp_path / "weights.npy", WEIGHTS)
    return tmp_path / "weights.npy"


def test_a_users_class_is_loaded_and_closed_once_per_replica(weights, rows):
    log = []
    with ds.Model(weights, backend=functools.partial(Matrix, log=log), replicas=2, batch=4) as model:
        assert_close(model(rows.tolist()), dense_answer(rows))
        with pytest.raises(ds.InputError, match="'x' expects"):
            model(rows[:, :3])
    assert log == ["load", "load", "close", "close"]


def test_a_ready_instance_stays_the_users(weights, rows):
    predictor = Matrix(weights, log := [])
    assert_close(answer(weights, rows, backend=predictor), dense_answer(rows))
    assert_close(answer(predictor, rows), dense_answer(rows))
    assert log == ["load"]
    with pytest.raises(ds.ModelError, match="several replicas"):
        start(predictor, replicas=2)


def test_mistakes_in_a_users_predictor_are_named(weights, rows):
    predictor = Matrix(weights, [])
    with pytest.raises(ds.ModelError, match="outputs= does not reach"):
        start(predictor, outputs="z")
    predictor.predict = dense_answer
    with pytest.raises(ds.Error, match=r"Matrix\.predict must return a list"):
        answer(predictor, rows[:1])
    del predictor.outputs
    with pytest.raises(ds.ModelError, match=r"Matrix\.outputs must map names"):
        start(predictor)
    with pytest.raises(ds.ModelError, match=r"must give a ds\.Predictor, but gave ndarray"):
        start(weights, backend=np.load)
