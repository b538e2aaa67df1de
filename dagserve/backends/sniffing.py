"""Tells binary protobufs apart by their first fields, since none has a magic number."""

import contextlib
import itertools
import re
from collections.abc import Callable

import attrs

from dagserve.backends.wire import FileBytes, read_fields


@attrs.frozen
class Span:
    """A span of a file, read as a protobuf of unknown type. A span that is cut short still shows its first fields."""

    content: FileBytes
    start: int
    stop: int

    def field(self, number: int) -> "Span | int | None":
        with contextlib.suppress(ValueError, IndexError):
            for found, value in itertools.islice(read_fields(self.content, range(self.start, self.stop)), 16):
                if found == number and isinstance(value, int):
                    return value
                if found == number and isinstance(value, range):
                    return Span(self.content, value.start, min(value.stop, self.stop))
        return None

    def has(self, number: int, test: "Callable[[Span], object]") -> bool:
        child = self.field(number)
        return isinstance(child, Span) and bool(test(child))

    def is_name(self) -> bool:
        return bool(re.fullmatch(rb"[\w.][\w./>:-]*", self.content[self.start : min(self.stop, self.start + 256)]))


def is_graph(span: Span) -> bool:
    return span.has(1, lambda node: node.has(1, Span.is_name) and node.has(2, Span.is_name))


def is_meta_graph(span: Span) -> bool:
    return span.has(2, is_graph)


def is_saved_model(span: Span) -> bool:
    return span.has(2, is_meta_graph)


def is_onnx(span: Span) -> bool:
    return span.field(1) in range(1, 100) and isinstance(span.field(7), Span)  # A version, and a graph.
