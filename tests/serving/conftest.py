import contextlib
import logging
import signal
import sys

import pytest

import dagserve as ds


@pytest.fixture
def serve():
    """`ds.serve` on free ports, closed after the test. Pass `grpc_port=0` for gRPC."""
    with contextlib.ExitStack() as servers:

        def start(steps, **arguments):
            server = ds.serve(steps, port=0, **arguments)
            for served in server._gateway.served.values():  # A logged traceback would keep them alive.
                servers.callback(served.step.close)
            servers.callback(server.close, 5)
            return server

        yield start


@pytest.fixture
def command_folder(tmp_path, monkeypatch):
    """A working directory for `dagserve serve` in this process. What the command changes is put back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    logging.getLogger("dagserve").setLevel(logging.NOTSET)
    sys.modules.pop("app", None)


@pytest.fixture(scope="session")
def half_plus(tmp_path_factory):
    """A folder of SavedModels that tests only read. They add 0 (version 0), 2 (version 7) and 3 (version 123)."""
    from tests.serving.tfs_support import save_half_plus

    folder = tmp_path_factory.mktemp("half_plus")
    for version, offset in {0: 0.0, 7: 2.0, 123: 3.0}.items():
        save_half_plus(folder / str(version), offset)
    return folder
