"""Puts a graph on the device that `device=` names."""

import contextlib

from dagserve.backends.cpu import cores
from dagserve.backends.tensorflow import protos, runtime
from dagserve.backends.tensorflow.protos import Message
from dagserve.errors import Error, ModelError
from dagserve_ext import tf_session

_KIND = "GPU"


def place(graph_def: Message, config: Message, device: str) -> None:
    """Operations that have no kernel for a GPU still go to the CPU."""
    if device == "cpu":
        config.device_count["GPU"] = 0
        return
    name = f"/device:{_KIND}:{device.removeprefix('cuda:')}"
    try:
        _run_nothing_on(name)
    except Error as cause:
        raise ModelError(
            f"TensorFlow has no {device}; it needs an NVIDIA driver, that GPU and tensorflow[and-cuda]: {cause}"
        ) from cause
    for node in graph_def.node:
        node.device = name


def _run_nothing_on(name: str) -> None:
    """The real session places softly, and so would move everything from a missing GPU to the CPU without a word."""
    config, graph_def = runtime.session_config(), protos.new("GraphDef")
    config.allow_soft_placement = False
    graph_def.node.add(name="probe", op="NoOp", device=name)
    with contextlib.closing(tf_session.Session(graph_def.SerializeToString(), config.SerializeToString())) as session:
        tf_session.SessionCall(session, [], [], ["probe"], b"", 0, cores())()
