"""Models that answer with their own number, and ways to wait for what a watcher does."""

import queue
from typing import ClassVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

import dagserve as ds

X = np.zeros((1, 2), np.float32)
OFTEN = 0.01
PATIENCE = 30


def adder(path, amount, *, names=("x", "y"), shape=("rows", 2), dtype=np.float32, **saving):
    """An ONNX model that adds `amount`. A path without a suffix is a folder to put it in."""
    path = path if path.suffix else path / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = ([helper.make_tensor_value_info(name, kind, shape)] for name in names)
    stored = numpy_helper.from_array(np.full(shape[-1], amount, dtype), "amount")
    graph = helper.make_graph([helper.make_node("Add", [names[0], "amount"], [names[1]])], "adder", *ends, [stored])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def versions(folder, *numbers):
    for number in numbers:
        adder(folder / str(number), number)
    return folder


def answer(step):
    return int(step(X)[0, 0])


def answer_of(source, **options):
    with ds.Model(source, **options) as model:
        return answer(model)


def put(path, content):
    """Write a file so that no watcher sees it half written."""
    staged = path.with_name(".staged") if path.parent.exists() else path.parent.with_name(".staged") / path.name
    staged.parent.mkdir(parents=True, exist_ok=True)
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    if path.parent.exists():
        staged.replace(path)
    else:
        staged.parent.rename(path.parent)


def publish(folder, number):
    adder(folder / ".staged", number).parent.rename(folder / str(number))


class Events:
    """An `on_reload=` that a test can wait on."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __call__(self, event):
        self._queue.put(event)

    def next(self):
        return self._queue.get(timeout=PATIENCE)

    def next_is(self, kind, version):
        event = self.next()
        assert (event.kind, event.version) == (kind, version), event
        return event

    def is_empty(self):
        return self._queue.empty()


class Scripted(ds.Predictor):
    """Adds the number in its folder's `amount` file. `hooks` run as a version loads, answers and closes."""

    inputs: ClassVar = {"x": ds.TensorSpec("float32", (None, 2))}
    outputs: ClassVar = {"y": ds.TensorSpec("float32", (None, 2))}

    def __init__(self, path, **hooks):
        self.amount, self._hooks = int((path / "amount").read_text()), hooks
        self._call("on_load")

    def predict(self, x):
        self._call("on_predict", x)
        return [x + self.amount]

    def close(self):
        self._call("on_close")

    def _call(self, name, *args):
        if name in self._hooks:
            self._hooks[name](self, *args)


def scripted(folder, number):
    put(folder / str(number) / "amount", str(number))
    return folder
