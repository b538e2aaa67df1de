"""How a protocol lists its methods. Each has a mapping `METHODS`, from "/package.Service/Name" to a `Method`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from dagserve.serving.endpoint import Inference
from dagserve.serving.faults import Fault
from dagserve.serving.gateway import Gateway
from dagserve.serving.rpc.schema import Message

Reply: TypeAlias = Message | bytes


@attrs.define
class Work:
    """What a request asks of steps. The server runs them in turn, under the call's deadline."""

    inferences: Sequence[Inference]
    encode: Callable[..., Reply]
    """Given the `Answer` of each."""
    release: Callable[[], None] | None = None
    """Called once, however the work ends."""


@attrs.frozen
class Method:
    read: Callable[[bytes], Any]
    """Usually a message class's `FromString`."""
    handle: Callable[[Gateway, Any], Reply | Work]
    """It never blocks, and refuses by raising a `Fault`."""
    is_public: bool = False
    reply_to_failure: Callable[[bytes, Fault], Reply] | None = None
    """Only for a stream of requests, each answered in turn, which goes on after one that fails."""

    @property
    def is_stream(self) -> bool:
        return self.reply_to_failure is not None
