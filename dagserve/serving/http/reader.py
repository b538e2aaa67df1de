"""The bytes of one connection as a series of exchanges. llhttp does the parsing."""

from typing import Protocol

import httptools

from dagserve.serving.faults import Fault, Status
from dagserve.serving.http.exchange import Exchange
from dagserve.serving.http.messages import Request
from dagserve.serving.http.routes import Routes

MAX_HEAD_BYTES = 2**16


class Listener(Protocol):
    def on_head(self, exchange: Exchange) -> None: ...
    def on_request(self, exchange: Exchange) -> None: ...


class Reader:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, routes: Routes, listener: Listener) -> None:
        self._routes, self._listener = routes, listener
        self.exchange: Exchange | None = None
        """The one whose body is being read."""
        self.has_begun = False
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._parser = httptools.HttpRequestParser(self)

    def feed(self, data: bytes | memoryview) -> None:
        """After a `Fault`, the rest of the connection cannot be read."""
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as cause:
            raise Fault(f"this is not valid HTTP/1.1: {cause.__context__ or cause}") from None
        if self._head_bytes > MAX_HEAD_BYTES:
            raise Fault(f"the headers are over {MAX_HEAD_BYTES} bytes", Status.HEADERS_TOO_LARGE)

    def filled(self, exchange: Exchange, size: int) -> None:
        """Bytes went straight into the exchange's room, which the parser does not know of."""
        exchange.filled(size)
        if not exchange.missing:
            self._parser = httptools.HttpRequestParser(self)
            self.on_message_complete()

    def close(self) -> None:
        if self.exchange is not None:
            self.exchange.close()
        vars(self).clear()  # The parser and the listener both refer back to this.

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Java and `curl --http2` offer HTTP/2. The parser then skips the body, so it reads the request again."""
        if self._headers.pop(b"upgrade", None) is None:
            raise Fault("this is not a proxy", Status.WRONG_METHOD)
        lines = [b"%s %s HTTP/1.1" % (self._parser.get_method(), self._url), *map(b": ".join, self._headers.items())]
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        self.feed(b"\r\n".join([*lines, b"", rest]))

    def on_url(self, piece: bytes) -> None:
        self.has_begun = True
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.exchange is None:  # Trailers are dropped.
            self._headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        url = self._url
        path = url.partition(b"?")[0] if url.startswith(b"/") else httptools.parse_url(url).path or b"/"
        request = Request(parser.get_method().decode(), path.decode(errors="replace"), self._headers)
        self.exchange = exchange = Exchange(self._routes, request)
        exchange.is_last = not parser.should_keep_alive()
        self._url, self._headers, self._head_bytes = b"", {}, 0
        self._listener.on_head(exchange)

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self.exchange is not None:
            self.exchange.receive(piece)

    def on_message_complete(self) -> None:
        exchange, self.exchange = self.exchange, None
        if exchange is not None:
            self.has_begun, self._head_bytes = False, 0
            self._listener.on_request(exchange)
