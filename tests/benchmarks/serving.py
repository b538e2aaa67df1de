"""The MLP behind a port, beside mosec, and large tensors beside a bare socket. It needs `wrk`."""

import contextlib
import functools
import http.client
import json
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.clients import (
    binary_body,
    binary_request,
    connect,
    echo,
    first_reply,
    grpc_calls,
    grpc_request,
    round_trip,
    running,
)
from tests.benchmarks.harness import costs, faster, interleave, per_call, rate
from tests.benchmarks.networks import rows, signature
from tests.benchmarks.servers import HOST

SECONDS = 1
ROUNDS = 5
INFER = "/v2/models/mlp/infer"


def json_body(x):
    return json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}]}
    ).encode(), ()


def check_answer(server, path, row):
    """mosec listens before its worker has loaded."""
    for _ in range(100):
        with contextlib.closing(http.client.HTTPConnection(HOST, server.port)) as connection:
            connection.request("POST", path, json_body(row)[0])
            reply = connection.getresponse()
            if reply.status == 200:
                answer = json.load(reply)["outputs"][0]["data"]
                return np.testing.assert_allclose(answer, signature("mlp")(row)[0], atol=1e-4)
        time.sleep(0.3)
    raise AssertionError(f"{path} gave {reply.status}")


def wrk(server, path, body, headers, connections):
    """Seconds per request."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(body)
        lines = ['wrk.method = "POST"', 'wrk.body = io.open("body", "rb"):read("*a")']
        lines += [f'wrk.headers["{name.decode()}"] = "{value.decode()}"' for name, value in headers]
        Path(folder, "post.lua").write_text("\n".join(lines))
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{SECONDS}s",
            "-spost.lua",
            f"http://{HOST}:{server.port}{path}",
        ]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return 1 / float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


def beside_mosec(ours):
    """The targets are set against mosec at its best, which is with orjson in place of its default JSON library."""
    row = rows("mlp", 1)
    (parts, headers), body = binary_body({"x": row}), json_body(row)
    instances = json.dumps({"instances": row.tolist()}).encode()
    with running("mosec") as mosec, running("mosec_with_default_json") as plain, running("uvicorn") as uvicorn:
        for server, path in (ours, INFER), (uvicorn, INFER), (mosec, "/inference"), (plain, "/inference"):
            check_answer(server, path, row)
        loads = {
            "JSON": (ours, INFER, *body),
            "TensorFlow Serving's JSON": (ours, "/v1/models/mlp:predict", instances, ()),
            "Binary REST": (ours, INFER, b"".join(parts), headers),
            "JSON through ds.asgi on uvicorn": (uvicorn, INFER, *body),
        }
        for connections, target in (1, 8), (64, 1.5), (256, None), (640, None):
            chosen = [(mosec, "/inference", *body), *loads.values(), (plain, "/inference", *body)]
            measures = [functools.partial(wrk, *load, connections) for load in chosen[: None if target else 2]]
            theirs, *found = interleave(measures, ROUNDS)
            count = f"{connections} connection{'s' * (connections > 1)}"
            for name, seconds in zip(loads, found, strict=False):
                yield faster(f"{name}, {count}", seconds, "mosec", theirs, target if name == "JSON" else None, rate)
            if target:
                yield faster(f"JSON, {count}", found[0], "its default JSON in mosec", found[-1], show=rate)


def large_round_trips(ours, floor):
    with connect(ours) as to_ours, connect(floor) as bare:
        for megabytes, target in (4, None), (40, 3):
            x = np.arange(megabytes * 250_000, dtype=np.float32)
            request = binary_request("echo", {"x": x})
            reply = first_reply(to_ours, request)
            assert reply.endswith(x.tobytes())
            seconds, least = per_call(round_trip(to_ours, request, len(reply)), echo(bare, request), rounds=11)
            yield costs(f"Binary REST, {megabytes} MB there and back", seconds, "a bare socket", least, target)


def grpc_load(call, request, callers):
    """Seconds per request, with `callers` always under way."""
    if callers == 1:
        return per_call(lambda: call(request), rounds=5)[0]
    counts, finished, began = [0], threading.Semaphore(0), time.perf_counter()

    def again(previous=None):
        if previous is not None and previous.exception() is None:
            counts[0] += 1
        if time.perf_counter() < began + SECONDS:
            call.future(request).add_done_callback(again)
        else:
            finished.release()

    for _ in range(callers):
        again()
    for _ in range(callers):
        finished.acquire()
    return (time.perf_counter() - began) / counts[0]


def over_grpc(ours, floor):
    with grpc_calls(ours, floor) as calls:
        row = grpc_request("mlp", {"x": rows("mlp", 1)})
        for callers in 1, 64, 256:
            seconds, least = interleave([functools.partial(grpc_load, call, row, callers) for call in calls], ROUNDS)
            yield faster(f"gRPC, {callers} at a time", seconds, "an echo on grpcio", least, show=rate)
        large = grpc_request("echo", {"x": np.zeros(10_000_000, np.float32)})
        seconds, least = per_call(*(functools.partial(call, large) for call in calls), rounds=7)
        yield costs("gRPC, 40 MB there and back", seconds, "an echo on grpcio", least)


def run():
    with running("dagserve") as ours, running("floors") as floor:
        yield from beside_mosec(ours)
        yield from large_round_trips(ours, floor)
        yield from over_grpc(ours, floor)
