"""The HTTP port: a uvloop event loop on a thread of its own."""

import asyncio
import contextlib
import socket
import ssl
import threading
import time
import weakref
from concurrent.futures import Future

import uvloop

from dagserve.serving.gateway import Gateway
from dagserve.serving.http.routes import Routes
from dagserve.serving.switching import shorter_turns
from dagserve_ext.http_connection import Connection
from dagserve_ext.http_exchange import SMALL_BODY

_BACKLOG = 4096
_DRAIN_POLL = 0.005
_HANDSHAKE_GRACE = 1.0  # The client may already have sent its request. One that stays silent must not hold up the end.


class HttpServer:
    """It takes over `listener`, and accepts connections from its creation until the gateway drains."""

    def __init__(self, gateway: Gateway, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._routes, self._listener, self._tls = Routes(gateway), listener, tls
        self._connections: set[Connection] = set()
        self._accepted: weakref.WeakSet[Connection] = weakref.WeakSet()  # Also those still in their TLS handshake.
        self._scratch = memoryview(bytearray(SMALL_BODY))
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=[started], name="dagserve http", daemon=True)
        self._thread.start()
        started.result()

    def join(self) -> None:
        self._thread.join()

    def _run(self, started: Future[None]) -> None:
        try:
            with shorter_turns(), contextlib.closing(self._routes.side_loop):
                uvloop.run(self._serve(started))
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _serve(self, started: Future[None]) -> None:
        loop = asyncio.get_running_loop()
        idle_timeout = self._routes.gateway.limits.idle_timeout
        server = await loop.create_server(
            self._accept,
            sock=self._listener.dup(),
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=idle_timeout if self._tls else None,
        )
        started.set_result(None)
        draining = asyncio.wrap_future(self._routes.gateway.draining)
        while not draining.done():
            await asyncio.wait([draining], timeout=min(idle_timeout / 4, 1))
            for connection in list(self._connections):
                connection.close_if_stalled(loop.time())
        server.close()
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Or a forked worker's copy would go on listening.
        await self._drain()

    def _accept(self) -> Connection:
        connection = Connection(self._routes, self._connections, self._scratch)
        if self._tls is not None:
            self._accepted.add(connection)
        return connection

    async def _drain(self) -> None:
        handshakes_end = time.monotonic() + _HANDSHAKE_GRACE
        while True:
            await asyncio.sleep(_DRAIN_POLL)  # First, to read the requests that have already arrived.
            is_late = not self._routes.gateway.grace_left()
            may_wait = not is_late and time.monotonic() < handshakes_end
            if not self._connections and not (may_wait and any(each.transport is None for each in self._accepted)):
                return
            for connection in list(self._connections):
                if is_late:
                    connection.abort()
                else:
                    connection.close_if_idle()
