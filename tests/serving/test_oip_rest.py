"""The Open Inference Protocol over REST, with Triton's own client."""

import asyncio
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import dagserve as ds
from tests.core.support import Hold, double, eventually, explode, same
from tests.live.support import adder
from tests.serving.support import entry, fetch, infer, infer_body, pending

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
TENSORS = [
    *(np.array([[np.iinfo(name).min, np.iinfo(name).max]], name) for name in NUMBERS),
    *(np.array([0.1, -0.0, np.finfo(name).max, np.finfo(name).tiny], name) for name in ("float32", "float64")),
    np.array([np.nan, np.inf, 1, -np.inf], np.float32),
    np.array([[True], [False]]),
    np.zeros((0, 3), np.float32),
    np.zeros((2, 0), np.int32),
    np.array(7, np.int64),
    np.arange(24.0).reshape(2, 3, 4).T,
]


@pytest.fixture
def connect(serve):
    with contextlib.ExitStack() as clients:
        yield lambda steps: clients.enter_context(triton.InferenceServerClient(f"127.0.0.1:{serve(steps).port}"))


def given(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_every_type_and_shape_comes_back_as_it_went(connect, binary_in, binary_out):
    client = connect({"echo": lambda x: np.asarray(x).T.copy().T})
    for tensor in TENSORS:
        wanted = [triton.InferRequestedOutput("output", binary_out)]
        echoed = client.infer("echo", [given("x", tensor, binary_in)], outputs=wanted).as_numpy("output")
        np.testing.assert_array_equal(echoed, tensor, strict=True)


def test_strings_and_half_floats(connect, serve):
    client = connect({"echo": same})
    for tensor in np.array([[b"", b"\xff\0"], ["é".encode(), b"\0"]], object), np.array([0.1, 65504], np.float16):
        np.testing.assert_array_equal(
            client.infer("echo", [given("x", tensor)]).as_numpy("output"), tensor, strict=True
        )
    as_json = [triton.InferRequestedOutput("output", binary_data=False)]
    with pytest.raises(InferenceServerException, match="not UTF-8, so ask for it as binary"):
        client.infer("echo", [given("x", np.array([b"\xff"], object))], outputs=as_json)
    server = serve({"echo": same})
    assert infer(server, "echo", x=["é\0x", "null"]) == {"output": ["é\0x", "null"]}
    assert infer(server, "echo", x=np.array([1.5, 256], ml_dtypes.bfloat16)) == {"output": [1.5, 256]}


def test_outputs_are_chosen_and_json_mixes_with_binary(connect):
    client = connect({"both": lambda a, b: {"sum": a + b, "first": a, "last": b}})
    inputs = [given("b", np.array([1, 2]), binary=False), given("a", np.array([10, 20]))]
    wanted = [triton.InferRequestedOutput("last"), triton.InferRequestedOutput("sum", binary_data=False)]
    reply = client.infer("both", inputs, outputs=wanted, request_id="mine")
    assert [each["name"] for each in reply.get_response()["outputs"]] == ["last", "sum"]
    assert (reply.get_response()["id"], reply.get_output("sum")["data"]) == ("mine", [11, 22])
    assert reply.as_numpy("last").tolist() == [1, 2]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_large_tensor_arrives_writable(connect, compression):
    client = connect({"in place": lambda x: np.add(x, 1, out=x)})
    x = np.arange(300_001, dtype=np.float32)
    reply = client.infer("in place", [given("x", x)], request_compression_algorithm=compression)
    np.testing.assert_array_equal(reply.as_numpy("output"), x + 1)


def test_health_and_metadata(connect, tmp_path):
    model = ds.Model(adder(tmp_path / "adder.onnx", 1))
    client = connect({"adder": model, "twice": ds.pipeline(lambda rows: model(model(rows)))})
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("adder", "1")
    assert not client.is_model_ready("adder", "2") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    rows = {"datatype": "FP32", "shape": [-1, 2]}
    for name, takes, gives in ("adder", "x", "y"), ("twice", "rows", "output"):
        described = client.get_model_metadata(name)
        assert (described["inputs"], described["outputs"]) == ([{"name": takes, **rows}], [{"name": gives, **rows}])
    assert client.get_model_config("adder")["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 2]}]
    assert [each["name"] for each in client.get_model_repository_index()] == ["adder", "twice"]
    with pytest.raises(InferenceServerException, match="not supported"):
        client.load_model("adder")
    model.close()
    assert client.is_server_live() and not client.is_server_ready() and not client.is_model_ready("adder")


def test_curl(serve):
    server = serve({"a/b": double})
    command = ["curl", "-sS", "--noproxy", "*", "--http2", f"{server.url}/v2/models/a%2Fb/infer?unused=1", "-d", "@-"]
    body = "\ufeff" + json.dumps(infer_body(x=[1, 2]), indent=2).replace("\n", "\r\n")
    reply = json.loads(subprocess.run(command, input=body.encode(), capture_output=True, check=True).stdout)
    assert (reply["model_name"], reply["outputs"][0]["data"]) == ("a/b", [2, 4])


def test_a_body_with_no_json_is_one_row(serve):
    def total(x: Annotated[np.ndarray, ds.TensorSpec(np.int16, (None, 2, None))]):
        return np.array(x.shape, np.uint8)

    server, raw = (
        serve({"shape": total, "size": lambda file: np.uint8(len(file))}),
        {"Inference-Header-Content-Length": 0},
    )
    assert fetch(server, "/v2/models/shape/infer", bytes(12), raw)[1].endswith(bytes([1, 2, 3]))
    assert fetch(server, "/v2/models/size/infer", b"\xff\0\0", raw)[1].endswith(bytes([3]))
    assert fetch(server, "/v2/models/shape/infer", bytes(13), raw)[0] == 400


def tensor(**changes):
    return {"inputs": [entry("x", np.array([1, 2], np.int8)) | changes]}


MISTAKES = [
    (b"", 400, "not JSON"),
    (b'{"inputs": [], "inputs": []}', 400, "'inputs' comes twice"),
    (b"[" * 100_000, 400, "passes 200 levels"),
    ("{}".encode("utf-16"), 400, "UTF-8"),
    ([], 400, "must be a JSON object"),
    ({}, 400, "'inputs' must be a list"),
    ({"inputs": []}, 400, "missing input 'x'"),
    (tensor(name="y"), 400, "unknown input 'y'"),
    ({"inputs": tensor()["inputs"] * 2}, 400, "'x' twice"),
    (tensor(datatype="int8"), 400, "not one of BOOL, INT8"),
    (tensor(shape=[3]), 400, "shape [3], but data of shape [2]"),
    (tensor(shape=[3, 2], data=[[1, 2, 3], [4, 5, 6]]), 400, "data of shape [2, 3]"),
    (tensor(shape=[-1]), 400, "from 0 up"),
    (tensor(shape=[2**40, 2**40]), 400, "but data of shape [2]"),
    (tensor(shape=[2**62, 0], data=[]), 400, "too long"),
    (tensor(shape=[1] * 33), 400, "33 axes"),
    (tensor(data=[[1], 2]), 400, "ragged"),
    (tensor(data=[1, 300]), 400, "holds int8, but has 300"),
    (tensor(data=[1, 1.5]), 400, "has 1.5"),
    (tensor(data=[1, True]), 400, "has True"),
    (tensor(datatype="FP32", data=[1, None]), 400, "has null"),
    (tensor(datatype="FP32", data=[1, "2"]), 400, "has '2'"),
    (tensor(datatype="FP32", data=[1, 1e39]), 400, "has 1e+39"),
    (tensor(datatype="FP16", data=[1, 1e5]), 400, "has 100000.0"),
    (tensor(datatype="UINT64", data=[1, -1]), 400, "has -1"),
    (tensor(datatype="BYTES", data=["a", 1]), 400, "holds strings, but has 1"),
    (tensor(parameters={"binary_data_size": 2}), 400, "either 'data' or"),
    (tensor(parameters={"shared_memory_region": "r"}), 501, "not supported"),
    (tensor() | {"outputs": [{"name": "z"}]}, 400, "unknown output 'z'; the outputs are ['output']"),
    (tensor() | {"outputs": [{"name": "output", "parameters": {"classification": 3}}]}, 501, "'classification'"),
    (tensor() | {"parameters": {"sequence_id": 4}}, 501, "'sequence_id'"),
    (tensor() | {"parameters": {"timeout": "1s"}}, 400, "'timeout' must be a whole number"),
    (tensor() | {"id": 5}, 400, "'id' must be a string"),
]


def test_mistakes_get_their_cause_and_leave_no_traceback(serve, caplog):
    server = serve({"echo": same})
    for body, expected, cause in MISTAKES:
        status, reply = fetch(server, "/v2/models/echo/infer", body)
        assert status == expected and cause in reply["error"], (body, reply)
    for path, expected in {
        "/v2/models/other": 404,
        "/v2/models/echo/versions/x": 404,
        "/v2/models/echo/infer": 405,
        "/": 404,
    }.items():
        assert fetch(server, path)[0] == expected
    assert not caplog.records


@pytest.mark.parametrize(
    ("datatype", "size", "blob", "cause"),
    [
        ("INT8", 3, b"abc", "takes 2 bytes, but 3 came"),
        ("INT8", 2, b"a", "1 bytes are left"),
        ("INT8", 2, b"abc", "belong to no tensor"),
        ("INT8", -1, b"ab", "binary_data_size of -1"),
        ("BYTES", 8, b"\0\0\0\0\xff\xff\xff\xff", "4-byte length"),
        ("BYTES", 12, bytes(12), "4-byte length"),
    ],
)
def test_binary_that_does_not_fit(serve, datatype, size, blob, cause):
    described = {"name": "x", "datatype": datatype, "shape": [2], "parameters": {"binary_data_size": size}}
    text = json.dumps({"inputs": [described]}).encode()
    headers = {"Inference-Header-Content-Length": len(text)}
    status, reply = fetch(serve({"echo": same}), "/v2/models/echo/infer", text + blob, headers)
    assert status == 400 and cause in reply["error"]


@pytest.mark.parametrize("kind", [ValueError, SystemExit, StopIteration, KeyboardInterrupt, asyncio.CancelledError])
def test_an_ops_error_is_named_and_its_traceback_is_logged(serve, caplog, kind):
    def fail(x):
        raise kind("no good")

    server = serve({"fail": fail, "double": double})
    status, message = infer(server, "fail", x=1)
    assert status == 500 and kind.__name__ in message and "Traceback" not in message and __file__ not in message
    assert "Traceback" in caplog.text
    assert infer(server, "double", x=1) == {"output": 2}


def test_a_deadline_ends_a_queued_request_which_never_runs(serve):
    hold = Hold()
    step = ds.op(hold, replicas=1)
    server, first = serve({"held": step}), hold.occupy(step, 0)
    assert infer(server, "held", {"timeout": 1000}, value=1)[0] == 504
    assert fetch(server, "/v2/models/held/infer", infer_body(value=2), {"X-Request-Timeout": "0.001"})[0] == 504
    hold.finish([first])
    assert (infer(server, "held", value=3), hold.seen) == ({"output": 3}, [0, 3])


def test_a_client_cannot_lengthen_the_steps_own_timeout(serve):
    hold = Hold()
    server = serve({"held": ds.op(hold).options(timeout=0.01)})
    assert infer(server, "held", {"timeout": 10**12}, value=1)[0] == 504
    hold.release()


def test_priority_one_goes_first_and_the_default_last(serve):
    hold = Hold()
    step = ds.op(hold, replicas=1)
    server, futures = serve({"held": step}), [hold.occupy(step, -1)]
    with ThreadPoolExecutor(3) as clients:
        for priority in 0, 2, 1:
            futures.append(clients.submit(infer, server, "held", {"priority": priority}, value=priority))
            eventually(lambda: pending(step) == len(futures))
        hold.finish(futures)
    assert hold.seen == [-1, 1, 2, 0]


def test_metrics(serve):
    server = serve({'odd "name"': double, "explode": explode})
    infer(server, "odd%20%22name%22", x=1)
    fetch(server, "/absent")
    text = fetch(server, "/metrics")[1].decode()
    assert 'dagserve_calls_total{node="double",step="odd \\"name\\""} 1.0' in text
    assert 'dagserve_replies_total{status="404",transport="http"} 1.0' in text
