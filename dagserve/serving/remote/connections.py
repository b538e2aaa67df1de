"""HTTP/1.1 to one server, on connections that are kept and reused. llhttp does the parsing.

It follows no redirect and uses no proxy, so a request goes nowhere but to the address given.
"""

import asyncio
import contextlib
import contextvars
import socket
import ssl
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import cast

import attrs
import httptools

from dagserve.errors import Error
from dagserve.serving.faults import Fault
from dagserve.serving.remote.link import Lost, Unavailable
from dagserve.serving.remote.target import Address, Target
from dagserve.serving.tensors import Buffer
from dagserve_ext.http_exchange import SMALL_BODY, ending_aligned

_MAX_HEAD_BYTES = 2**16
_LONGEST_IDLE = 4.0  # Many servers close a quiet connection after 5 s, and a request could cross with that.
_LATEST_RESET = 1.0  # One that comes later may be from a gateway that lost patience with a running call.
_RESET_AFTER_EOF = 0.25  # How long to wait for one once the server has ended its side.


@attrs.define
class Reply:
    status: int
    headers: dict[bytes, bytes]
    body: Buffer


class _Unread(Unavailable):
    """A server shows it with a 408, or by resetting the connection. One that has read the request just ends it."""

    def __init__(self, message: str = "it closed the connection without reading the request") -> None:
        super().__init__(message)


class Connections:
    def __init__(self, address: Address, target: Target) -> None:
        self._address, self._target = address, target
        self._tls: ssl.SSLContext | None = target.tls_context() if address.is_secure else None
        self._idle: dict[_Connection, float] = {}  # Since when, the oldest first.
        self._is_closed = False
        self._scratch = memoryview(bytearray(SMALL_BODY))

    async def exchange(self, parts: Sequence[Buffer]) -> Reply:
        """Send one request. Cancelling ends its connection, which is how a server learns of it."""
        loop = asyncio.get_running_loop()
        self._drop_idle(before=loop.time() - _LONGEST_IDLE)
        kept = self._idle.popitem()[0] if self._idle else None
        while True:
            connection = kept or await self._connect(loop)
            try:
                reply = await connection.send(parts, loop)
                if reply.status == HTTPStatus.REQUEST_TIMEOUT and kept is not None:
                    raise _Unread
                break
            except BaseException as error:
                connection.abort()
                if kept is None or not isinstance(error, _Unread):
                    raise
                kept = None  # The server may have been closing it just then.
        if connection.is_reusable() and not self._is_closed:
            self._idle[connection] = loop.time()
        else:
            connection.abort()
        return reply

    def close(self) -> None:
        self._is_closed = True
        self._drop_idle(before=float("inf"))

    def _drop_idle(self, before: float) -> None:
        while self._idle and self._idle[oldest := next(iter(self._idle))] < before:
            oldest.abort()

    async def _connect(self, loop: asyncio.AbstractEventLoop) -> "_Connection":
        address, target = self._address, self._target
        connection = _Connection(self._idle, self._scratch, target)
        connecting = loop.create_connection(lambda: connection, address.host, address.port, ssl=self._tls)
        try:
            async with asyncio.timeout(target.connect_timeout):
                await loop.create_task(connecting, context=contextvars.Context())  # A connection keeps its context.
        except asyncio.CancelledError:
            connection.abort()
            raise
        except TimeoutError:
            connection.abort()
            raise Unavailable(f"no connection within connect_timeout ({target.connect_timeout:g} s)") from None
        except ssl.SSLCertVerificationError as cause:
            raise Unavailable(f"its certificate is not trusted ({cause.verify_message}); see tls_ca=") from None
        except OSError as cause:
            raise Unavailable(f"cannot connect: {str(cause) or type(cause).__name__}") from None
        return connection


