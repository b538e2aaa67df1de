"""Whatever is sent to TensorFlow Serving's APIs gets an answer, or a refusal that blames the request."""

import asyncio
import contextlib
import json
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

import dagserve as ds
from dagserve.backends.tensorflow.dtypes import BY_DTYPE_NAME, BY_NUMBER
from dagserve.serving.faults import fault_of
from dagserve.serving.gateway import Gateway
from dagserve.serving.http.messages import Request
from dagserve.serving.limits import Limits
from dagserve.serving.rpc.methods import Work
from dagserve.serving.tfs.messages import api
from dagserve.serving.tfs.rest import route
from dagserve.serving.tfs.rpc import METHODS
from tests.serving.tfs_support import CLASSIFY, REGRESS, echo, echo_all, taking

ROUNDS = 4000
LEAVES = [
    *(0, 1, -1, 255, 2**31, 2**63, -(2**63), 2**64, 10**400, 0.5, -0.0, 1e39, 1e308, float("nan"), float("inf")),
    *(True, False, None, "", "é\0", "\ud800", "], [", [], {}, {"b64": "/w=="}, {"b64": "!"}, {"b64": "é"}, {"b64": 1}),
]
NAMES = ["x"] * 6 + ["inputs", "shift", "b64", "y_bytes", "", "\0", "self", "a.b"]
SIGNATURES = [""] * 4 + [REGRESS, "labelled", "both", "other"]
SIZES = [0, 1, 1, 2, 2, 3, 5] * 4 + [-1, 10**5, 2**31, 2**62]


def evaluate(inputs):
    return {"outputs": np.zeros(np.size(inputs)), "scores": np.zeros((np.size(inputs), 2))}


def words(x: list[str], shift: int = 0):
    return x


@pytest.fixture
def gateway(half_plus):
    steps = {name: taking(each.dtype) for name, each in BY_DTYPE_NAME.items() if "complex" not in name}
    steps |= {"echo": echo, "all": echo_all, "words": words, "evaluate": evaluate}
    steps |= {"model": ds.Model(half_plus / "7", batch=4)}
    limits = Limits(max_request_bytes=2**20, max_json_bytes=400)
    with contextlib.closing(Gateway(steps, limits)) as gateway:
        yield gateway
        assert gateway.budget._held == 0


def any_model(draw, gateway):
    return draw.choice([*gateway.served, *["model", "all", "evaluate"] * 4, "unknown", ""])


def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice([0, 0, 0, 1, 1, 3])):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.randrange(3)] = draw.choice([b"", draw.randbytes(1), data[draw.randrange(at + 1) : at][:9]])
    return bytes(data)


def json_tensor(draw, shape=None, leaf=None):
    if shape is None:
        shape, leaf = draw.choices([0, 1, 1, 2, 3], k=draw.randrange(4)), draw.choice([*LEAVES, *[1, 0.5, "a"] * 9])
    if draw.random() < 0.02:
        return draw.choice(LEAVES)
    return [json_tensor(draw, shape[1:], leaf) for _ in range(shape[0])] if shape else leaf


def json_body(draw, verb):
    def named():
        return {draw.choice(NAMES): json_tensor(draw) for _ in range(draw.randrange(3))}

    def rows():
        return [named()] * draw.randrange(4) + [named()] * (draw.random() < 0.2)

    keys = [draw.choice(["instances", "inputs"]) if verb == ":predict" else "examples"]
    keys += draw.choices(["context", "context", "inputs", "signature_name"], k=draw.random() < 0.3)
    usual = {"inputs": named, "context": named}
    body = {key: usual.get(key, rows)() if draw.random() < 0.6 else json_tensor(draw) for key in keys}
    return damaged(draw, json.dumps({"signature_name": draw.choice(SIGNATURES)} | body).encode())


