"""The bytes of one connection as a series of exchanges. llhttp does the parsing, and calls the `on_` methods."""

import httptools

from dagserve_ext.faults import Fault, Status

cdef Py_ssize_t MAX_HEAD_BYTES = 65536


cdef class Reader:
    cdef int start_reading(self) except -1:
        self.parser, self.url, self.headers = httptools.HttpRequestParser(self), b"", {}

    cdef int feed(self, data) except -1:
        """After a `Fault`, the rest of the connection cannot be read."""
        self.head_bytes += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self.decline_upgrade() + bytes(data[upgrade.args[0]:])
            except httptools.HttpParserError as cause:
                raise Fault(f"this is not valid HTTP/1.1: {cause.__context__ or cause}") from None
        if self.head_bytes > MAX_HEAD_BYTES:
            raise Fault(f"the headers are over {MAX_HEAD_BYTES} bytes", Status.HEADERS_TOO_LARGE)

    cdef int filled(self, Py_ssize_t size) except -1:
        """Bytes went straight into the exchange's room, which the parser does not know of."""
        self.exchange.filled(size)
        if not self.exchange.missing:
            self.start_reading()
            self.on_message_complete()

    cdef bytes decline_upgrade(self):
        """Java and `curl --http2` offer HTTP/2. The parser then skips the body, so give it the head again, without that."""
        if self.headers.pop(b"upgrade", None) is None:
            raise Fault("this is not a proxy", Status.WRONG_METHOD)
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url), *map(b": ".join, self.headers.items())]
        self.start_reading()
        return b"\r\n".join([*lines, b"", b""])

    cdef int head_came(self, Exchange exchange) except -1:
        raise NotImplementedError

    cdef int request_came(self, Exchange exchange) except -1:
        raise NotImplementedError

    def on_url(self, bytes piece):
        self.has_begun = True
        self.url += piece

    def on_header(self, bytes name, bytes value):
        if self.exchange is None:  # Trailers are dropped.
            self.headers[name.lower()] = value.strip()

    def on_headers_complete(self):
        if self.parser.should_upgrade():
            return
        cdef Exchange exchange = Exchange.__new__(Exchange)
        cdef bytes path = self.url.partition(b"?")[0] if self.url.startswith(b"/") else httptools.parse_url(self.url).path
        exchange.method, exchange.headers = self.parser.get_method().decode(), self.headers
        exchange.path = (path or b"/").decode(errors="replace")
        exchange.is_last = not self.parser.should_keep_alive()
        exchange.open(self.routes)
        self.exchange, self.url, self.headers, self.head_bytes = exchange, b"", {}, 0
        self.head_came(exchange)

    def on_body(self, bytes piece):
        self.head_bytes = 0
        if self.exchange is not None:
            self.exchange.receive(piece)

    def on_message_complete(self):
        cdef Exchange exchange = self.exchange
        if exchange is not None:
            self.exchange, self.has_begun, self.head_bytes = None, False, 0
            self.request_came(exchange)