class _Connection(asyncio.BufferedProtocol):
    """The `on_` methods are the parser's callbacks."""

    _transport: asyncio.Transport

    def __init__(self, idle: "dict[_Connection, float]", scratch: memoryview, target: Target) -> None:
        self._idle, self._scratch, self._target = idle, scratch, target
        self._keeps_alive = False
        self._trusts_reset_until = 0.0
        self._forget_reply()

    def _forget_reply(self) -> None:
        self._awaited: asyncio.Future[Reply] | None = None
        self._parser: httptools.HttpResponseParser | None = None
        self._status = self._head_bytes = 0
        self._has_begun = False
        self._headers: dict[bytes, bytes] = {}
        self._pieces = bytearray()
        self._body: memoryview | None = None  # A large body is read straight to where its tensors will lie.
        self._room: memoryview | None = None

    def send(self, parts: Sequence[Buffer], loop: asyncio.AbstractEventLoop) -> "asyncio.Future[Reply]":
        if self._transport.is_closing():
            raise _Unread
        self._trusts_reset_until = time.monotonic() + _LATEST_RESET
        self._awaited, self._parser = loop.create_future(), httptools.HttpResponseParser(self)
        self._transport.writelines(parts)
        return self._awaited

    def is_reusable(self) -> bool:
        """A server may answer before it has read the whole request."""
        return self._keeps_alive and not self._transport.is_closing() and not self._transport.get_write_buffer_size()

    def abort(self) -> None:
        self._idle.pop(self, None)
        self._forget_reply()
        if hasattr(self, "_transport") and not self._transport.is_closing():
            # Closing would tell the server nothing if a forked child has a copy of the socket.
            with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as copy:
                copy.shutdown(socket.SHUT_RDWR)
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def eof_received(self) -> bool:
        """Whether to stay open, for the reset that follows if the request was not read."""
        if not self._transport.can_write_eof():  # With TLS, a reset may only answer this side's farewell.
            self._trusts_reset_until = 0
        elif self._awaited is not None and not self._has_begun:
            asyncio.get_running_loop().call_later(_RESET_AFTER_EOF, self._close_after_eof)
            return True
        return False

    def _close_after_eof(self) -> None:
        if not self._transport.is_closing():
            if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._settle(_Unread())
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        has_length = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._status and not has_length and exc is None:
            self._settle(Reply(self._status, self._headers, self._pieces_as_body()))
        elif self._has_begun:
            self._settle(Lost("the connection ended in the middle of the reply"))
        elif isinstance(exc, ConnectionError) and time.monotonic() < self._trusts_reset_until:
            self._settle(_Unread())
        else:
            self._settle(Lost("it closed the connection without answering"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._room:
            self._room = self._room[nbytes:]
            return None if self._room else self.on_message_complete()
        if self._parser is None:  # Nobody asked, and the next call must not take this for its answer.
            return self.abort()
        self._has_begun = True
        self._head_bytes += nbytes
        try:
            self._parser.feed_data(self._scratch[:nbytes])
            if self._head_bytes > _MAX_HEAD_BYTES:
                raise Fault(f"its headers are over {_MAX_HEAD_BYTES} bytes")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, Fault) as cause:
            own = cause if isinstance(cause, Fault) else cause.__context__
            self._settle(own if isinstance(own, Error) else Fault(f"it is not HTTP/1.1 ({own or cause})"))
            self.abort()

    def on_message_begin(self) -> None:
        if self._parser is None:
            raise Fault("there was a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # Trailers are dropped.
            self._headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) < 200:
            return self._headers.clear()
        self._status, self._keeps_alive, self._head_bytes = status, self._parser.should_keep_alive(), 0
        length = int(self._headers.get(b"content-length", 0))
        self._check_size(length)
        if length > SMALL_BODY:
            self._body = self._room = ending_aligned(length)

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self._room is None:
            self._check_size(len(self._pieces) + len(piece))
            self._pieces += piece
        else:
            self._room[: len(piece)] = piece
            self._room = self._room[len(piece) :]

    def on_message_complete(self) -> None:
        if self._status:
            self._settle(Reply(self._status, self._headers, self._body or self._pieces_as_body()))

    def _pieces_as_body(self) -> memoryview:
        return memoryview(self._pieces).toreadonly()  # So each tensor is copied out.

    def _check_size(self, size: int) -> None:
        if size > self._target.max_reply_bytes:
            raise self._target.reply_too_large()

    def _settle(self, outcome: Reply | Exception) -> None:
        awaited = self._awaited
        self._forget_reply()
        if awaited is None or awaited.done():
            return
        if isinstance(outcome, Reply):
            awaited.set_result(outcome)
        else:
            awaited.set_exception(outcome)
