"""Reads TensorFlow Serving's warm-up file: a TFRecord of PredictionLog messages."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.wire import Message, read_fields
from dagserve.errors import Error, ModelError

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_RECORDS = 1000  # As in TensorFlow Serving.
_MAX_TENSOR_BYTES = 2**31  # No protobuf message could spell out more.
_CLASSIFY, _REGRESS, _PREDICT = 2, 3, 6  # Fields of PredictionLog. Other numbers below are fields of its parts.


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
    except (ValueError, IndexError, struct.error, Error) as error:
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
    from dagserve.backends.tensorflow import protos, tensor_protos

    return tensor_protos.read_tensor(name, protos.parse("TensorProto", serialised), _check_size)


def _check_size(what: str, size: int) -> None:
    if size > _MAX_TENSOR_BYTES:
        raise ValueError(f"{what} would take over {_MAX_TENSOR_BYTES} bytes")
