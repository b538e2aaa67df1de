"""Steps behind a server on 127.0.0.1, called over REST and gRPC. A call that is dropped hangs up on the server."""

import json
import socket
import struct

import attrs

import dagserve as ds
from tests.soak.models import onnx_model
from tests.soak.subjects import Poisoned, Subject, compute

RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def behind_a_server(subject):
    server = ds.serve({"subject": subject.step}, port=0, grpc_port=0)
    remote = ds.Remote([server.url, server.grpc_url], "subject", replicas=8, connect_timeout=60)
    return attrs.evolve(subject, step=remote, server=server, longest_burst=12)


class Rude(Subject):
    """Its server also has clients that leave at any point of a request."""

    def is_own_error(self, number, error):
        return type(error) is ds.InputError and str(error).startswith(f"{number} ")

    def change(self, rng):
        body = json.dumps({"inputs": [{"name": "numbers", "datatype": "INT64", "shape": [2], "data": [251, 502]}]})
        head = f"POST /v2/models/subject/infer HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n"
        requests = (head + body).encode() * 3
        for _ in range(10):
            with socket.create_connection(("127.0.0.1", self.server.port)) as client:
                client.sendall(requests[: rng.randint(0, len(requests))])
                if rng.random() < 0.5:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        return "hang-ups"


def served_op():
    def triple(numbers):
        try:
            return [compute(int(number)) for number in numbers]
        except Poisoned as error:  # A server logs any other error, which would count as a fault.
            raise ds.InputError(*error.args) from None

    return behind_a_server(Rude(ds.op(triple, batch=32), lambda number: [3 * number], lambda number: [number]))


def served_model(folder):
    return behind_a_server(onnx_model(folder))
