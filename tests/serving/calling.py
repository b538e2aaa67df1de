"""The request path that every protocol shares, without a port."""

import contextlib

import numpy as np

from dagserve.serving.endpoint import Inference
from dagserve.serving.faults import fault_of
from dagserve.serving.gateway import Gateway
from dagserve.serving.limits import Limits


@contextlib.contextmanager
def serving(step):
    """The step as it is served. It is closed afterwards."""
    with contextlib.closing(step), contextlib.closing(Gateway({"m": step}, Limits())) as gateway:
        yield gateway.find("m")


def ask(endpoint, checks_shapes=True, **inputs):
    tensors = {name: np.asarray(value) for name, value in inputs.items()}
    return Inference(endpoint, tensors, checks_shapes=checks_shapes).wait(lambda _: None)


def values(endpoint, checks_shapes=True, **inputs):
    return {name: each.tolist() for name, each in ask(endpoint, checks_shapes, **inputs).outputs.items()}


def refusal(action, *args, **kwargs):
    """The HTTP status and the message that a client would get."""
    try:
        action(*args, **kwargs)
    except Exception as error:
        fault = fault_of(error)
        return fault.status.http, str(fault)
    raise AssertionError("it was not refused")
