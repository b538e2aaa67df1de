"""How much a server accepts."""

import attrs

from dagserve.runtime.checks import positive_int
from dagserve.serving.faults import Fault, Status


@attrs.frozen(kw_only=True)
class Limits:
    max_request_bytes: int = attrs.field(default=256 * 2**20, validator=positive_int)
    """A body or message as sent, the same once inflated, and the tensors that it declares."""
    max_json_bytes: int = attrs.field(default=64 * 2**20, validator=positive_int)
    """The JSON in a body, which takes many times its size once parsed. It also bounds its lists and objects."""
    max_buffered_bytes: int = attrs.field(default=2**30, validator=positive_int)
    """All the requests that are being read or answered. Past it, new ones are refused as overload."""
    max_connections: int = attrs.field(default=4096, validator=positive_int)
    idle_timeout: float = attrs.field(default=75.0, validator=attrs.validators.gt(0))
    """Seconds that a connection may wait between requests, or stall in the middle of one."""

    def check_size(self, what: str, size: int) -> None:
        if size > self.max_request_bytes:
            raise Fault(f"{what} is over max_request_bytes, which is {self.max_request_bytes}", Status.TOO_LARGE)
