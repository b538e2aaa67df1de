"""The Open Inference Protocol over gRPC, as Triton's client speaks it."""

import contextlib
import queue
import random
import tracemalloc
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

import dagserve as ds
from dagserve.serving.faults import Fault
from dagserve.serving.gateway import Gateway
from dagserve.serving.limits import Limits
from dagserve.serving.oip.messages import TYPED_FIELDS
from dagserve.serving.oip.rpc import METHODS
from dagserve_ext.wire_tensors import dtype_of
from tests.serving.rpc_support import INFER, address, channel_to, inputs_of, output_of, refused, request_of

Rows = Annotated[np.ndarray, ds.TensorSpec(np.float32, (None, 3))]


def echo(x):
    return x


def scale(x: Rows, by: float = 2.0) -> Rows:
    x *= by  # An op may write to what it is given.
    return x


def parts(x):
    return {"low": x.min(), "none": x[:0], "high": x.max()}


def fail(x):
    raise [ValueError("no good"), SystemExit(3), ValueError("\0" + "\U0001f600" * 900)][x]


@pytest.fixture
def server(serve):
    with ds.op(fail) as failing:  # Logged tracebacks would keep it alive.
        yield serve({"echo": echo, "scale": scale, "parts": parts, "fail": failing}, grpc_port=0)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(address(server)) as client:
        yield client


@pytest.fixture
def send(server):
    with channel_to(server) as channel:
        yield channel.unary_unary(INFER)


def typed(datatype, shape, model="echo", raw=(), **contents):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[entry], raw_input_contents=raw).SerializeToString()


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("scale", "1")
    assert not client.is_model_ready("scale", "2") and not client.is_model_ready("absent")
    assert client.get_server_metadata().name == "dagserve"
    metadata = client.get_model_metadata("scale", as_json=True)
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": ["-1", "3"]}
    config = client.get_model_config("scale").config
    assert (config.output[0].data_type, config.output[0].dims) == (triton.model_config_pb2.TYPE_FP32, [-1, 3])
    assert [each.name for each in client.get_model_repository_index().models] == ["echo", "scale", "parts", "fail"]
    with refused("NOT_FOUND", "no model is named 'absent'"):
        client.get_model_metadata("absent")
    with refused("UNIMPLEMENTED", "RepositoryModelLoad is not served"):
        client.load_model("echo")


def test_every_type_and_shape_comes_back_as_it_went(client):
    arrays = [np.arange(6).astype(kind).reshape(2, 3).T for kind in [*"?bhiqBHIQefd", ml_dtypes.bfloat16]]
    arrays += [np.array([2**64 - 1], np.uint64), np.array([np.nan, -np.inf]), np.zeros((0, 4), np.int8), np.array(1.5)]
    arrays += [np.array([[b"", b"a\0"], [b"\xff", "é".encode()]], object), np.empty((0,), object)]
    for array in arrays:
        np.testing.assert_array_equal(client.infer("echo", inputs_of(x=array)).as_numpy("output"), array, strict=True)


def test_typed_contents_are_answered_raw(send):
    for datatype, (field, _) in TYPED_FIELDS.items():
        dtype = dtype_of("x", datatype)
        bounds = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [0.5, -2.0]
        values = {"BOOL": [True, False], "BYTES": [b"a\0", b""]}.get(datatype, bounds)
        output = output_of(send(typed(datatype, [2, 1], **{field: values})))
        np.testing.assert_array_equal(output, np.array(values, dtype)[:, None], strict=True)
    assert output_of(send(typed("FP16", [0, 2]))).shape == (0, 2)
    assert output_of(send(typed("FP32", [1, 3], "scale", fp32_contents=[1, 2, 3]))).tolist() == [[2, 4, 6]]


