"""JSON as the protocols use it: with tensors, and with bare NaN and Infinity."""

from typing import Any

import numpy as np
import orjson

from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import Limits
from dagserve.serving.tensors import STRINGS, Buffer, Tensor
from dagserve_ext.json_reader import read_json

_SPELLINGS = {"nan": b"NaN", "inf": b"Infinity", "-inf": b"-Infinity"}


def parse_object(text: Buffer, limits: Limits, tensor_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Values under `tensor_keys` are fit only for `from_json`."""
    if len(text) > limits.max_json_bytes:
        raise Fault(
            f"the JSON is over max_json_bytes, which is {limits.max_json_bytes}; send the tensors as binary",
            Status.TOO_LARGE,
        )
    try:
        content = read_json(text, tensor_keys)
    except ValueError as cause:
        raise Fault(f"the body is not JSON in UTF-8: {cause}") from None
    if type(content) is not dict:
        raise Fault("the body must be a JSON object")
    return content


def dump(content: Any) -> bytes:
    """Any tensor in `content` has been through `to_json`."""
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def to_json(name: str, tensor: Tensor) -> Any:
    """What `dump` writes as nested lists. A float is as short as can be while it reads back the same."""
    if tensor.dtype is STRINGS:
        try:
            return texts_of(tensor).tolist()
        except UnicodeDecodeError:
            raise Fault(f"{name!r} holds bytes that are not UTF-8, so ask for it as binary") from None
    if tensor.dtype.kind not in "biuf" or tensor.dtype.char in "eg":
        if not np.can_cast(tensor.dtype, np.float32):
            raise Fault(f"{name!r} is {tensor.dtype.name}, which JSON cannot carry", Status.UNIMPLEMENTED)
        tensor = tensor.astype(np.float32)
    text = dump(np.ascontiguousarray(tensor))
    if not tensor.ndim:
        text = text[1:-1]
    if b"n" in text:  # The library writes null for whatever is not finite.
        spelled = [_SPELLINGS[str(value)] for value in tensor[~np.isfinite(tensor)].tolist()]
        text = b"".join([part + word for part, word in zip(text.split(b"null"), [*spelled, b""], strict=True)])
    return orjson.Fragment(text)


def texts_of(tensor: Tensor) -> Tensor:
    items = [item.decode() if isinstance(item, bytes) else str(item) for item in tensor.flat]
    return np.array(items, STRINGS).reshape(tensor.shape)
