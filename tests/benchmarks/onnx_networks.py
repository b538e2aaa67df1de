"""Dense ONNX models with seeded random weights, which take no TensorFlow to make."""

import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_folder = tempfile.TemporaryDirectory()


@functools.cache
def dense(*widths):
    random, nodes, weights, value = np.random.default_rng(0), [], [], "x"
    for index, shape in enumerate(itertools.pairwise(widths)):
        kernel = random.standard_normal(shape, dtype=np.float32) / np.float32(np.sqrt(shape[0]))
        weights.append(numpy_helper.from_array(kernel, f"kernel{index}"))
        nodes.append(helper.make_node("MatMul", [value, f"kernel{index}"], [f"sum{index}"]))
        value = "y" if index == len(widths) - 2 else f"layer{index}"
        nodes.append(helper.make_node("Relu", [f"sum{index}"], [value]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name, width in (("x", widths[0]), ("y", widths[-1]))
    )
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    path = Path(_folder.name, f"dense_{'_'.join(map(str, widths))}.onnx")
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def engine(path):
    """onnxruntime's own call. Its threads do not spin, or they would slow whatever is timed next."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    run = onnxruntime.InferenceSession(path, options).run
    return lambda x: run(["y"], {"x": x})[0]
