"""Which protocol answers a path."""

import functools
import sys

from dagserve.serving import metrics
from dagserve.serving.faults import Fault, Status, fault_of
from dagserve.serving.gateway import Gateway
from dagserve.serving.http.inflating import inflate
from dagserve.serving.http.messages import Request, Response, Route
from dagserve.serving.http.side_loop import SideLoop
from dagserve.serving.oip import rest as oip
from dagserve.serving.tfs import rest as tfs

_PROTOCOLS = [oip.route, tfs.route, metrics.route]
_REMEMBERED_PATHS = 256


class Routes:
    """What a compiled `Exchange` needs of the server."""

    fault_of = staticmethod(fault_of)
    inflate = staticmethod(inflate)
    refusing = Response.refusing

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.budget, self.replies = gateway, gateway.budget, gateway.replies
        self.max_request_bytes = min(gateway.limits.max_request_bytes, sys.maxsize)
        self.side_loop = SideLoop()
        self._find = functools.lru_cache(_REMEMBERED_PATHS)(functools.partial(_find, gateway))

    def admit(self, request: Request) -> Route:
        authorization = request.headers.get(b"authorization")
        try:
            route = self._find(request.path)
        except Fault:
            self.gateway.authorize(authorization)  # A stranger learns no names.
            raise
        if not route.is_public:
            self.gateway.authorize(authorization)
        if request.method != route.method and (request.method, route.method) != ("HEAD", "GET"):
            raise Fault(f"this path takes {route.method}, not {request.method}", Status.WRONG_METHOD)
        return route


def _find(gateway: Gateway, path: str) -> Route:
    for protocol in _PROTOCOLS:
        if route := protocol(gateway, path):
            return route
    raise Fault(f"nothing is at {path!r}; try POST /v2/models/NAME/infer or /v1/models/NAME:predict", Status.NOT_FOUND)
