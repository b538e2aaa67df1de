"""One HTTP connection: its requests are answered in order, and dropped when the client goes."""

import asyncio
import collections
import http
from typing import cast

from dagserve.serving.faults import Fault, Status
from dagserve.serving.http.exchange import SMALL_BODY, Exchange
from dagserve.serving.http.messages import Request, Response
from dagserve.serving.http.reader import Reader
from dagserve.serving.http.routes import Routes

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %s\r\n" % (status, status.phrase.encode()) for status in http.HTTPStatus}
_MAX_PIPELINED = 64
_LINGER = 5.0  # Closing on unread bytes would reset the connection before the client had read why it was refused.
_PROGRESS = 2**16  # A client that moves less than this in `idle_timeout` has stalled.


def _ends_soon(request: Request) -> bool:
    """Whether to read past a refused request's body, and so keep the connection."""
    headers = request.headers
    is_open_ended = b"expect" in headers or b"transfer-encoding" in headers
    return not is_open_ended and int(headers.get(b"content-length", 0)) <= SMALL_BODY


class Connection(asyncio.BufferedProtocol):
    _transport: asyncio.Transport
    _task: asyncio.Task[None]

    def __init__(self, routes: Routes, connections: set["Connection"], scratch: memoryview) -> None:
        self._routes, self._connections, self._scratch = routes, connections, scratch
        self._loop = asyncio.get_running_loop()
        self._reader = Reader(routes, self)
        self._queue: collections.deque[Exchange] = collections.deque()
        self._wakeup: asyncio.Future[None] | None = None
        self._is_reading = True  # False once the last request has come. Later bytes are thrown away.
        self._is_backed_up = False
        self._moved = self._unsent = 0
        self._active_at = self._loop.time()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)
        self._task = self._loop.create_task(self._answer_in_order())
        self._connections.add(self)
        limit = self._routes.gateway.limits.max_connections
        if len(self._connections) > limit:
            self._give_up(Fault(f"the server already has max_connections ({limit})", Status.OVERLOADED))

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._task.cancel()
        self._reader.close()
        while self._queue:
            self._queue.pop().close()

    # Reading.

    def get_buffer(self, sizehint: int) -> memoryview:
        exchange = self._reader.exchange
        return (exchange and exchange.room) or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if not self._is_reading:
            return
        self._moved += nbytes
        exchange = self._reader.exchange
        if exchange is not None and exchange.room:
            return self._reader.filled(exchange, nbytes)
        try:
            self._reader.feed(self._scratch[:nbytes])
        except Fault as fault:
            return self._give_up(fault)
        exchange = self._reader.exchange
        if exchange is not None and exchange.fault is not None and not _ends_soon(exchange.request):
            self._give_up(exchange.fault)

    def on_head(self, exchange: Exchange) -> None:
        if b"expect" in exchange.request.headers and exchange.fault is None and not self._queue and self._is_reading:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_request(self, exchange: Exchange) -> None:
        if not self._is_reading:
            return exchange.close()
        self._is_reading = not exchange.is_last
        self._queue.append(exchange)
        if len(self._queue) >= _MAX_PIPELINED:
            self._transport.pause_reading()
        self._wake()

    def _give_up(self, fault: Fault) -> None:
        """Answer what came before, then say why the connection ends."""
        exchange, self._reader.exchange = self._reader.exchange, None
        exchange = exchange or Exchange(self._routes, Request("GET", "/v2/health/live", {}))
        exchange.refuse(fault)
        exchange.is_last = True
        self.on_request(exchange)

    # Answering.

    async def _answer_in_order(self) -> None:
        queue, gateway = self._queue, self._routes.gateway
        while True:
            while not queue:
                await self._woken()
            exchange = queue[0]
            response = await exchange.respond()
            is_last = exchange.is_last or (gateway.is_draining and len(queue) == 1 and not self._reader.has_begun)
            self._write(exchange.request, response, is_last)
            del response
            self._active_at, self._moved = self._loop.time(), 0
            if self._is_backed_up:
                self._unsent = self._transport.get_write_buffer_size()
                exchange.keep(self._unsent)
                while self._is_backed_up:
                    await self._woken()
            if len(queue) == _MAX_PIPELINED:
                self._transport.resume_reading()
            queue.popleft().close()
            if is_last:
                self._is_reading = False
                return await self._end(_LINGER if exchange.fault else 0)

    def _write(self, request: Request, response: Response, is_last: bool) -> None:
        size = sum(map(len, response.parts))
        head = b"%s%scontent-length: %d\r\nconnection: %s\r\n\r\n" % (
            _STATUS_LINES[response.status],
            b"".join([b"%s: %s\r\n" % header for header in response.headers]),
            size,
            b"close" if is_last else b"keep-alive",
        )
        if self._transport.is_closing():
            return
        if request.method == "HEAD":
            self._transport.write(head)
        else:
            self._transport.writelines([head, *response.parts])

    async def _end(self, linger: float) -> None:
        self._shut_down()
        await asyncio.sleep(linger)
        self._transport.close()

    def _shut_down(self) -> None:
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()  # Closing is not enough if a forked worker has a copy of the socket.

    def _woken(self) -> asyncio.Future[None]:
        self._wakeup = self._loop.create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self._wake()

    # Ending.

    def close_if_stalled(self, now: float) -> None:
        unsent = self._transport.get_write_buffer_size()
        if self._moved + self._unsent - unsent >= _PROGRESS or (self._queue and not self._is_backed_up):
            self._active_at, self._moved, self._unsent = now, 0, unsent
        elif now - self._active_at > self._routes.gateway.limits.idle_timeout:
            if self._is_backed_up or self._transport.is_closing():
                self._transport.abort()
            elif self._reader.has_begun:
                self._give_up(Fault("the rest of the request did not come within idle_timeout", Status.TOO_SLOW))
            else:
                self.close_if_idle()

    def close_if_idle(self) -> None:
        if not self._queue and not (self._is_reading and self._reader.has_begun):
            self._is_reading = False
            self._shut_down()
            self._transport.close()

    def abort(self) -> None:
        if self._queue and not self._is_backed_up and not self._task.done():
            fault = Fault("the server stopped before this request finished", Status.UNAVAILABLE)
            self._write(self._queue[0].request, Response.refusing(fault), True)
            self._shut_down()
        self._task.cancel()
        self._loop.call_later(0.01, self._transport.abort)  # After the loop has written it.