def test_outputs_are_chosen_and_the_id_is_echoed(client):
    x = inputs_of(x=[3, 1, 2])
    whole = client.infer("parts", x, request_id="seven").get_response()
    assert (whole.id, whole.model_name, whole.model_version) == ("seven", "parts", "1")
    assert [len(each) for each in whole.raw_output_contents] == [8, 0, 8]
    chosen = client.infer("parts", x, outputs=[triton.InferRequestedOutput(name) for name in ("high", "low")])
    assert [each.name for each in chosen.get_response().outputs] == ["high", "low"]
    assert (chosen.as_numpy("high"), chosen.as_numpy("low")) == (3, 1)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_tensor_past_grpcs_usual_limit(client, compression):
    x = np.tile(np.float32([1, 2, 3]), (500_000, 1))
    result = client.infer("scale", inputs_of(x=x, by=[3.0]), compression_algorithm=compression)
    assert np.array_equal(result.as_numpy("output"), x * 3)


def test_the_codec_copies_a_large_tensor_once_each_way():
    data = request_of("echo", x=np.ones(2**20))
    with contextlib.closing(Gateway({"echo": echo}, Limits())) as gateway:
        tracemalloc.start()
        try:
            work = METHODS[INFER].handle(gateway, data)
            reply = work.encode(work.inferences[0].wait(lambda abandon: None))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2.1 * len(data) and output_of(reply).sum() == 2**20


