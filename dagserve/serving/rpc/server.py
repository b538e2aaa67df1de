"""The gRPC port, on grpcio's threaded server.

`grpc.aio` is somewhat faster under load, but it has one poller for the process, which misbehaves once a second event
loop uses it, and the program that hosts this server may well have such a loop.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import grpc  # type: ignore[import-untyped]

from dagserve.errors import Error
from dagserve.serving.faults import Fault, Status
from dagserve.serving.gateway import Gateway
from dagserve.serving.limits import Limits
from dagserve.serving.listener import bind
from dagserve.serving.oip import rpc as oip
from dagserve.serving.rpc import health
from dagserve.serving.rpc.call import Call, refuse
from dagserve.serving.rpc.threads import CallThreads
from dagserve.serving.rpc.traffic import Traffic
from dagserve.serving.tfs import rpc as tfs
from dagserve.serving.tls import Tls

_PROTOCOLS = oip.METHODS | tfs.METHODS
METHODS = _PROTOCOLS | health.methods({path.split("/")[1] for path in _PROTOCOLS})

_SPARE_THREADS = 256  # For health checks and refusals while every call that may run is running.
_EARLY_BYTES = 2**17
_BACKLOG = 2**14  # Calls that Python has not seen yet. Past it grpcio sheds them, but as CANCELLED.
_LINGER = 0.25  # Seconds for clients to read their last replies and hang up. An idle one may never do so.
_LONGEST_JOIN = 5.0
_LARGEST_OPTION = 2**31 - 1


class RpcServer:
    def __init__(self, gateway: Gateway, host: str, port: int, tls: Tls | None) -> None:
        self._gateway = gateway
        with bind(host, port) as probe:  # grpcio would not say why a port cannot be had.
            numeric = probe.getsockname()[0]
        address = f"[{numeric}]:{port}" if ":" in numeric else f"{numeric}:{port}"
        credentials = tls and grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
        self._threads, self._traffic = CallThreads(), Traffic(gateway)
        self._server = grpc.server(
            self._threads,
            [self],
            options=_options(gateway.limits),
            maximum_concurrent_rpcs=self._traffic.most_calls + _SPARE_THREADS,
        )
        try:
            self.port: int = (
                self._server.add_secure_port(address, credentials) if tls else self._server.add_insecure_port(address)
            )
            self._server.start()
        except RuntimeError as cause:
            self._traffic.stop()
            raise Error(f"cannot serve gRPC on {host} port {port}: {cause}") from None

    def stop(self) -> None:
        """Accept nothing new, and give the calls under way the gateway's grace to finish."""
        hung_up = threading.Event()
        with contextlib.suppress(RuntimeError):  # Its timer is a thread, which Python 3.12 will not start at exit.
            hung_up = self._server.stop(_LARGEST_OPTION)
        try:
            for _ in range(2):  # A call may be on its way to its thread the first time.
                self._traffic.drain()
                hung_up.wait(min(_LINGER, self._gateway.grace_left()))
        finally:
            self._server.stop(None)
            self._traffic.stop()
            self._threads.stop(_LONGEST_JOIN)

    def service(self, details: Any) -> Any:
        """grpcio asks this for each call. Every handler takes a stream, so that it can refuse before it reads."""
        method = METHODS.get(details.method)
        if method is not None and method.is_stream:
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._stream, details))
        return grpc.stream_unary_rpc_method_handler(functools.partial(self._answer, details))

    def _answer(self, details: Any, requests: Iterator[bytes], context: Any) -> bytes:
        return self._admit(details, context).answer(requests)

    def _stream(self, details: Any, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        return self._admit(details, context).stream(requests)

    def _admit(self, details: Any, context: Any) -> Call:
        try:
            method = METHODS.get(details.method)
            if method is None:
                raise Fault(f"the method {details.method} is not served", Status.UNIMPLEMENTED)
            if not method.is_public:
                self._gateway.authorize(dict(details.invocation_metadata).get("authorization", "").encode())
            return self._traffic.admit(method, context)
        except Fault as fault:
            refuse(self._gateway, context, fault)


def _options(limits: Limits) -> list[tuple[str, int]]:
    idle = max(limits.idle_timeout * 1000, 1)
    options = {
        "so_reuseport": 0,
        "enable_channelz": 0,
        "max_receive_message_length": limits.max_request_bytes,
        "max_allowed_incoming_connections": limits.max_connections,
        "server_handshake_timeout_ms": idle,
        "max_connection_idle_ms": idle,
        "keepalive_time_ms": idle,  # Finds the peers that have vanished in the middle of a call.
        "http2.bdp_probe": 0,  # Or each call could send megabytes before its turn.
        "http2.lookahead_bytes": _EARLY_BYTES,
        "server.max_pending_requests": _BACKLOG,
        "server.max_pending_requests_hard_limit": _BACKLOG,
        "http2.max_ping_strikes": 0,  # A client may send its own keepalives as often as it likes.
    }
    return [(f"grpc.{name}", int(min(value, _LARGEST_OPTION))) for name, value in options.items()]
