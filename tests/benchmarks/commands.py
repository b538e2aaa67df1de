"""The command line, beside the shortest script that does the same with the underlying library."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import dagserve as ds
from tests.benchmarks.harness import interleave
from tests.benchmarks.onnx_networks import dense
from tests.benchmarks.ways import Comparison

READ = "import onnx; print(onnx.load(source).graph.input)"
ENCRYPT = """
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
open(target, "wb").write(AESGCM(AESGCM.generate_key(256)).encrypt(bytes(12), open(source, "rb").read(), None))
"""
FREEZE = """
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
model = tf.saved_model.load(source)
frozen = convert_variables_to_constants_v2(model.signatures["serving_default"])
open(target, "wb").write(frozen.graph.as_graph_def().SerializeToString())
"""
TO_TFLITE = """
import tensorflow as tf
open(target, "wb").write(tf.lite.TFLiteConverter.from_saved_model(source).convert())
"""


def seconds(*arguments, target=""):
    environment = os.environ | {"DAGSERVE_KEY": ds.generate_key(), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments, *([Path(folder, target)] if target else [])]
        began = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        return time.perf_counter() - began


def compare(work, ours, floor, target="", rounds=3):
    times = interleave([partial(seconds, *arguments, target=target) for arguments in (ours, floor)], rounds)
    return Comparison(work, times[:1], times[1:])


def command(name, make_source, script, **settings):
    def measure(work):
        source = make_source()
        floor = f"import sys; source, target = sys.argv[1], sys.argv[-1]\n{script}"
        return compare(work, ["-m", "dagserve", name, source], ["-c", floor, source], **settings)

    return measure


def saved(name):
    from tests.benchmarks import networks  # The other rows do without TensorFlow.

    return networks.saved(name)


TINY, LARGE = partial(dense, 4, 2), partial(dense, 2500, 4000)
ROWS = {
    "import dagserve, beside numpy": partial(compare, ours=["-c", "import dagserve"], floor=["-c", "import numpy"]),
    "import dagserve with Model, beside numpy": partial(
        compare, ours=["-c", "from dagserve import Model"], floor=["-c", "import numpy"]
    ),
    "dagserve inspect, tiny": command("inspect", TINY, READ),
    "dagserve inspect, 40 MB": command("inspect", LARGE, READ),
    "dagserve encrypt, tiny": command("encrypt", TINY, ENCRYPT, target="sealed"),
    "dagserve encrypt, 40 MB": command("encrypt", LARGE, ENCRYPT, target="sealed"),
    "dagserve convert, tiny, to .pb": command("convert", partial(saved, "tiny"), FREEZE, target="a.pb", rounds=1),
    "dagserve convert, MLP, to .tflite": command(
        "convert", partial(saved, "mlp"), TO_TFLITE, target="a.tflite", rounds=1
    ),
}
