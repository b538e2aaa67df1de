"""Loading holds at most two copies of the weights."""

import sys

import keras
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.checkout import python
from tests.formats import builders

WIDTH, LAYERS = 1536, 8
MEASURE = """
import re, sys, dagserve as ds

def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

ds.Model(sys.argv[1]).start()  # The engine's own memory is not the model's.
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
with ds.Model(sys.argv[2]) as model:
    model([[0] * model.inputs["x"].shape[1]])
    print(status("VmHWM") - before)
"""


def write(path, width):
    weights = {f"w{i}": np.full((width, width), i + 1, np.float32) for i in range(LAYERS)}
    if path.suffix == ".keras":
        keras.Sequential([keras.Input((width,), name="x"), *(keras.layers.Dense(width) for _ in weights)]).save(path)
        return path
    if path.suffix == ".tflite":
        return builders.tflite(path, {"f": (lambda x: {name: x @ w for name, w in weights.items()}, spec(width))})
    nodes = [helper.make_node("MatMul", ["x", name], [f"y{name}"]) for name in weights]
    rows = (TensorProto.FLOAT, [None, width])
    return builders.onnx_model(path, nodes, {"x": rows}, {f"y{name}": rows for name in weights}, weights)


def spec(width):
    return builders.tf.TensorSpec([None, width])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".keras", ".tflite", ".onnx"])
def test_the_peak(tmp_path, dense, suffix):
    small = dense if suffix == ".keras" else write(tmp_path / f"small{suffix}", 4)
    peak = int(python("-c", MEASURE, small, write(tmp_path / f"large{suffix}", WIDTH)).stdout)
    assert 0.9 < peak / (LAYERS * WIDTH * WIDTH * 4) < 2.1
