"""One HTTP request from its headers to its response. The server and the ASGI adapter both go through it."""

import asyncio
import math

import numpy as np

from dagserve_ext.faults import Fault

cimport cython

SMALL_BODY = 65536
cdef Py_ssize_t ALIGNMENT = 64
cdef Py_ssize_t QUICK_JSON = 2**20, QUICK_BODY = 2**23  # More could hold up the loop's other requests for long.


cdef class Request:
    def __init__(self, str method, str path, dict headers, body=b"", timeout=None):
        self.method, self.path, self.headers, self.body, self.timeout = method, path, headers, body, timeout


@cython.final
cdef class Exchange(Request):
    """Opening it checks the headers, so a refused request's body is never kept. `close` must follow."""

    def __init__(self, routes, str method, str path, dict headers):
        self.method, self.path, self.headers = method, path, headers
        self.open(routes)
        self.close()  # ASGI middleware may have changed the body, so its declared length only serves to refuse early.
        self.missing = 0

    cdef int open(self, routes) except -1:
        self.routes, self.body = routes, b""
        self.budget, self.limit = routes.budget, routes.max_request_bytes
        try:
            self.route = routes.admit(self)
            if b"x-request-timeout" in self.headers:
                self.timeout = _seconds(self.headers[b"x-request-timeout"])
            if length := int(self.headers.get(b"content-length", 0)):
                self.hold("the body", length)
                self.missing = length
                if self.missing > SMALL_BODY:
                    self.body = self.room = ending_aligned(self.missing)
        except Exception as error:
            self.refuse(error)

    cpdef int receive(self, bytes piece) except -1:
        if self.fault is not None:
            return 0
        if self.room is not None:
            self.room[:len(piece)] = piece
            return self.filled(len(piece))
        if self.pieces is None and len(piece) == self.missing:
            self.body, self.missing = piece, 0
            return 0
        if self.missing:
            self.missing -= len(piece)
        else:
            try:
                self.hold("the body", len(piece))
            except Fault as fault:
                return self.refuse(fault)
        if self.pieces is None:
            self.pieces = bytearray()
        self.pieces += piece

    cdef int filled(self, Py_ssize_t size) except -1:
        self.missing -= size
        self.room = self.room[size:] if self.missing else None

    cdef bint ends_soon(self) except -1:
        """Whether to read past a refused request's body, and so keep the connection."""
        is_open_ended = b"expect" in self.headers or b"transfer-encoding" in self.headers
        return not is_open_ended and int(self.headers.get(b"content-length", 0)) <= SMALL_BODY

    cdef int refuse(self, error) except -1:
        fault = self.routes.fault_of(error)
        self.fault = Fault(str(fault), fault.status)  # A copy has no traceback to hold the body.
        self.close()

    async def respond(self):
        try:
            if self.fault is None:
                if self.pieces is not None:
                    self.body = memoryview(self.pieces)
                if b"content-encoding" in self.headers:
                    self.body = await self.routes.inflate(self)
                if self.routes.gateway.bindings.changed() and not self.route.is_public:
                    await asyncio.to_thread(self.routes.gateway.update)
                if self.is_slow_to_decode():
                    response = await self.routes.side_loop.run(self._handle_aside())
                else:
                    response = await self.route.handle(self)
        except BaseException as error:
            self.refuse_unless_cancelled(error)
        if self.fault is not None:
            response = self.routes.refusing(self.fault)
        self.routes.replies["http", response.status] += 1
        return response

    cdef bint is_slow_to_decode(self) except -1:
        cdef Py_ssize_t size = len(self.body)
        return size > QUICK_BODY or (size > QUICK_JSON and self.route.json_size(self) > QUICK_JSON)

    async def _handle_aside(self):
        """On another thread, so `close` may come at any time."""
        try:
            if self.body:
                return await self.route.handle(Request(self.method, self.path, self.headers, self.body, self.timeout))
        except BaseException as error:
            self.refuse_unless_cancelled(error)

    cdef int refuse_unless_cancelled(self, error) except -1:
        """An op may raise anything, even SystemExit or a CancelledError of its own."""
        if isinstance(error, GeneratorExit) or asyncio.current_task().cancelling():
            raise error
        self.refuse(error)

    cdef int keep(self, Py_ssize_t size) except -1:
        """Count a response that its client has not read yet."""
        self.budget.take(size, None)
        self.held += size

    cpdef int hold(self, str what, size, Py_ssize_t beside=0) except -1:
        """Count `size` more bytes of `what`. All that is held so far is part of it, but for `beside`."""
        if size > self.limit - (self.held - beside):
            self.routes.gateway.limits.check_size(what, self.held - beside + size)
        self.budget.take(size, self.held)
        self.held += size

    cpdef int close(self) except -1:
        self.budget.give_back(self.held)
        self.held = 0
        self.body, self.room, self.pieces = b"", None, None


cdef object _seconds(bytes header):
    try:
        seconds = float(header.decode())
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise Fault(f"X-Request-Timeout must be a number of seconds, not {header!r}")
    return seconds


def ending_aligned(Py_ssize_t size):
    """Room for a body whose binary tensors follow JSON of any length, and end with it."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -(block.ctypes.data + size) % ALIGNMENT
    return block[start:start + size].data
