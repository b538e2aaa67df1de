import contextlib

import pytest

import dagserve as ds


@pytest.fixture
def serve():
    """`ds.serve` on free ports, closed after the test. Pass `grpc_port=0` for gRPC."""
    with contextlib.ExitStack() as servers:

        def start(steps, **arguments):
            server = ds.serve(steps, port=0, **arguments)
            servers.callback(server.close, 5)
            return server

        yield start
