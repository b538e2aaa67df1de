"""The body of a REST request or reply: JSON, and after it the bytes of any tensors that go as binary."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from dagserve.serving.faults import Fault
from dagserve.serving.json_tensors import dump, parse_object, to_json
from dagserve.serving.limits import Limits
from dagserve.serving.oip.common import refuse_unsupported
from dagserve.serving.tensors import Buffer, Tensor, count_elements, datatype_of, dtype_of, from_bytes, to_bytes
from dagserve_ext.wire_arrays import from_json

HEADER_LENGTH = b"inference-header-content-length"
_NO_PARAMETERS: Mapping[str, Any] = {}


def split_body(body: Buffer, header_length: bytes | None, limits: Limits) -> tuple[dict[str, Any], Buffer]:
    if header_length is None:
        return parse_object(body, limits, ("data",)), b""
    if not header_length.isdigit() or len(header_length) > 19 or int(header_length) > len(body):
        raise Fault(f"Inference-Header-Content-Length must be a number from 0 to the body's {len(body)} bytes")
    whole, length = memoryview(body), int(header_length)
    return parse_object(whole[:length], limits, ("data",)), whole[length:]


def join_body(content: dict[str, Any], blobs: list[Buffer]) -> tuple[list[Buffer], list[tuple[bytes, bytes]]]:
    """The parts of a body, and its headers."""
    text = dump(content)
    if not blobs:
        return [text], [(b"content-type", b"application/json")]
    return [text, *blobs], [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(text))]


def named_entries(entries: object, key: str) -> dict[str, dict[str, Any]]:
    """The list of `inputs` or `outputs`, by name."""
    if type(entries) is not list:
        raise Fault(f"{key!r} must be a list")
    named = {}
    for entry in entries:
        name = entry.get("name") if type(entry) is dict else None
        if type(name) is not str:
            raise Fault(f"each of {key!r} must be an object with a 'name'")
        if name in named:
            raise Fault(f"{key!r} has {name!r} twice")
        named[name] = entry
    return named


def parameters_in(entry: dict[str, Any]) -> Mapping[str, Any]:
    parameters = entry.get("parameters")
    if parameters is None:
        return _NO_PARAMETERS
    if type(parameters) is not dict:
        raise Fault("'parameters' must be an object")
    refuse_unsupported(parameters)
    return parameters


def read_tensors(content: dict[str, Any], key: str, blobs: Buffer) -> dict[str, Tensor]:
    tensors = {}
    at = 0
    for name, entry in named_entries(content.get(key), key).items():
        dtype, shape = dtype_of(name, entry.get("datatype")), entry.get("shape")
        if type(shape) is not list:
            raise Fault(f"{name!r} needs a 'shape', as a list")
        size = parameters_in(entry).get("binary_data_size")
        if (size is None) == ("data" not in entry):
            raise Fault(f"{name!r} needs either 'data' or the parameter 'binary_data_size'")
        if size is None:
            count, tensor = count_elements(name, shape), from_json(name, entry["data"], dtype)
            if tensor.size != count or (tensor.ndim > 1 and not _is_nested_as(tensor.shape, shape)):
                raise Fault(f"{name!r} has the shape {shape}, but data of shape {list(tensor.shape)}")
            tensors[name] = tensor.reshape(shape)
        elif type(size) is int and 0 <= size <= len(blobs) - at:
            tensors[name] = from_bytes(name, blobs[at : at + size], dtype, shape)
            at += size
        else:
            raise Fault(f"{name!r} has a binary_data_size of {size!r}, but {len(blobs) - at} bytes are left for it")
    if at != len(blobs):
        raise Fault(f"the body ends in {len(blobs) - at} bytes that belong to no tensor")
    return tensors


def _is_nested_as(nested: tuple[int, ...], shape: list[int]) -> bool:
    """Lists may run over several axes, but data of 2 by 3 for a shape of 3 by 2 is a mistake."""
    strides = set(itertools.accumulate(shape, operator.mul, initial=1))
    return 0 in nested or strides.issuperset(itertools.accumulate(nested, operator.mul))


def write_tensor(name: str, tensor: Tensor, blobs: list[Buffer] | None) -> dict[str, Any]:
    """The tensor's entry. Its values go there as JSON, or else are added to `blobs`."""
    entry: dict[str, Any] = {"name": name, "datatype": datatype_of(name, tensor.dtype), "shape": tensor.shape}
    if blobs is None:
        entry["data"] = to_json(name, tensor.ravel())
    else:
        blobs.append(to_bytes(tensor))
        entry["parameters"] = {"binary_data_size": len(blobs[-1])}
    return entry
