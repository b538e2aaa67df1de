"""The MLP behind a port, beside mosec, and large tensors beside a bare socket. It needs `wrk`."""

import contextlib
import functools
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from dagserve_ext.wire_tensors import datatype_of, to_bytes
from tests.benchmarks.harness import costs, faster, interleave, per_call, rate
from tests.benchmarks.networks import rows, saved, signature
from tests.benchmarks.servers import HOST

SECONDS = 1
ROUNDS = 5
INFER = "/v2/models/mlp/infer"


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(kind):
    server = types.SimpleNamespace(port=free_port(), grpc_port=free_port())
    command = [sys.executable, "-m", "tests.benchmarks.servers", kind, saved("mlp"), server.port, server.grpc_port]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            give_up = time.monotonic() + 120
            while not _is_listening(server.port):
                assert process.poll() is None and time.monotonic() < give_up, f"{kind} did not start"
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def json_body(x):
    return json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}]}
    ).encode(), {}


def binary_head(x):
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    return head, {"Inference-Header-Content-Length": len(head)}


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
        lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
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
    (head, headers), body = binary_head(row), json_body(row)
    instances = json.dumps({"instances": row.tolist()}).encode()
    with running("mosec") as mosec, running("mosec_with_default_json") as plain, running("uvicorn") as uvicorn:
        for server, path in (ours, INFER), (uvicorn, INFER), (mosec, "/inference"), (plain, "/inference"):
            check_answer(server, path, row)
        loads = {
            "JSON": (ours, INFER, *body),
            "TensorFlow Serving's JSON": (ours, "/v1/models/mlp:predict", instances, {}),
            "Binary REST": (ours, INFER, head + row.tobytes(), headers),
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
    """Both are sent and received in the same way, from and into memory that is already there."""
    with socket.create_connection((HOST, ours.port)) as to_ours, socket.create_connection((HOST, floor.port)) as bare:
        for megabytes, target in (4, None), (40, 3):
            x = np.arange(megabytes * 250_000, dtype=np.float32)
            echoed = np.ones_like(x)

            def through_dagserve(x=x, echoed=echoed):
                head, _ = binary_head(x)
                lengths = f"content-length: {len(head) + x.nbytes}\r\ninference-header-content-length: {len(head)}"
                to_ours.sendall(f"POST /v2/models/echo/infer HTTP/1.1\r\n{lengths}\r\n\r\n".encode() + head)
                to_ours.sendall(x)
                start = re.match(rb"(?s).*?header-content-length: (\d+).*?\r\n\r\n", to_ours.recv(512, socket.MSG_PEEK))
                to_ours.recv(start.end() + int(start[1]), socket.MSG_WAITALL)
                to_ours.recv_into(echoed, x.nbytes, socket.MSG_WAITALL)

            def through_socket(x=x, echoed=echoed):
                bare.sendall(x.nbytes.to_bytes(8))
                bare.sendall(x)
                bare.recv_into(echoed, x.nbytes, socket.MSG_WAITALL)

            through_dagserve()
            np.testing.assert_array_equal(echoed, x)
            seconds, least = per_call(through_dagserve, through_socket, rounds=11)
            yield costs(f"Binary REST, {megabytes} MB there and back", seconds, "a bare socket", least, target)


def grpc_request(name, inputs):
    entries = [{"name": key, "datatype": datatype_of(key, x.dtype), "shape": x.shape} for key, x in inputs.items()]
    raw = [bytes(to_bytes(x)) for x in inputs.values()]
    return ModelInferRequest(model_name=name, inputs=entries, raw_input_contents=raw).SerializeToString()


def grpc_load(call, request, callers):
    """Seconds per request, with `callers` always under way."""
    counts, finished, began = [0], threading.Semaphore(0), time.perf_counter()

    def again(previous=None):
        if previous is not None and previous.exception() is None:
            counts[0] += 1
        if time.perf_counter() < began + SECONDS:
            call.future(request).add_done_callback(again)
        else:
            finished.release()

    if callers == 1:
        return per_call(lambda: call(request), rounds=5)[0]
    for _ in range(callers):
        again()
    for _ in range(callers):
        finished.acquire()
    return (time.perf_counter() - began) / counts[0]


@contextlib.contextmanager
def grpc_calls(*servers):
    with contextlib.ExitStack() as channels:
        yield [
            channels.enter_context(
                grpc.insecure_channel(f"{HOST}:{server.grpc_port}", [("grpc.max_receive_message_length", -1)])
            ).unary_unary("/inference.GRPCInferenceService/ModelInfer")
            for server in servers
        ]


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
