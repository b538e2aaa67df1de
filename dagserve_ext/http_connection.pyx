"""One HTTP connection, as asyncio's buffered protocol. Requests are answered in order, and dropped if the client goes."""

import asyncio
import contextlib
import http
import socket
from collections import deque

from dagserve_ext.faults import Fault, Status

cimport cython

from dagserve_ext.http_exchange cimport Exchange
from dagserve_ext.http_reader cimport Reader

cdef Py_ssize_t MAX_PIPELINED = 64
cdef Py_ssize_t PROGRESS = 65536  # A client that moves less than this in `idle_timeout` has stalled.
cdef Py_ssize_t TLS_PIECE = 262144
cdef double LINGER = 5  # Closing on unread bytes would reset the connection before the client had read its refusal.
cdef dict _STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in http.HTTPStatus}
cdef bytes _FAREWELL = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


@cython.final
cdef class Connection(Reader):
    cdef object __weakref__
    cdef readonly object transport  # None until any TLS handshake has ended.
    cdef object loop, task, wakeup
    cdef object scratch  # Shared by all connections, since each read is parsed at once.
    cdef set connections
    cdef object queue
    cdef bint has_last_request  # Later bytes are thrown away.
    cdef bint is_foreign  # Its client is not a `ds.Remote`, and might take a farewell for a later request's reply.
    cdef bint is_backed_up, is_replying, has_tls
    cdef Py_ssize_t moved, unsent
    cdef double active_at

    def __init__(self, routes, set connections, scratch):
        self.routes, self.connections, self.scratch = routes, connections, scratch
        self.loop, self.queue = asyncio.get_running_loop(), deque()
        self.active_at = self.loop.time()

    def connection_made(self, transport):
        self.transport, self.has_tls = transport, not transport.can_write_eof()
        transport.set_write_buffer_limits(1)  # At 0, TLS calls an empty buffer full and not full by turns.
        self.start_reading()
        self.task = self.loop.create_task(self._answer_in_order())
        self.task.add_done_callback(self._close)
        self.connections.add(self)
        limit = self.routes.gateway.limits.max_connections
        if len(self.connections) > limit:
            self._give_up(Fault(f"the server already has max_connections ({limit})", Status.OVERLOADED))

    def connection_lost(self, error):
        self.connections.discard(self)
        self.task.cancel()
        self.has_last_request = True
        self.parser = None  # It refers back to this.
        if self.exchange is not None:
            self.exchange.close()
        while self.queue:
            self.queue.pop().close()

    # Reading.

    def get_buffer(self, size_hint):
        return self.scratch if self.exchange is None or self.exchange.room is None else self.exchange.room

    def buffer_updated(self, Py_ssize_t size):
        if self.has_last_request:
            return
        self.moved += size
        if self.exchange is not None and self.exchange.room is not None:
            self.filled(size)
            return
        try:
            self.feed(self.scratch[:size])
        except Fault as fault:
            self._give_up(fault)
        if self.exchange is not None and self.exchange.fault is not None and not self.exchange.ends_soon():
            self._give_up(self.exchange.fault)

    def eof_received(self):
        """A client that has gone shows only as this, so the transport closes."""

    cdef int head_came(self, Exchange exchange) except -1:
        self.is_foreign = exchange.headers.get(b"user-agent") != b"dagserve"
        if b"expect" in exchange.headers and exchange.fault is None and not self.queue and not self.has_last_request:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    cdef int request_came(self, Exchange exchange) except -1:
        if self.has_last_request:
            return exchange.close()
        self.has_last_request = exchange.is_last
        self.queue.append(exchange)
        if len(self.queue) == MAX_PIPELINED:
            self.transport.pause_reading()
        self._wake()

    cdef int _give_up(self, fault) except -1:
        """Answer what came before, then say why the connection ends."""
        cdef Exchange exchange = Exchange(self.routes, "GET", "", {}) if self.exchange is None else self.exchange
        self.exchange = None
        exchange.refuse(fault)
        exchange.is_last = True
        self.request_came(exchange)

    # Answering.

    async def _answer_in_order(self):
        cdef Exchange exchange
        cdef bint is_last = False
        while not is_last:
            while not self.queue:
                await self._woken()
            exchange = self.queue[0]
            response = await exchange.respond()
            is_last = exchange.is_last or (len(self.queue) == 1 and not self.has_begun and self.routes.gateway.is_draining)
            rest = self._write(exchange, response, is_last)
            response = None
            self.moved, self.unsent = PROGRESS, 0
            if self.is_backed_up or rest is not None:
                await self._finish_writing(exchange, rest or ())
                rest = None
            if len(self.queue) == MAX_PIPELINED:
                self.transport.resume_reading()
            self.queue.popleft()
            exchange.close()
        self._shut_down()
        if exchange.fault is not None:
            await asyncio.sleep(LINGER)

    cdef object _write(self, Exchange exchange, response, bint is_last):
        """Gives the parts that are left to write, or None."""
        cdef Py_ssize_t size = 0
        cdef bytes name, value
        cdef list lines = [_STATUS_LINES[response.status]]
        parts = response.parts
        for part in parts:
            size += len(part)
        for name, value in response.headers:
            lines.append(name + b": " + value)
        lines.append(f"content-length: {size}\r\nconnection: {'close' if is_last else 'keep-alive'}\r\n\r\n".encode())
        head = b"\r\n".join(lines)
        parts = [head] if exchange.method == "HEAD" else [head, *parts]
        if self.has_tls and size > TLS_PIECE:
            return parts
        if not self.transport.is_closing():
            self.transport.writelines(parts)

    async def _finish_writing(self, Exchange exchange, parts):
        """TLS is given a piece at a time, as it would encrypt the whole at once and then call it sent."""
        exchange.keep(self.transport.get_write_buffer_size() + sum(map(len, parts)))
        self.is_replying = True
        await self._sent()
        for part in parts:
            for start in range(0, len(part), TLS_PIECE):
                if not self.transport.is_closing():
                    self.transport.write(memoryview(part)[start:start + TLS_PIECE])
                    await self._sent()
        self.is_replying = False

    async def _sent(self):
        self.moved, self.unsent = PROGRESS, self.transport.get_write_buffer_size()
        while self.is_backed_up:
            await self._woken()

    cdef object _woken(self):
        self.wakeup = self.loop.create_future()
        return self.wakeup

    cdef int _wake(self) except -1:
        wakeup, self.wakeup = self.wakeup, None
        if wakeup is not None and not wakeup.done():
            wakeup.set_result(None)

    def pause_writing(self):
        self.is_backed_up = True

    def resume_writing(self):
        self.is_backed_up = False
        self._wake()

    # Ending.

    cdef int _shut_down(self) except -1:
        self.has_last_request = True
        if not self.has_tls and not self.transport.is_closing():
            self.transport.write_eof()  # Closing is not enough if a forked worker has a copy of the socket.

    def _close(self, task=None):
        if self.transport.is_closing():
            return
        under_tls = self.transport.get_extra_info("socket") if self.has_tls else None
        self.transport.close()
        if under_tls is not None:  # TLS would wait for the client's farewell, which an idle one never sends.
            with contextlib.suppress(OSError, ValueError):
                borrowed = socket.socket(fileno=under_tls.fileno())
                try:
                    borrowed.shutdown(socket.SHUT_RD)
                finally:
                    borrowed.detach()

    def close_if_stalled(self, double now):
        cdef Py_ssize_t unsent = self.transport.get_write_buffer_size()
        if self.moved + self.unsent - unsent >= PROGRESS or (self.queue and not self.is_backed_up):
            self.active_at, self.moved, self.unsent = now, 0, unsent
        elif now - self.active_at > self.routes.gateway.limits.idle_timeout:
            if self.is_backed_up or self.transport.is_closing():
                self.transport.abort()
            elif self.has_begun and not self.has_last_request:
                self._give_up(Fault("the rest of the request did not come within idle_timeout", Status.TOO_SLOW))
            else:
                self.close_if_idle()

    def close_if_idle(self):
        if not self.queue and (self.has_last_request or not self.has_begun):
            if not (self.has_last_request or self.is_foreign or self.transport.is_closing()):
                self.transport.write(_FAREWELL)  # A request that crosses with it is then known not to have run.
            self._shut_down()
            self._close()

    def abort(self):
        if self.queue and not self.is_replying and not self.task.cancelling():
            fault = Fault("the server stopped before this request finished", Status.UNAVAILABLE)
            self._write(self.queue[0], self.routes.refusing(fault), True)
            self._shut_down()
        self.task.cancel()
        self.loop.call_later(0.01, self.transport.abort)  # After the loop has written it.