def tensor_proto(draw):
    data_type = draw.choice(list(BY_NUMBER.values()))
    shape = draw.choices(SIZES, k=draw.randrange(4))
    proto = {"dtype": data_type.number, "tensor_shape": {"dim": [{"size": size} for size in shape]}}
    count = draw.randrange(4)
    if draw.random() < 0.3:
        return proto | {"tensor_content": bytes(draw.choices([0, 0, 1, 2, 128, 255], k=count * draw.choice([1, 4])))}
    choices = {"string_val": [b"", b"a" * 400, b"\xff"], "bool_val": [False, True]}.get(
        data_type.field, [0, 1, 2, 255, 2**16]
    )
    return proto | {data_type.field: draw.choices(choices, k=count)}


def message(draw, gateway, method):
    def spec(name):
        choice = draw.choice([{}] * 9 + [{"version": {"value": draw.choice(SIZES)}}, {"version_label": ""}])
        return {"name": name, "signature_name": draw.choice(SIGNATURES), **choice}

    name = any_model(draw, gateway)
    example = draw.choice([b"", b"\xff", b"\n\x0f\n\r\n\x01x\x12\x08\x12\x06\n\x04\0\0\x80?"])
    listed = {"examples": [example] * draw.randrange(4), "context": [example] * draw.randrange(3)}
    examples = {draw.choice(["example_list", "example_list_with_context"]): listed}
    if method == "Predict":
        inputs = {draw.choice(NAMES): tensor_proto(draw) for _ in range(draw.choice([0, 1, 1, 1, 2]))}
        wanted = draw.choices(["output", "x", "y"], k=draw.choice([0, 0, 0, 1, 2]))
        return api.PredictRequest(model_spec=spec(name), inputs=inputs, output_filter=wanted)
    if method == "MultiInference":
        tasks = [{"model_spec": spec(name), "method_name": draw.choice([CLASSIFY, REGRESS])} for _ in range(2)]
        return api.MultiInferenceRequest(tasks=tasks[: draw.randrange(3)], input=examples)
    if method.startswith("GetModel"):
        return api.GetModelMetadataRequest(model_spec=spec(name), metadata_field=["signature_def"])
    return api.ExamplesRequest(model_spec=spec(name), input=examples)


@contextlib.contextmanager
def answered_or_refused(answered, kind, *request):
    try:
        yield
    except DecodeError:
        pass
    except Exception as error:
        fault = fault_of(error)
        assert str(fault) and (fault.status.http < 500 or "a task's method" in str(fault)), request
    else:
        answered.add(kind)


def test_rest(gateway, seed=0):
    draw, answered = random.Random(seed), set()
    verbs = [":predict"] * 6 + [":classify", ":regress", "/metadata", ""]

    async def send():
        for _ in range(ROUNDS):
            verb = draw.choice(verbs)
            path = (
                f"/v1/models/{any_model(draw, gateway)}{draw.choice([''] * 9 + ['/versions/1', '/labels/%ff'])}{verb}"
            )
            if draw.random() < 0.2:
                path = "/v1/" + damaged(draw, path[4:].encode()).decode("latin-1")
            body = json_body(draw, verb)
            with answered_or_refused(answered, verb, path, body):
                response = await route(gateway, path).handle(Request("POST", path, {}, body))
                json.loads(b"".join(response.parts))

    asyncio.run(send())
    assert answered == set(verbs)


def test_grpc(gateway, seed=0):
    draw, answered = random.Random(seed), set()
    methods = {path.rpartition("/")[2]: method for path, method in METHODS.items() if "Reload" not in path}
    for name in draw.choices([*methods, *["Predict"] * 6], k=ROUNDS):
        data = damaged(draw, message(draw, gateway, name).SerializeToString())
        with answered_or_refused(answered, name, name, data):
            reply = methods[name].handle(gateway, methods[name].read(data))
            if isinstance(work := reply, Work):
                try:
                    reply = work.encode(*(each.wait(lambda cancel: None) for each in work.inferences))
                finally:
                    work.release()
            assert isinstance(reply, bytes) or reply.SerializeToString()
    assert answered == set(methods)
