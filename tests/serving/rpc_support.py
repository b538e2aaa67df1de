"""Triton's gRPC client, and calls that it cannot make."""

import contextlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

SERVICE = "/inference.GRPCInferenceService"
INFER = f"{SERVICE}/ModelInfer"


def address(server):
    return f"127.0.0.1:{server.grpc_port}"


def channel_to(server):
    """With a connection of its own."""
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address(server), options)


def inputs_of(**arrays):
    arrays = {name: np.asarray(value) for name, value in arrays.items()}
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def request_of(model, parameters=None, **arrays):
    """Serialized, with raw contents."""
    listed = inputs_of(**arrays)
    return triton.service_pb2.ModelInferRequest(
        model_name=model,
        parameters={name: {"int64_param": value} for name, value in (parameters or {}).items()},
        inputs=[each._get_tensor() for each in listed],
        raw_input_contents=[each._get_content() for each in listed],
    ).SerializeToString()


def output_of(reply):
    return triton.InferResult(triton.service_pb2.ModelInferResponse.FromString(reply)).as_numpy("output")


@contextlib.contextmanager
def refused(code, cause=""):
    with pytest.raises((grpc.RpcError, InferenceServerException)) as caught:
        yield
    error = caught.value
    status, details = (
        (error.code(), error.details()) if isinstance(error, grpc.RpcError) else (error.status(), error.message())
    )
    assert (str(status), cause in details) == (f"StatusCode.{code}", True), details
