"""Damaged requests get a refusal with a cause, and whatever is accepted means what it said."""

import json
import os
import random

import numpy as np

from dagserve.errors import InputError
from dagserve.serving.faults import Fault
from dagserve.serving.json_body import parse_object
from dagserve.serving.limits import Limits
from dagserve.serving.oip.body import join_body, split_body
from dagserve_ext.json_writer import dump, to_json
from dagserve_ext.oip_entries import read_tensors, write_tensor
from tests.core.support import eventually, same
from tests.serving.raw_http import Wire, head, post
from tests.serving.support import infer

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 3000))
DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "object"]
ODD = [None, True, -1, 0, 1, 2**31, 2**63, 2**64, 10**400, 0.5, 1e300, float("nan"), "", "x", "BYTES", "BF16", [], {}]
ODD += [[[]], [0, 2**62], [1] * 40, {"b64": "YQ"}, {"b64": "é"}, {"b64": 1}, {"binary_data_size": 0}]


def random_tensor(rng):
    shape, dtype = [rng.choice([0, 1, 2, 3]) for _ in range(rng.randrange(4))], np.dtype(rng.choice(DTYPES))
    count = int(np.prod(shape))
    if dtype.kind == "O":
        return np.array([rng.choice(["", "null", "é\0", '"']) for _ in range(count)], object).reshape(shape)
    noise = np.frombuffer(rng.randbytes(count * dtype.itemsize), "u1" if dtype.kind == "b" else dtype)
    return (noise > 127 if dtype.kind == "b" else noise).reshape(shape)


def random_request(rng):
    tensors, blobs = {name: random_tensor(rng) for name in "ab"[: rng.randint(1, 2)]}, []
    entries = [write_tensor(name, tensor, rng.choice([blobs, None])) for name, tensor in tensors.items()]
    (text, *_), _ = join_body({"inputs": entries}, blobs)
    return tensors, text, b"".join(blobs)


def decode(text, blob):
    content, blobs = split_body(text + blob, b"%d" % len(text), Limits())
    return read_tensors(content, "inputs", blobs)


def mutate_value(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate_value(rng, value[key])
        return value
    return rng.choice([rng.choice(ODD), rng.choice(ODD), [value]])


def mutate_bytes(rng, data):
    at = rng.randint(0, len(data))
    return (
        data[:at] + rng.choice([b"", rng.randbytes(1), b"\r\n", b"9" * 20, data[:at]]) + data[at + rng.randrange(4) :]
    )


def test_tensors_survive_the_trip():
    rng = random.Random(0)
    for _ in range(ROUNDS // 3):
        tensors, text, blob = random_request(rng)
        for found, sent in zip(decode(text, blob).values(), tensors.values(), strict=True):
            if found.size and isinstance(found.flat[0], bytes):
                found = np.frompyfunc(bytes.decode, 1, 1)(found, out=np.empty_like(found))
            np.testing.assert_array_equal(found, sent, strict=True)


def test_a_float32_is_written_short():
    text = dump({"x": to_json("x", np.array([[0.2, 1], [np.nan, -np.inf]], np.float32))})
    assert text == b'{"x":[[0.2,1.0],[NaN,-Infinity]]}'
    assert parse_object(text, Limits())["x"][1][1] == -np.inf


def test_damaged_bodies():
    rng, refused = random.Random(1), 0
    for _ in range(ROUNDS):
        _, text, blob = random_request(rng)
        choice = rng.random()
        if choice < 0.7:
            text = json.dumps(mutate_value(rng, json.loads(text))).encode()
        else:
            text, blob = (mutate_bytes(rng, text), blob) if choice < 0.85 else (text, mutate_bytes(rng, blob))
        try:
            tensors = decode(text, blob)
        except (Fault, InputError):
            refused += 1
        else:
            assert [list(each.shape) for each in tensors.values()] == [
                each["shape"] for each in json.loads(text)["inputs"]
            ]
    assert ROUNDS / 2 < refused < ROUNDS


def test_damaged_http(serve, caplog):
    server, rng = serve({"echo": same}), random.Random(2)
    requests = [
        post("echo", None, "X-Request-Timeout: 5", "Expect: 100-continue", x=[1.5]),
        post("echo", None, "Connection: upgrade", "Upgrade: h2c", "Inference-Header-Content-Length: 0", x=1),
        head("echo", "Transfer-Encoding: chunked", "Content-Encoding: gzip") + b"2\r\n{}\r\n0\r\nA: b\r\n\r\n",
        b"GET http://here/v2/models/echo/versions/1/ready?x HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
    ]
    for _ in range(ROUNDS // 10):
        damaged = mutate_bytes(rng, rng.choice(requests) + rng.choice(requests))
        with Wire(server, post("echo", x=1) + damaged) as wire:
            assert wire.data() == [1]
    assert infer(server, "echo", x=2) == {"output": 2}
    eventually(lambda: server._gateway.budget._held == 0 and not server._http._connections)
    assert not caplog.records
