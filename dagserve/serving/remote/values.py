"""A call as a request, and its reply as a result: just as they are for dagserve, and as a model's for other servers."""

import math
from collections.abc import Sequence
from typing import Any

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import InputError
from dagserve.serving import forms
from dagserve.serving.faults import Fault
from dagserve.serving.formed_calls import by_name, lone_or_named
from dagserve.serving.remote.link import Description, Payload
from dagserve.serving.tensors import Tensor, as_tensor
from dagserve_ext.signature import Binder
from dagserve_ext.wire_tensors import datatype_of


def request_for(
    description: Description, args: Sequence[Any], kwargs: dict[str, Any], seconds: float | None, priority: float
) -> Payload:
    parameters: dict[str, Any] = {} if seconds is None else {"timeout": max(math.ceil(seconds * 1e6), 1)}
    try:
        if forms.EXTENSION in description.extensions:
            parameters[forms.FORM], tensors = forms.pack(args, kwargs)
            if priority:
                parameters[forms.PRIORITY] = repr(priority)
        else:
            names = list(description.inputs) or [f"input-{at}" for at in range(len(args))]
            values = by_name(names, args, kwargs).items()
            tensors = {name: _tensor(name, description.inputs.get(name), it) for name, it in values if it is not None}
            if priority > 0:
                parameters["priority"] = 1  # The protocol's highest. How many levels a model has is not known.
    except (TypeError, Fault) as cause:
        raise InputError(str(cause)) from None
    return Payload(tensors, parameters)


def _tensor(name: str, spec: TensorSpec | None, value: Any) -> Tensor:
    """Other servers cast nothing. Shapes are left for them to check, as metadata is often loose about those."""
    if spec is None:
        tensor = as_tensor(name, value)
        datatype_of(name, tensor.dtype)
        return tensor
    (tensor,) = Binder({name: TensorSpec(spec.dtype)})({name: value})
    return tensor if tensor.ndim or len(spec.shape or ()) != 1 else tensor.reshape(1)  # Triton has no scalars.


def result_of(description: Description, reply: Payload) -> Any:
    if forms.EXTENSION not in description.extensions:
        return lone_or_named(reply.tensors)
    values, _ = forms.unpack(reply.parameters.get(forms.FORM), reply.tensors)
    if len(values) != 1:
        raise Fault(f"it has {len(values)} results")
    return values[0]
