"""The bytes that requests hold, on every port of a server."""

from dagserve_ext.faults import Fault, Status


cdef class Budget:
    def __init__(self, Py_ssize_t total):
        self.total = total

    cpdef int take(self, Py_ssize_t size, own=0) except -1:
        """`own` is what this request has taken already. A request that is alone always fits, as does `own=None`."""
        # The room that each leaves spare keeps a few large, slow uploads from shutting out every small request.
        if own is not None and size + size // 8 > self.total - self._held and self._held != own:
            raise Fault(f"the server already holds max_buffered_bytes ({self.total}) of requests", Status.OVERLOADED)
        self._held += size

    cpdef int give_back(self, Py_ssize_t size) except -1:
        self._held -= size
