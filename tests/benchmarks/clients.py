"""Starting the benchmarks' servers, and calling them with as little work on the client's side as can be."""

import contextlib
import re
import socket
import subprocess
import sys
import time
import types

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from dagserve.serving.oip.body import join_body
from dagserve_ext.oip_entries import write_tensor
from dagserve_ext.wire_tensors import datatype_of, to_bytes
from tests.benchmarks.networks import saved
from tests.benchmarks.servers import HOST, quick_socket


def _free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def running(kind):
    server = types.SimpleNamespace(port=_free_port(), grpc_port=_free_port())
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


def connect(server):
    connection = quick_socket()
    connection.connect((HOST, server.port))
    return connection


def binary_body(inputs):
    """Its parts, and its headers."""
    blobs = []
    entries = [write_tensor(key, tensor, blobs) for key, tensor in inputs.items()]
    return join_body({"inputs": entries, "parameters": {"binary_data_output": True}}, blobs)


def post(path, parts, headers=()):
    body = b"".join(parts)
    lines = [b"POST %s HTTP/1.1" % path.encode(), b"content-length: %d" % len(body), *map(b": ".join, headers)]
    return b"\r\n".join([*lines, b"", body])


def binary_request(name, inputs):
    return post(f"/v2/models/{name}/infer", *binary_body(inputs))


def first_reply(connection, request):
    connection.sendall(request)
    head = re.match(rb"(?s)HTTP/1.1 200.*?\ncontent-length: (\d+).*?\r\n\r\n", connection.recv(512, socket.MSG_PEEK))
    return connection.recv(head.end() + int(head[1]), socket.MSG_WAITALL)


def round_trip(connection, request, reply_size):
    """A function that sends and receives, from and into memory that is already there."""
    request, reply = np.frombuffer(request, np.uint8).copy(), np.empty(reply_size, np.uint8)

    def there_and_back():
        connection.sendall(request)
        assert connection.recv_into(reply, reply_size, socket.MSG_WAITALL) == reply_size

    return there_and_back


def for_echo(message):
    return len(message).to_bytes(8) + message


def echo(bare, message):
    return round_trip(bare, for_echo(message), len(message))


def grpc_request(name, inputs):
    entries = [{"name": key, "datatype": datatype_of(key, x.dtype), "shape": x.shape} for key, x in inputs.items()]
    raw = [bytes(to_bytes(x)) for x in inputs.values()]
    return ModelInferRequest(model_name=name, inputs=entries, raw_input_contents=raw).SerializeToString()


@contextlib.contextmanager
def grpc_calls(*servers):
    with contextlib.ExitStack() as channels:
        yield [
            channels.enter_context(
                grpc.insecure_channel(f"{HOST}:{server.grpc_port}", [("grpc.max_receive_message_length", -1)])
            ).unary_unary("/inference.GRPCInferenceService/ModelInfer")
            for server in servers
        ]
