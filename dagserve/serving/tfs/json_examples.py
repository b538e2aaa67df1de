"""Classify and regress in JSON."""

from typing import Any

import numpy as np
import orjson

from dagserve.serving.faults import Fault
from dagserve.serving.tensors import Tensor
from dagserve.serving.tfs.examples import merge
from dagserve.serving.tfs.expansion import Expansion
from dagserve.serving.tfs.json_predict import dump_rows
from dagserve_ext.wire_protobuf import serialize_example


def read_examples(content: dict[str, Any], expansion: Expansion) -> Tensor:
    examples = content.get("examples")
    if type(examples) is not list:
        raise Fault("the body needs 'examples', a list of objects")
    context = _serialize(content["context"], "'context'") if "context" in content else b""
    return merge([_serialize(example, "each example") for example in examples], context, expansion)


def _serialize(features: Any, what: str) -> bytes:
    if type(features) is not dict:
        raise Fault(f"{what} must be an object of features")
    return serialize_example(features)


def write_classes(labels: Tensor, scores: Tensor) -> Any:
    pairs = np.empty((labels.size, 2), object)
    pairs[:, 0], pairs[:, 1] = labels.ravel(), list(map(orjson.Fragment, dump_rows("scores", scores.ravel())))
    return pairs.reshape(*labels.shape, 2).tolist()
