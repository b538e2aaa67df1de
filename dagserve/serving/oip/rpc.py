"""The protocol's gRPC service, with Triton's ModelConfig, RepositoryIndex and ModelStreamInfer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dagserve.serving.endpoint import Answer, Inference
from dagserve.serving.faults import Fault
from dagserve.serving.forms import FORM
from dagserve.serving.gateway import Gateway, version_number
from dagserve.serving.oip import common
from dagserve.serving.oip.contents import read_parameters, read_tensors, write_parameters, write_tensors
from dagserve.serving.oip.messages import RAW_INPUTS, RAW_OUTPUTS, SERVICE, messages
from dagserve.serving.rpc.framing import parse_apart, serialize_with
from dagserve.serving.rpc.methods import Method, Work
from dagserve.serving.rpc.schema import Message
from dagserve_ext.oip_entries import refuse_unsupported

_MOST_TENSORS = 2**16
_STREAMED_RESPONSE = 2
_FINAL = {"triton_final_response": {"bool_param": True}}  # How Triton's clients know that a request is complete.


def _infer(gateway: Gateway, data: bytes, is_streamed: bool = False) -> Work:
    request, raws = parse_apart(messages.ModelInferRequest, data, RAW_INPUTS, gateway.limits)
    served, identifier = gateway.find(request.model_name), request.id
    inference = Inference(served.endpoint(version_number(request.model_version)), {})
    if max(len(request.inputs), len(request.outputs)) > _MOST_TENSORS:
        raise Fault(f"a request may name at most {_MOST_TENSORS} inputs, and as many outputs")
    for entry in (*request.inputs, *request.outputs):
        if entry.parameters:
            refuse_unsupported(read_parameters(entry))
    inference.wanted = [entry.name for entry in request.outputs]
    inference.inputs = read_tensors(request.inputs, raws)
    if request.parameters:
        common.apply_parameters(inference, read_parameters(request), gateway.limits)

    def encode(answer: Answer) -> bytes:
        response = messages.ModelInferResponse(
            model_name=served.name,
            model_version=str(answer.version),
            id=identifier,
            parameters=_FINAL if is_streamed else None,
        )
        if answer.form is not None:
            write_parameters(response, {FORM: answer.form})
        reply = serialize_with(response, RAW_OUTPUTS, write_tensors(response.outputs, answer.outputs))
        return (
            serialize_with(messages.ModelStreamInferResponse(), _STREAMED_RESPONSE, [reply]) if is_streamed else reply
        )

    return Work([inference], encode)


def _failure_in_stream(data: bytes, fault: Fault) -> Message:
    response = messages.ModelStreamInferResponse(error_message=str(fault), infer_response={"parameters": _FINAL})
    with contextlib.suppress(DecodeError):
        response.infer_response.id = messages.Identified.FromString(data).id
    return response


def _model_ready(gateway: Gateway, request: Message) -> dict[str, Any]:
    """As in Triton, a model or a version that is not there is not ready, which is no error."""
    try:
        served = gateway.find(request.name)
        served.endpoint(version_number(request.version))
    except Fault:
        return {"ready": False}
    return {"ready": served.is_ready and not gateway.is_draining}


def _model_metadata(gateway: Gateway, request: Message) -> dict[str, Any]:
    served = gateway.find(request.name)
    return common.model_metadata(served, served.endpoint(version_number(request.version)))


def _model_config(gateway: Gateway, request: Message) -> dict[str, Any]:
    served = gateway.find(request.name)
    return {"config": common.model_config(served, served.endpoint(version_number(request.version)))}


def _index(gateway: Gateway, request: Message) -> dict[str, Any]:
    return {
        "models": [each for each in common.repository_index(gateway) if each["state"] == "READY" or not request.ready]
    }


def _plain(
    name: str, fields: Callable[[Gateway, Message], dict[str, Any]], is_public: bool = False
) -> dict[str, Method]:
    asked, answered = getattr(messages, f"{name}Request"), getattr(messages, f"{name}Response")
    method = Method(asked.FromString, lambda gateway, request: answered(**fields(gateway, request)), is_public)
    return {f"/{SERVICE}/{name}": method}


METHODS = {
    f"/{SERVICE}/ModelInfer": Method(bytes, _infer),
    f"/{SERVICE}/ModelStreamInfer": Method(
        bytes, functools.partial(_infer, is_streamed=True), reply_to_failure=_failure_in_stream
    ),
    **_plain("ServerLive", lambda gateway, request: {"live": True}, is_public=True),
    **_plain("ServerReady", lambda gateway, request: {"ready": gateway.is_ready}, is_public=True),
    **_plain("ServerMetadata", lambda gateway, request: common.server_metadata()),
    **_plain("ModelReady", _model_ready),
    **_plain("ModelMetadata", _model_metadata),
    **_plain("ModelConfig", _model_config),
    **_plain("RepositoryIndex", _index),
}
