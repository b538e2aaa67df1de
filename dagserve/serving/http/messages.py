"""An HTTP request and its response, whichever server carries them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import attrs

from dagserve.serving.faults import Fault, Status
from dagserve.serving.tensors import Buffer
from dagserve_ext.http_exchange import Request
from dagserve_ext.json_writer import dump

__all__ = ["Request", "Response", "Route"]

JSON = (b"content-type", b"application/json")


@attrs.define
class Response:
    parts: Sequence[Buffer]
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = (JSON,)

    @classmethod
    def json(cls, content: Any, status: int = 200) -> "Response":
        return cls((dump(content),), status)

    @classmethod
    def refusing(cls, fault: Fault) -> "Response":
        """Both protocols spell an error alike."""
        response = cls.json({"error": str(fault)}, fault.status.http)
        if fault.status is Status.UNAUTHENTICATED:
            response.headers = (JSON, (b"www-authenticate", b"Bearer"))
        return response


Handler: TypeAlias = Callable[[Request], Awaitable[Response]]


@attrs.frozen
class Route:
    """What a path leads to. Each protocol has a function `route(gateway, path) -> Route | None`."""

    method: str
    handle: Handler
    is_public: bool = False
    json_size: Callable[[Request], int] = lambda request: len(request.body)
    """How much of a body is JSON, which takes far longer to decode than binary tensors."""
