"""The engines have native threads and code, which must not hang a forked child or abort an exit."""

import pytest
import tensorflow as tf

from tests.checkout import python
from tests.formats import builders

PRELUDE = """
import atexit, os, signal, sys, threading

def after_dagserve_has_closed():
    for thread in threads:
        thread.join(20)
        print("refused" if not thread.is_alive() else "still running")

threads = []
atexit.register(after_dagserve_has_closed)

import numpy as np, dagserve as ds

model, x = ds.Model(sys.argv[1], threads=2), np.ones((512, 16), np.float32)
expected = model(x)
"""
FORK = """
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(20)
    assert np.array_equal(model(x), expected)
"""
EXIT = """
def call_for_ever():
    while True:
        model(x)

threading.excepthook = lambda failure: None
threads.append(threading.Thread(target=call_for_ever, daemon=True))
threads[0].start()
"""


@pytest.fixture(scope="module", params=["onnx", "tflite"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("process") / "model"
    if request.param == "onnx":
        return builders.dense_onnx(path)
    return builders.tflite(path, {"f": (lambda x: x @ builders.WEIGHTS, tf.TensorSpec([None, 16]))})


def test_a_forked_child_answers_and_exits(path):
    assert python("-c", PRELUDE + FORK, path).stdout == "0\n"


def test_a_daemon_thread_cannot_start_a_model_again_during_exit(path):
    assert python("-c", PRELUDE + EXIT, path).stdout == "refused\n"
