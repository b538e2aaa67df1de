"""A message's large byte fields, kept out of protobuf, which would copy each twice in either direction."""

import contextlib
import itertools
from collections.abc import Iterable

from dagserve.backends.wire import read_fields
from dagserve.serving.faults import Fault, Status
from dagserve.serving.limits import Limits
from dagserve.serving.rpc.schema import Message
from dagserve.serving.tensors import Buffer

_WORTH_SPLITTING = 2**16
_MOST_FIELDS = 2**10


def parse_apart(kind: Message, data: bytes, number: int, limits: Limits | None = None) -> tuple[Message, list[Buffer]]:
    """A message of the class `kind`, and the items of its repeated bytes field `number`, perhaps as views of `data`."""
    most = len(data) if limits is None else limits.max_json_bytes  # Like JSON, it grows many times as it is parsed.
    rest, items = _split(data, number) if len(data) > min(_WORTH_SPLITTING, most) else (data, [])
    if len(rest) > most:
        raise Fault(
            f"raw contents aside, the message is over max_json_bytes, which is {most}; send the tensors raw",
            Status.TOO_LARGE,
        )
    message = kind.FromString(rest)
    return message, [*items, *getattr(message, kind.DESCRIPTOR.fields_by_number[number].name)]


def _split(data: bytes, number: int) -> tuple[bytes, list[Buffer]]:
    """At the first thing that is unusual it stops, and leaves the rest for protobuf to read or refuse."""
    view, tag = memoryview(data), _varint(number << 3 | 2)
    kept: list[Buffer] = []
    items: list[Buffer] = []
    at = 0
    with contextlib.suppress(ValueError, IndexError):
        for field, span in itertools.islice(read_fields(data, range(len(data))), _MOST_FIELDS):
            if not isinstance(span, range) or span.stop > len(data):
                break
            if field != number:
                kept.append(view[at : span.stop])
            elif data[at : span.start] == tag + _varint(len(span)):
                items.append(view[span.start : span.stop])
            else:
                break
            at = span.stop
    return b"".join([*kept, view[at:]]) if items else data, items


def serialize_with(message: Message, number: int, items: Iterable[Buffer]) -> bytes:
    """The message with `items` as its repeated bytes field `number`."""
    return b"".join([message.SerializeToString(), *(part for item in items for part in as_field(number, item))])


def as_field(number: int, *parts: Buffer) -> list[Buffer]:
    """The parts of a bytes or message field, which need not be joined until the outermost message is."""
    return [_varint(number << 3 | 2) + _varint(sum(map(len, parts))), *parts]


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
