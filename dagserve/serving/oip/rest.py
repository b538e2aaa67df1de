"""The protocol's REST routes, with Triton's binary extension."""

import functools
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dagserve.serving.endpoint import Endpoint, Inference
from dagserve.serving.faults import Fault, Status
from dagserve.serving.forms import FORM
from dagserve.serving.gateway import Gateway, version_number
from dagserve.serving.http.messages import Request, Response, Route
from dagserve.serving.oip import common
from dagserve.serving.oip.body import HEADER_LENGTH, join_body, json_size, split_body
from dagserve.serving.served import Served
from dagserve.serving.tensors import STRINGS, Buffer, Tensor, as_tensor
from dagserve_ext.oip_entries import named_entries, parameters_in, read_tensors, write_tensor
from dagserve_ext.wire_tensors import from_bytes

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config))?")
_EXTENSION_PATH = re.compile(r"/v2/(repository|\w+sharedmemory|trace|logging|models/.+/(stats|trace|generate))")


def route(gateway: Gateway, path: str) -> Route | None:
    path = path.removesuffix("/")
    if match := _MODEL_PATH.fullmatch(path):
        name, version, action = match.groups()
        handle = {"infer": _infer, "ready": _model_ready, "config": _config, None: _metadata}[action]
        bound = functools.partial(handle, gateway, gateway.find(unquote(name)), version_number(version))
        return Route("POST", bound, json_size=_json_size) if action == "infer" else Route("GET", bound)
    if path in _SERVER_ROUTES:
        method, answer = _SERVER_ROUTES[path]
        return Route(method, functools.partial(answer, gateway), is_public="/health/" in path)
    if _EXTENSION_PATH.match(path):
        raise Fault("that extension of the protocol is not supported", Status.UNIMPLEMENTED)
    return None


async def _server_metadata(gateway: Gateway, request: Request) -> Response:
    return Response.json(common.server_metadata())


async def _live(gateway: Gateway, request: Request) -> Response:
    return Response.json({"live": True})


async def _ready(gateway: Gateway, request: Request) -> Response:
    return Response.json({"live": True, "ready": gateway.is_ready}, 200 if gateway.is_ready else 503)


async def _index(gateway: Gateway, request: Request) -> Response:
    return Response.json(common.repository_index(gateway))


_SERVER_ROUTES = {
    "/v2": ("GET", _server_metadata),
    "/v2/health/live": ("GET", _live),
    "/v2/health/ready": ("GET", _ready),
    "/v2/repository/index": ("POST", _index),
}


async def _metadata(gateway: Gateway, served: Served, version: int | None, request: Request) -> Response:
    return Response.json(common.model_metadata(served, served.endpoint(version)))


async def _config(gateway: Gateway, served: Served, version: int | None, request: Request) -> Response:
    return Response.json(common.model_config(served, served.endpoint(version)))


async def _model_ready(gateway: Gateway, served: Served, version: int | None, request: Request) -> Response:
    served.endpoint(version)
    is_ready = served.is_ready and not gateway.is_draining
    return Response.json({"name": served.name, "ready": is_ready}, 200 if is_ready else 503)


async def _infer(gateway: Gateway, served: Served, version: int | None, request: Request) -> Response:
    inference = Inference(served.endpoint(version), {}, timeout=request.timeout)
    content = _decode(gateway, request, inference)
    parameters = parameters_in(content)
    if parameters:
        common.apply_parameters(inference, parameters, gateway.limits)
    is_binary = _flag(parameters, "binary_data_output", False)
    wanted = {}
    if content.get("outputs") is not None:
        listed = named_entries(content["outputs"], "outputs")
        wanted = {name: _flag(parameters_in(entry), "binary_data", is_binary) for name, entry in listed.items()}
        inference.wanted = list(wanted)
    identifier = content.get("id")
    if identifier is not None and type(identifier) is not str:
        raise Fault("'id' must be a string")
    del content  # Parsed JSON is many times the size of its tensors.

    answer = await inference.run()

    blobs: list[Buffer] = []
    reply: dict[str, Any] = {"model_name": served.name, "model_version": str(answer.version)}
    if identifier is not None:
        reply["id"] = identifier
    if answer.form is not None:
        reply["parameters"] = {FORM: answer.form}
    reply["outputs"] = [
        write_tensor(name, tensor, blobs if wanted.get(name, is_binary) else None)
        for name, tensor in answer.outputs.items()
    ]
    parts, headers = join_body(reply, blobs)
    return Response(parts, 200, headers)


def _json_size(request: Request) -> int:
    return json_size(request.body, request.headers.get(HEADER_LENGTH))


def _decode(gateway: Gateway, request: Request, inference: Inference) -> dict[str, Any]:
    header_length = request.headers.get(HEADER_LENGTH)
    if header_length == b"0":
        inference.inputs = _read_raw(inference.endpoint, request.body)
        return {"parameters": {"binary_data_output": True}}
    content, blobs = split_body(request.body, header_length, gateway.limits)
    inference.inputs = read_tensors(content, "inputs", blobs)
    return content


def _read_raw(endpoint: Endpoint, body: Buffer) -> dict[str, Tensor]:
    """A body with no JSON is one row of the only input, such as an image file."""
    if len(endpoint.inputs) != 1:
        raise Fault(f"a body with no JSON needs a model with one input, but the inputs are {list(endpoint.inputs)}")
    ((name, spec),) = endpoint.inputs.items()
    if spec is None or spec.dtype == STRINGS:
        return {name: as_tensor(name, bytes(body)).reshape([1] * len((spec and spec.shape) or ()))}
    shape: list[int | None] = [None] if spec.shape is None else list(spec.shape)
    if len(shape) > 1 and shape[0] is None:
        shape[0] = 1
    if shape.count(None) > 1:
        raise Fault(f"a body with no JSON cannot tell the shape of {name!r}, which has several free axes")
    free = len(body) // (spec.dtype.itemsize * math.prod(filter(None, shape)))
    return {name: from_bytes(name, body, spec.dtype, [free if size is None else size for size in shape])}


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if type(value) is not bool:
        raise Fault(f"the parameter {name!r} must be true or false, not {reprlib.repr(value)}")
    return value
