"""A gRPC request's bytes as a message, if that would not take too much memory."""

from collections.abc import Container, Iterator

from dagserve.backends.wire import read_fields
from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import Limits
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tfs.messages import INPUTS, MAP_VALUE, TENSOR_FIELDS, api

_PLAIN = {
    TENSOR_FIELDS[name]
    for name in ("tensor_content", "string_val", "float_val", "double_val", "scomplex_val", "dcomplex_val")
}
_MOST_FIELDS = 2**14


def parse(kind: Message, data: bytes, limits: Limits) -> Message:
    """Like JSON, integers and small messages grow many times as they are parsed, so they share its limit."""
    excess = len(data) - limits.max_json_bytes
    if excess > 0 and (kind is not api.PredictRequest or _plain_size(data) < excess):
        raise Fault(
            f"tensor_content, floats and string_val aside, the message is over max_json_bytes, "
            f"which is {limits.max_json_bytes}",
            Status.TOO_LARGE,
        )
    return kind.FromString(data)


def _plain_size(data: bytes) -> int:
    """How much of a PredictRequest is known to be values that are only copied."""
    allowance = iter(range(_MOST_FIELDS))

    def inside(span: range, numbers: Container[int]) -> Iterator[range]:
        for _, (number, value) in zip(allowance, read_fields(data, span), strict=False):
            if number in numbers and isinstance(value, range) and value.stop <= span.stop:
                yield value

    tensors = (tensor for entry in inside(range(len(data)), [INPUTS]) for tensor in inside(entry, [MAP_VALUE]))
    try:
        return sum(len(values) for tensor in tensors for values in inside(tensor, _PLAIN))
    except (ValueError, IndexError):
        return 0
