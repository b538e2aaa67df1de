"""Classify and regress in JSON."""

from typing import Any

import numpy as np
import orjson

from dagserve.serving.faults import Fault
from dagserve.serving.json_tensors import to_json
from dagserve.serving.tensors import STRINGS, Tensor
from dagserve.serving.tfs.examples import merge
from dagserve.serving.tfs.expansion import Expansion
from dagserve.serving.tfs.json_predict import dump_rows
from dagserve.serving.tfs.messages import core
from dagserve_ext.wire_arrays import from_json

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)


def read_examples(content: dict[str, Any], expansion: Expansion) -> Tensor:
    examples = content.get("examples")
    if type(examples) is not list:
        raise Fault("the body needs 'examples', a list of objects")
    context = _serialize(content["context"], "'context'") if "context" in content else b""
    return merge([_serialize(example, "each example") for example in examples], context, expansion)


def _serialize(features: Any, what: str) -> bytes:
    """A feature's type is that of its JSON: 1 and true are integers, and 1.0 is a float."""
    if type(features) is not dict:
        raise Fault(f"{what} must be an object of features")
    example = core.Example()
    for name, value in features.items():
        values = value if type(value) is list else [value]
        kinds = set(map(type, values))
        feature = example.features.feature[name]
        if list in kinds:
            raise Fault(f"the feature {name!r} must be one value or a flat list")
        if float in kinds:
            feature.float_list.value.extend(from_json(name, values, _FLOAT32).tolist())
        elif kinds & {int, bool}:
            whole = [int(each) if type(each) is bool else each for each in values] if bool in kinds else values
            feature.int64_list.value.extend(from_json(name, whole, _INT64).tolist())
        elif values:
            strings = from_json(name, values, STRINGS)
            feature.bytes_list.value.extend([each.encode() if type(each) is str else each for each in strings])
    return example.SerializeToString() if features else b""


def write_classes(labels: Tensor, scores: Tensor) -> Any:
    pairs = np.empty((labels.size, 2), object)
    pairs[:, 0], pairs[:, 1] = labels.ravel(), list(map(orjson.Fragment, dump_rows("scores", scores.ravel())))
    return pairs.reshape(*labels.shape, 2).tolist()


def write_regressions(values: Tensor) -> Any:
    return to_json("outputs", values)
