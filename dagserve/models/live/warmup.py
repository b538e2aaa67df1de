"""Reads TensorFlow Serving's warm-up file: a TFRecord of PredictionLog messages."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.wire import Message, read_fields
from dagserve.errors import ModelError

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_RECORDS = 1000  # As in TensorFlow Serving.
_MAX_VALUES = 2**30  # A short record can declare any shape, to be filled with its last value.
_CLASSIFY, _REGRESS, _PREDICT = 2, 3, 6  # Fields of PredictionLog. Other numbers below are fields of its parts.
_VALUE_FIELDS = ("float_val", "double_val", "int_val", "int64_val", "uint32_val", "uint64_val", "bool_val")


def read_requests(path: Path, signature: str) -> list[dict[str, NDArray[Any]]]:
    """The inputs, by their signature keys, of each request for `signature`."""
    data = path.read_bytes()
    requests = []
    try:
        for record in _records(data):
            for kind, log in read_fields(data, record):
                if kind in (_CLASSIFY, _REGRESS, _PREDICT) and isinstance(log, range):
                    for request in _spans(data, log, 1):
                        if (Message(data, request).child(1).text(3) or DEFAULT_SIGNATURE) == signature:
                            requests.append((_tensors if kind == _PREDICT else _examples)(data, request))
    except (ValueError, IndexError, struct.error, ModelError) as error:
        raise ModelError(f"{WARMUP_FILE} is damaged or truncated: {error}") from error
    return requests


def _records(data: bytes) -> Iterator[range]:
    """Each is a length of 8 bytes, a checksum of 4, the message, and another checksum."""
    at = 0
    for _ in range(_MAX_RECORDS):
        if at == len(data):
            return
        (length,) = struct.unpack_from("<Q", data, at)
        start, at = at + 12, at + 12 + length + 4
        if at > len(data):
            raise ValueError("a record runs past the end")
        yield range(start, start + length)


def _spans(data: bytes, message: range, field: int) -> list[range]:
    return [span for number, span in read_fields(data, message) if number == field and isinstance(span, range)]


def _bytes(data: bytes, message: range, field: int) -> list[bytes]:
    return [data[span.start : span.stop] for span in _spans(data, message, field)]


def _tensors(data: bytes, request: range) -> dict[str, NDArray[Any]]:
    pairs = ((Message(data, pair).text(1), b"".join(_bytes(data, pair, 2))) for pair in _spans(data, request, 2))
    return {name: _array(name, tensor) for name, tensor in pairs}


def _examples(data: bytes, request: range) -> dict[str, NDArray[Any]]:
    """Classify and regress signatures take serialised examples. Joining two messages merges them."""
    examples = [
        b"".join(_bytes(data, listed, 2)) + example
        for given in _spans(data, request, 2)
        for listed in _spans(data, given, 1) + _spans(data, given, 2)
        for example in _bytes(data, listed, 1)
    ]
    return {"inputs": np.array(examples, object)}


def _array(name: str, serialised: bytes) -> NDArray[Any]:
    from dagserve.backends.tensorflow import dtypes, protos

    tensor = protos.parse("TensorProto", serialised)
    dtype, shape = dtypes.numpy_dtype(tensor.dtype, name), [axis.size for axis in tensor.tensor_shape.dim]
    count = math.prod(shape)
    if not 0 <= count <= _MAX_VALUES:
        raise ValueError(f"{name!r} has the shape {shape}")
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype).reshape(shape)
    if tensor.half_val:
        values = np.array(tensor.half_val, np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(tensor.scomplex_val or tensor.dcomplex_val or [0, 0], np.float64).view(np.complex128)
    elif dtype.kind == "O":
        values = np.array([*tensor.string_val] or [b""], object)
    else:
        values = np.array(next(filter(None, (getattr(tensor, field) for field in _VALUE_FIELDS)), [0]))
    return values.astype(dtype)[np.minimum(np.arange(count), len(values) - 1)].reshape(shape)
