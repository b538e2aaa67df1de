"""The body of a REST request or reply: JSON, and after it the bytes of any tensors that go as binary."""

from typing import Any

from dagserve.serving.faults import Fault
from dagserve.serving.http.messages import JSON
from dagserve.serving.json_body import parse_object
from dagserve.serving.limits import Limits
from dagserve.serving.tensors import Buffer
from dagserve_ext.json_writer import dump

HEADER_LENGTH = b"inference-header-content-length"


def json_size(body: Buffer, header_length: bytes | None) -> int:
    if header_length is None:
        return len(body)
    if not header_length.isdigit() or len(header_length) > 19 or int(header_length) > len(body):
        raise Fault(f"Inference-Header-Content-Length must be a number from 0 to the body's {len(body)} bytes")
    return int(header_length)


def split_body(body: Buffer, header_length: bytes | None, limits: Limits) -> tuple[dict[str, Any], Buffer]:
    if header_length is None:
        return parse_object(body, limits, ("data",)), b""
    whole, length = memoryview(body), json_size(body, header_length)
    return parse_object(whole[:length], limits, ("data",)), whole[length:]


def join_body(content: dict[str, Any], blobs: list[Buffer]) -> tuple[list[Buffer], list[tuple[bytes, bytes]]]:
    """The parts of a body, and its headers."""
    text = dump(content)
    if not blobs:
        return [text], [JSON]
    return [text, *blobs], [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(text))]
