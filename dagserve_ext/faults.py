"""What goes wrong with a served request, in terms that every protocol can express."""

import enum

from dagserve_ext.errors import Error

_LONGEST_MESSAGE = 1000  # It may quote a request, and gRPC carries it in a header.


class Status(enum.Enum):
    """Each has an HTTP status and the name of a gRPC code."""

    INVALID_ARGUMENT = 400, "INVALID_ARGUMENT"
    FAILED_PRECONDITION = 400, "FAILED_PRECONDITION"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED"
    NOT_FOUND = 404, "NOT_FOUND"
    WRONG_METHOD = 405, "UNIMPLEMENTED"
    TOO_SLOW = 408, "DEADLINE_EXCEEDED"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    UNKNOWN_ENCODING = 415, "UNIMPLEMENTED"
    OVERLOADED = 429, "RESOURCE_EXHAUSTED"
    HEADERS_TOO_LARGE = 431, "RESOURCE_EXHAUSTED"
    CANCELLED = 499, "CANCELLED"
    INTERNAL = 500, "INTERNAL"
    UNIMPLEMENTED = 501, "UNIMPLEMENTED"
    UNAVAILABLE = 503, "UNAVAILABLE"
    DEADLINE_EXCEEDED = 504, "DEADLINE_EXCEEDED"

    def __init__(self, http: int, grpc: str) -> None:
        self.http, self.grpc = http, grpc


class Fault(Error):
    """An error whose message is meant for the client."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
