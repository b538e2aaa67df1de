"""What REST and gRPC both do for a `Remote`, and the ways in which that fails."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Error, InputError, Overloaded
from dagserve.serving.faults import BEGUN, Fault
from dagserve.serving.tensors import Tensor
from dagserve_ext.wire_tensors import dtype_of

_LONGEST_MESSAGE = 2000


@attrs.frozen
class Description:
    """What a server says of itself and of the model."""

    extensions: frozenset[str]
    inputs: Mapping[str, TensorSpec | None]
    outputs: Mapping[str, TensorSpec | None]

    @classmethod
    def of(cls, server: Mapping[str, Any], model: Mapping[str, Any]) -> "Description":
        try:
            extensions = frozenset(server.get("extensions") or ())
            return cls(extensions, _specs(model.get("inputs") or ()), _specs(model.get("outputs") or ()))
        except (TypeError, LookupError, AttributeError) as cause:
            raise Fault(f"its metadata is malformed: {cause!r}") from None


def _specs(entries: Sequence[Mapping[str, Any]]) -> dict[str, TensorSpec | None]:
    return {str(entry["name"]): _spec(entry) for entry in entries}


def _spec(entry: Mapping[str, Any]) -> TensorSpec | None:
    try:
        dtype = dtype_of("", entry.get("datatype"))
    except Fault:
        return None
    return TensorSpec(dtype, [None if size < 0 else size for size in entry.get("shape") or ()])


@attrs.define
class Payload:
    """A request or a reply."""

    tensors: dict[str, Tensor]
    parameters: dict[str, Any]


class Link(Protocol):
    """It lives on one event loop. A reply that makes no sense is a `Fault`."""

    async def describe(self) -> Description:
        """It fails unless the model is ready."""

    async def infer(self, request: Payload, description: Description, seconds: float | None) -> Payload: ...
    def close(self) -> None: ...


class Unavailable(Error):
    """This server cannot take the call, but another might."""


class Lost(Unavailable):
    """It gave no answer, but may have begun the call."""


class Busy(Unavailable):
    pass


class Absent(Unavailable):
    """The server has no such model, or no such route."""


class Unsupported(Error):
    pass


_KINDS: dict[int | str, type[Exception]] = {
    **dict.fromkeys((400, 413, 422, "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), InputError),
    **dict.fromkeys((429, "RESOURCE_EXHAUSTED"), Busy),
    **dict.fromkeys((404, "NOT_FOUND"), Absent),
    **dict.fromkeys((408, 503), Unavailable),
    **dict.fromkeys((502, "UNAVAILABLE", "CANCELLED"), Lost),  # gRPC says the same of a connection that broke.
    **dict.fromkeys((504, "DEADLINE_EXCEEDED"), TimeoutError),
    **dict.fromkeys((405, 501, "UNIMPLEMENTED"), Unsupported),
}
# Where one code has two meanings, and only the words tell them apart.
_BY_WORDS: dict[tuple[type[Exception], str], type[Exception]] = {
    (Busy, BEGUN): Overloaded,
    (Unavailable, BEGUN): Lost,
    (Lost, BEGUN): Lost,
    (Unavailable, "before this request finished"): Lost,
    (Unavailable, "before this call finished"): Lost,
    (Unavailable, "reset before headers"): Lost,  # Envoy
    (Lost, "is closed; call start()"): Unavailable,
    (Lost, "while this call waited for its turn"): Unavailable,
    (Lost, "failed to connect to all addresses"): Unavailable,  # gRPC
    (Lost, "errors resolving"): Unavailable,  # gRPC
    (Lost, "no healthy upstream"): Unavailable,  # Envoy
    (Lost, "Server not ready"): Unavailable,  # Triton
    (Lost, "Exceeds maximum queue size"): Busy,  # Triton
    (Unavailable, "Exceeds maximum queue size"): Busy,
    (InputError, "Request for unknown model"): Absent,  # Triton
    (Busy, "larger than max"): InputError,  # gRPC
    (Busy, "is over max_"): InputError,
}


def refusal(code: int | str, message: str) -> Exception:
    """The error for an HTTP status or the name of a gRPC code."""
    kind = _KINDS.get(code, Error)
    kind = next((meant for (said, words), meant in _BY_WORDS.items() if said is kind and words in message), kind)
    if code == message == "CANCELLED":  # How gRPC sheds the calls that it has not yet handed to the server's code.
        kind = Unavailable
    if code in (401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"):
        message = f"check token= ({message})"
    return kind(message[:_LONGEST_MESSAGE] or f"the status was {code}")
