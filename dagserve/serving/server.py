"""A running server: its ports, and how it stops."""

import atexit
import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from dagserve.runtime.checks import check_number
from dagserve.serving.listener import bind
from dagserve.serving.tls import Tls

if TYPE_CHECKING:
    from dagserve.serving.gateway import Gateway

GRACE = 30.0


class Server:
    """Made by `ds.serve`. Its steps stay their owner's, and can be called before and after it closes."""

    port: int
    grpc_port: int | None = None
    url: str
    grpc_url: str | None = None

    def __init__(
        self, start_steps: Callable[[], "Gateway"], host: str, port: int, grpc_port: int | None, tls: Tls | None
    ) -> None:
        from dagserve.serving.http.server import HttpServer  # Here, so that naming `ds.Server` needs no extra.

        for name, number in {"port": port, "grpc_port": 0 if grpc_port is None else grpc_port}.items():
            if type(number) is not int or not 0 <= number < 2**16:
                raise ValueError(f"{name} must be a number from 0 to 65535, not {number!r}")
        if port and port == grpc_port:
            raise ValueError(f"port and grpc_port must differ, but both are {port}")
        self._process = os.getpid()
        self._closed = threading.Event()
        self._rpc: Any = None
        context, secure = (None, "") if tls is None else (tls.context(), "s")
        named = f"[{host}]" if ":" in host else host
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(bind(host, port))  # First, so a taken port costs no model's load.
            self.port = listener.getsockname()[1]
            self.url = f"http{secure}://{named}:{self.port}"
            self._gateway = on_failure.enter_context(contextlib.closing(start_steps()))
            if grpc_port is not None:
                from dagserve.serving.rpc.server import RpcServer

                self._rpc = RpcServer(self._gateway, host, grpc_port, tls)
                on_failure.callback(self._rpc.stop)
                on_failure.callback(self._gateway.drain_within, 0)
                self.grpc_port = self._rpc.port
                self.grpc_url = f"grpc{secure}://{named}:{self.grpc_port}"
            self._http = HttpServer(self._gateway, listener, context)
            on_failure.callback(self._http.join)
            on_failure.callback(self._gateway.drain_within, 0)
            # Closing has a thread of its own, which neither Ctrl-C nor a call from an op can disturb.
            self._closer = threading.Thread(target=self._close_when_told, name="dagserve server", daemon=True)
            self._closer.start()
            on_failure.pop_all()
        atexit.register(self.close)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the server to close, and tell whether it has. On the main thread, SIGTERM and Ctrl-C close it."""
        with _sigterm_as_interrupt():
            try:
                return self._join(timeout)
            except KeyboardInterrupt:
                self.close()
                return True

    def close(self, timeout: float | None = GRACE) -> None:
        """Accept nothing new, and give the requests under way `timeout` seconds to finish.

        Another call may shorten that time, and Ctrl-C ends it. Called from a served step, it does not wait.
        """
        if timeout is not None:
            check_number("timeout", timeout)
        if os.getpid() != self._process:
            return
        try:
            self._gateway.drain_within(math.inf if timeout is None else timeout)
            if not self._gateway.is_awaited_here():
                self._join(None)
        except KeyboardInterrupt:
            self._gateway.drain_within(0)
            self._join(None)
            raise

    def _join(self, timeout: float | None) -> bool:
        if os.getpid() == self._process:
            if not self._closed.wait(timeout):
                return False
            self._closer.join()
        return True

    def _close_when_told(self) -> None:
        self._gateway.draining.result()
        with contextlib.ExitStack() as last_first:
            last_first.callback(self._closed.set)
            last_first.callback(atexit.unregister, self.close)
            last_first.callback(self._gateway.close)
            last_first.callback(self._http.join)
            if self._rpc is not None:
                self._rpc.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = "closed" if self._closed.is_set() else f"at {' and '.join(filter(None, [self.url, self.grpc_url]))}"
        return f"<dagserve.Server of {list(self._gateway.served)}, {where}>"


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt_once(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # A supervisor may pass on one that the whole group got.
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt_once)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)  # None if Python did not set it.