def test_mistakes_are_named(send):
    for data, cause in [
        (b"\x0a\x7fecho", "not valid protobuf"),
        (b"\x0a\x01\xff", "not valid protobuf"),
        (request_of("echo"), "missing input 'x'"),
        (request_of("echo", y=[1]), "unknown input 'y'"),
        (request_of("echo", x=[1]) * 2, "two tensors named 'x'"),
        (request_of("echo", {"timeout": -1}, x=[1]), "'timeout' must be a whole number"),
        (request_of("scale", x=np.float32([[1, 2]])), "shape"),
        (typed("FP32", [2], raw=[bytes(4)]), "takes 8 bytes, but 4 came"),
        (typed("FP32", [1], raw=[bytes(4)] * 2), "1 tensors but 2 raw contents"),
        (typed("FP32", [1], raw=[bytes(4)], fp32_contents=[1]), "both raw and typed"),
        (typed("FP32", [1], fp64_contents=[1]), "go in fp32_contents, not fp64_contents"),
        (typed("FP32", [2**40, 2**40], fp32_contents=[1]), "but fp32_contents has 1"),
        (typed("FP32", [-1], fp32_contents=[1]), "whole numbers from 0 up"),
        (typed("FP32", [1] * 33, fp32_contents=[1]), "33 axes"),
        (typed("FP32", [2**60, 0]), "other axes are too long"),
        (typed("FP16", [1], fp32_contents=[1]), "only be sent as raw"),
        (typed("INT8", [1], int_contents=[128]), "out of range for INT8"),
        (typed("FLOAT", [1], fp32_contents=[1]), "datatype 'FLOAT'"),
        (typed("BYTES", [2**40], raw=[b"\x09\0\0\0a"]), "'x'"),
        (request_of("echo") + b"\x32\x00" * 70_000, "at most 65536"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            send(data)
    with refused("NOT_FOUND", "no model is named ''"):
        send(b"")


def test_what_would_change_the_answer_is_refused(client):
    x, shared = inputs_of(x=[1]), triton.InferRequestedOutput("output")
    shared.set_shared_memory("region", 8)
    with refused("UNIMPLEMENTED", "'classification'"):
        client.infer("echo", x, outputs=[triton.InferRequestedOutput("output", class_count=2)])
    with refused("UNIMPLEMENTED", "'shared_memory_region'"):
        client.infer("echo", x, outputs=[shared])
    with refused("UNIMPLEMENTED", "'shared_memory_region'"):
        client.infer("echo", [inputs_of(x=[1])[0].set_shared_memory("region", 8)])
    with refused("UNIMPLEMENTED", "'sequence_id'"):
        client.infer("echo", x, sequence_id="a")
    with refused("NOT_FOUND", "no version 2"):
        client.infer("echo", x, model_version="2")
    with refused("INVALID_ARGUMENT", "unknown output 'y'"):
        client.infer("echo", x, outputs=[triton.InferRequestedOutput("y")])
    assert client.infer("echo", x, parameters={"note": "a", "weight": 0.5}).as_numpy("output") == 1


def test_an_ops_error_gives_its_cause_and_logs_its_traceback(client, caplog):
    for index, cause in enumerate(["ValueError: no good", "SystemExit: 3", "\U0001f600" * 100]):
        with refused("INTERNAL", cause):
            client.infer("fail", inputs_of(x=index))
    assert caplog.text.count("Traceback") == 3


def test_a_stream_answers_in_order_and_outlives_a_failure(client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for index, model in enumerate(["echo", "absent", "echo"]):
        client.async_stream_infer(model, inputs_of(x=[index]), request_id=str(index))
    client.stop_stream()
    first, failed, last = (replies.get_nowait() for _ in range(3))
    assert (first.as_numpy("output"), last.as_numpy("output"), last.get_response().id) == (0, 2, "2")
    assert last.get_response().parameters["triton_final_response"].bool_param
    assert "no model is named 'absent'" in failed.message()


def mutated(rng, seeds):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(min(len(data), 120) + 1)
        other = rng.choice(seeds)[:120]
        start = rng.randrange(len(other))
        pieces = [b"", rng.randbytes(1), bytes([rng.randrange(4)]), b"\xff" * 9 + b"\x01", other[start : start + 20]]
        data[at : at + rng.randrange(2)] = rng.choice(pieces)
    return bytes(data)


def invented(rng):
    """Well-formed protobuf, so that it gets past the parser."""
    datatype = rng.choice([*TYPED_FIELDS, "FP16", "BF16", ""])
    shape = [rng.choice([0, 1, 1, 2, 3, -1, 2**24, 2**31, 2**63 - 1]) for _ in range(rng.choice([0, 1, 1, 2, 3, 32]))]
    if rng.random() < 0.5:
        raw = bytes(rng.choice([0, 0, 0, 1, 255]) for _ in range(rng.choice([0, 1, 2, 4, 5, 8, 12, 24])))
        return typed(datatype, shape, rng.choice(["echo", "scale"]), [raw])
    field, wide = TYPED_FIELDS.get(datatype) or rng.choice(list(TYPED_FIELDS.values()))
    values = [wide(rng.choice([0, 1, 200, 70_000])) for _ in range(rng.randrange(4))]
    values = [b"a" * rng.randrange(3) if wide is np.object_ else value.item() for value in values]
    return typed(datatype, shape, rng.choice(["echo", "scale"]), **{field: values})


def test_any_message_is_answered_or_refused_with_a_cause(rounds=10_000, seed=0):
    rng, answered = random.Random(seed), 0
    seeds = [
        request_of("echo", {"timeout": 10**9, "priority": 2}, x=np.array([b"ab", b""], object)),
        request_of("scale", x=np.ones((2, 3), np.float32), by=[1.0]),
        request_of("echo", x=np.ones(70_000, bool)),
        typed("INT8", [2], int_contents=[1, -1]) + b"\x12\x011\x32\x08\x0a\x06output",
        typed("BYTES", [1, 1], bytes_contents=[b"abc"]),
    ]
    with contextlib.closing(Gateway({"echo": echo, "scale": scale}, Limits())) as gateway, np.errstate(all="ignore"):
        for _ in range(rounds):
            data = mutated(rng, seeds) if rng.random() < 0.6 else invented(rng)
            with contextlib.suppress(Fault, DecodeError, ds.InputError, TimeoutError):
                work = METHODS[INFER].handle(gateway, data)
                reply = service_pb2.ModelInferResponse.FromString(work.encode(work.inferences[0].wait(lambda _: None)))
                assert len(reply.outputs) == len(reply.raw_output_contents) == 1
                answered += 1
    assert answered > rounds / 50
