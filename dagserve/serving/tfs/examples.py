"""Classify and regress: serialised `tf.train.Example`s go in, and one result for each comes out.

As in TensorFlow Serving by default, a signature qualifies by the names of its tensors, whatever its method is called.
"""

from collections.abc import Sequence

import numpy as np

from dagserve.serving.endpoint import Answer, Endpoint, Inference
from dagserve.serving.faults import Fault
from dagserve.serving.tensors import STRINGS, Tensor
from dagserve.serving.tfs.expansion import Expansion
from dagserve_ext.json_writer import texts_of

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
_INPUT = "inputs"
_OUTPUTS = {CLASSIFY: ("classes", "scores"), REGRESS: ("outputs",)}


def merge(examples: Sequence[bytes], context: bytes, expansion: Expansion) -> Tensor:
    """Joining two messages merges them, so a feature of an example overrides the context's."""
    if not examples:
        raise Fault("there are no examples")
    expansion.reserve("the context, once in every example,", (STRINGS.itemsize + len(context)) * len(examples))
    return np.fromiter(map(context.__add__, examples) if context else examples, STRINGS, len(examples))


def inference_of(endpoint: Endpoint, method: str, examples: Tensor, timeout: float | None = None) -> Inference:
    if _INPUT not in endpoint.inputs or (endpoint.outputs and endpoint.outputs.keys().isdisjoint(_OUTPUTS[method])):
        raise Fault(
            f"{_needs(method)}, but the signature {endpoint.signature!r} takes {list(endpoint.inputs)} "
            f"and gives {list(endpoint.outputs)}"
        )
    return Inference(endpoint, {_INPUT: examples}, timeout=timeout, checks_shapes=False)


def classes_of(answer: Answer, count: int) -> tuple[Tensor, Tensor]:
    """Labels as text and scores, each of shape [count, classes]. If one is missing it is "" or 0."""
    found = _outputs(answer, CLASSIFY)
    shape = next(iter(found.values())).shape
    if len(shape) != 2 or shape[0] != count or any(each.shape != shape for each in found.values()):
        came = " and ".join(f"{name!r} has the shape {list(each.shape)}" for name, each in found.items())
        raise Fault(f"classifying {count} example(s) must give the shape [{count}, classes], but {came}")
    labels = found.get("classes", np.full(shape, "", STRINGS))
    if labels.dtype is not STRINGS:
        raise Fault(f"the output 'classes' must hold strings, but is {labels.dtype.name}")
    try:
        labels = texts_of(labels)
    except UnicodeDecodeError as cause:
        raise Fault(f"the output 'classes' must be UTF-8: {cause}") from None
    return labels, _floats("scores", found.get("scores", np.zeros(shape, np.float32)))


def regressions_of(answer: Answer, count: int) -> Tensor:
    values = _outputs(answer, REGRESS)["outputs"]
    if values.shape not in ((count,), (count, 1)):
        raise Fault(
            f"regressing {count} example(s) must give the shape [{count}] or [{count}, 1], "
            f"but 'outputs' has the shape {list(values.shape)}"
        )
    return _floats("outputs", values).ravel()


def _outputs(answer: Answer, method: str) -> dict[str, Tensor]:
    found = {name: answer.outputs[name] for name in _OUTPUTS[method] if name in answer.outputs}
    if not found:
        raise Fault(f"{_needs(method)}, but the outputs are {list(answer.outputs)}")
    return found


def _needs(method: str) -> str:
    return f"{method} needs the input {_INPUT!r} and the output {' or '.join(map(repr, _OUTPUTS[method]))}"


def _floats(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype.kind != "f":
        raise Fault(f"the output {name!r} must hold floats, but is {tensor.dtype.name}")
    with np.errstate(over="ignore"):
        return tensor.astype(np.float32, copy=False)
