"""A PredictResponse, put together without protobuf, which would copy each tensor several times."""

from collections.abc import Mapping

import numpy as np

from dagserve.backends.tensorflow.dtypes import BY_DTYPE_NAME
from dagserve.serving.faults import Fault, Status
from dagserve.serving.rpc.framing import as_field
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tensors import Buffer, Tensor
from dagserve.serving.tfs.messages import MAP_KEY, MAP_VALUE, OUTPUTS, TENSOR_FIELDS, api, core
from dagserve_ext.wire_protobuf import pack_varints
from dagserve_ext.wire_tensors import to_bytes


def write_response(model_spec: Message, outputs: Mapping[str, Tensor]) -> bytes:
    parts = [api.PredictResponse(model_spec=model_spec).SerializeToString()]
    for name, tensor in outputs.items():
        entry = as_field(MAP_KEY, name.encode()) + as_field(MAP_VALUE, *_tensor_proto(name, tensor))
        parts += as_field(OUTPUTS, *entry)
    return b"".join(parts)  # The only copy of a tensor of floats.


def _tensor_proto(name: str, tensor: Tensor) -> list[Buffer]:
    """The parts of a serialised TensorProto with its values in their typed field, where clients look for them."""
    data_type = BY_DTYPE_NAME.get(tensor.dtype.name)
    if data_type is None:
        raise Fault(f"{name!r} is {tensor.dtype.name}, which this protocol cannot carry", Status.UNIMPLEMENTED)
    proto = core.TensorProto(dtype=data_type.number, tensor_shape={"dim": [{"size": size} for size in tensor.shape]})
    values = tensor.ravel()
    if data_type.field == "string_val":
        proto.string_val.extend([each.encode() if isinstance(each, str) else each for each in values])
        return [proto.SerializeToString()]
    if data_type.field == "half_val":
        values = values.view(np.uint16)
    packed = to_bytes(values) if values.dtype.kind in "fc" else pack_varints(values.astype(np.uint64))
    return [proto.SerializeToString(), *as_field(TENSOR_FIELDS[data_type.field], packed)]
