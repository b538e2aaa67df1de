"""`ds.serve` and `ds.asgi`. What needs the `serve` extra is imported only once they are called."""

import os
from typing import TYPE_CHECKING, TypedDict, Unpack

from dagserve.errors import import_extra
from dagserve.serving.limits import Limits
from dagserve.serving.tls import Tls

if TYPE_CHECKING:
    from dagserve.serving.gateway import Steps
    from dagserve.serving.http.asgi import Application
    from dagserve.serving.server import Server


class LimitArguments(TypedDict, total=False):
    max_request_bytes: int
    max_json_bytes: int
    max_buffered_bytes: int
    max_connections: int
    idle_timeout: float


def serve(
    steps: "Steps",
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int | None = None,
    *,
    token: str | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    **limits: Unpack[LimitArguments],
) -> "Server":
    """Start `{name: step}`, and serve it in the background until the server is closed or the program ends.

    Each port speaks the Open Inference Protocol and TensorFlow Serving's, and a port of 0 picks a free one. With a
    `token`, requests need the header `Authorization: Bearer <token>`. See `Limits` for the other arguments.
    """
    _require("orjson", "prometheus_client", "httptools", "uvloop")
    if grpc_port is not None:
        _require("grpc", "google.protobuf")
    from dagserve.serving.gateway import Gateway
    from dagserve.serving.listener import within_open_files
    from dagserve.serving.server import Server

    checked = within_open_files(Limits(**limits), 1 if grpc_port is None else 2)
    return Server(lambda: Gateway(steps, checked, token), host, port, grpc_port, Tls.of(tls_cert, tls_key))


def asgi(steps: "Steps", *, token: str | None = None, **limits: Unpack[LimitArguments]) -> "Application":
    """Start `{name: step}`, and give the HTTP side of `serve` as an application to run or to mount."""
    _require("orjson", "prometheus_client")
    from dagserve.serving.gateway import Gateway
    from dagserve.serving.http.asgi import Application

    return Application(Gateway(steps, Limits(**limits), token))


def _require(*modules: str) -> None:
    for module in modules:
        import_extra(module, "serve")
