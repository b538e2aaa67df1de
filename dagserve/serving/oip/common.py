"""What the protocol says alike over REST and gRPC: metadata, and a request's parameters."""

import contextlib
import functools
import importlib.metadata
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from dagserve.backends.predictor import TensorSpec
from dagserve.serving import forms
from dagserve.serving.endpoint import Endpoint, Inference
from dagserve.serving.faults import Fault
from dagserve.serving.gateway import Gateway
from dagserve.serving.limits import Limits
from dagserve.serving.served import Served
from dagserve_ext.oip_entries import refuse_unsupported
from dagserve_ext.wire_tensors import datatype_of


def server_metadata() -> dict[str, Any]:
    return {
        "name": "dagserve",
        "version": _version(),
        "extensions": ["binary_tensor_data", "model_configuration", "schedule_policy", forms.EXTENSION],
    }


@functools.cache  # It searches the whole import path.
def _version() -> str:
    return next((each.version for each in importlib.metadata.distributions(name="dagserve")), "")


def model_metadata(served: Served, endpoint: Endpoint) -> dict[str, Any]:
    return {
        "name": served.name,
        "versions": [str(number) for number in served.versions],
        "platform": served.platform,
        "inputs": _describe(endpoint.inputs),
        "outputs": _describe(endpoint.outputs),
    }


def _describe(specs: Mapping[str, TensorSpec | None]) -> list[dict[str, Any]]:
    """The protocol has no word for an unknown type or rank, so they show as "" and [-1]."""
    return [
        {
            "name": name,
            "datatype": "" if spec is None else datatype_of(name, spec.dtype),
            "shape": [-1]
            if spec is None or spec.shape is None
            else [-1 if size is None else size for size in spec.shape],
        }
        for name, spec in specs.items()
    ]


def model_config(served: Served, endpoint: Endpoint) -> dict[str, Any]:
    """Triton's extension. A `max_batch_size` of 0 says that the shapes are whole, batch axis and all."""

    def in_tritons_words(specs: Mapping[str, TensorSpec | None]) -> list[dict[str, Any]]:
        return [
            {
                "name": each["name"],
                "data_type": "TYPE_" + {"BYTES": "STRING", "": "INVALID"}.get(each["datatype"], each["datatype"]),
                "dims": each["shape"],
            }
            for each in _describe(specs)
        ]

    return {
        "name": served.name,
        "platform": served.platform,
        "max_batch_size": 0,
        "input": in_tritons_words(endpoint.inputs),
        "output": in_tritons_words(endpoint.outputs),
    }


def repository_index(gateway: Gateway) -> list[dict[str, str]]:
    return [
        {"name": name, "version": str(number), "state": "READY" if served.is_ready else "UNAVAILABLE"}
        for name, served in gateway.served.items()
        for number in served.versions
    ]


def apply_parameters(inference: Inference, parameters: Mapping[str, Any], limits: Limits) -> None:
    """The inputs have been read. `timeout` is in microseconds. A `priority` of 1 goes first, then 2, and 0 last."""
    refuse_unsupported(parameters)
    if microseconds := _count(parameters, "timeout"):
        seconds = microseconds / 1e6
        inference.timeout = seconds if inference.timeout is None else min(seconds, inference.timeout)
    if priority := _count(parameters, "priority"):
        inference.priority = 1 / priority
    if forms.PRIORITY in parameters:
        inference.priority = _number(parameters, forms.PRIORITY)
    if (form := parameters.get(forms.FORM)) is not None:
        inference.formed = forms.unpack(form, inference.inputs, limits)


def _number(parameters: Mapping[str, Any], name: str) -> float:
    with contextlib.suppress(ValueError):
        if type(text := parameters[name]) is str and not math.isnan(number := float(text)):
            return number
    raise Fault(f"the parameter {name!r} must be a number as text")


def _count(parameters: Mapping[str, Any], name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise Fault(f"the parameter {name!r} must be a whole number from 0 up, not {reprlib.repr(value)}")
    return value
