"""One HTTP request from its headers to its response. The server and the ASGI adapter both go through it."""

import asyncio
import math
import zlib

import numpy as np

from dagserve.serving.faults import Fault, Status, fault_of
from dagserve.serving.http.messages import Request, Response
from dagserve.serving.http.routes import Routes
from dagserve.serving.tensors import Buffer

SMALL_BODY = 2**16
_ALIGNMENT = 64
_DEFLATED_PIECE = 2**12  # It inflates to at most a thousand times that.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Exchange:
    """Creating it checks the headers, so a refused request's body is never kept. `close` must follow."""

    __slots__ = ("_gateway", "_held", "_pieces", "_route", "fault", "is_last", "missing", "request", "room")

    def __init__(self, routes: Routes, request: Request) -> None:
        self.request, self._gateway = request, routes.gateway
        self.fault: Fault | None = None
        self.is_last = False
        self.missing = 0
        """The bytes of a body of declared length that have not come yet."""
        self.room: memoryview | None = None
        """Where a large body goes, so that it can be read from the socket straight to where its tensors will lie."""
        self._pieces: bytearray | None = None
        self._held = 0
        try:
            self._route = routes.admit(request)
            self._read_headers(request.headers)
        except Exception as error:
            self.refuse(error)

    def _read_headers(self, headers: dict[bytes, bytes]) -> None:
        if (timeout := headers.get(b"x-request-timeout")) is not None:
            self.request.timeout = _seconds(timeout)
        if length := int(headers.get(b"content-length", 0)):
            self._hold("the body", length)
            self.missing = length
            if length > SMALL_BODY:
                self.request.body = self.room = ending_aligned(length)

    def receive(self, piece: bytes) -> None:
        if self.fault is not None:
            return
        if self.room is not None:
            self.room[: len(piece)] = piece
            self.filled(len(piece))
        elif len(piece) == self.missing and self._pieces is None:
            self.request.body, self.missing = piece, 0
        else:
            try:
                if self.missing:
                    self.missing -= len(piece)
                else:
                    self._hold("the body", len(piece))
                self._pieces = self._pieces or bytearray()
                self._pieces += piece
            except Exception as error:
                self.refuse(error)

    def filled(self, size: int) -> None:
        self.missing -= size
        self.room = self.room and self.room[size:]

    def refuse(self, error: BaseException) -> None:
        self.fault = Fault(str(fault := fault_of(error)), fault.status)  # A copy has no traceback to hold the body.
        self.close()

    async def respond(self) -> Response:
        request = self.request
        try:
            if self.fault is None:
                if self._pieces is not None:
                    request.body = memoryview(self._pieces)
                if encoding := request.headers.get(b"content-encoding"):
                    request.body = await self._inflate(encoding.lower(), request.body)
                response = await self._route.handle(request)
        except BaseException as error:  # An op may raise anything, even SystemExit or a CancelledError of its own.
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or task is None or task.cancelling():
                raise
            self.refuse(error)
        if self.fault is not None:
            response = Response.refusing(self.fault)
        self._gateway.replies["http", response.status] += 1
        return response

    def keep(self, size: int) -> None:
        """Count a response that its client has not read yet."""
        self._gateway.budget.take(size, own=None)
        self._held += size

    def close(self) -> None:
        if self._held:
            self._gateway.budget.give_back(self._held)
        self.request.body, self.room, self._pieces, self._held = b"", None, None, 0

    def _hold(self, what: str, size: int, beside: int = 0) -> None:
        self._gateway.limits.check_size(what, self._held - beside + size)
        self._gateway.budget.take(size, self._held)
        self._held += size

    async def _inflate(self, encoding: bytes, body: Buffer) -> Buffer:
        if encoding == b"identity":
            return body
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise Fault(f"the Content-Encoding may be gzip or deflate, not {encoding!r}", Status.UNKNOWN_ENCODING)
        inflater, inflated = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
        try:
            for start in range(0, len(body), _DEFLATED_PIECE):
                piece = inflater.decompress(body[start : start + _DEFLATED_PIECE])
                if inflater.unused_data:
                    break
                self._hold("the inflated body", len(piece), beside=len(body))
                inflated += piece
                await asyncio.sleep(0)  # Other requests go on meanwhile.
        except zlib.error as cause:
            raise Fault(f"the body is not valid {encoding.decode()}: {cause}") from None
        if not inflater.eof or inflater.unused_data:
            raise Fault(f"the body is not one whole {encoding.decode()} stream")
        return memoryview(inflated)


def _seconds(header: bytes) -> float:
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise Fault(f"X-Request-Timeout must be a number of seconds, not {header!r}")
    return seconds


def ending_aligned(size: int) -> memoryview:
    """Binary tensors follow JSON of any length, and end with the body."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -(block.ctypes.data + size) % _ALIGNMENT
    return block[start : start + size].data
