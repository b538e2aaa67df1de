"""The protocol's REST side, as a client."""

import contextlib
from typing import Any
from urllib.parse import quote

import attrs
import numpy as np

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Error, InputError
from dagserve.serving.faults import Fault
from dagserve.serving.json_body import parse_object
from dagserve.serving.limits import Limits
from dagserve.serving.oip.body import HEADER_LENGTH, join_body, split_body
from dagserve.serving.remote.connections import Connections, Reply
from dagserve.serving.remote.link import Absent, Description, Payload, Unavailable, Unsupported, refusal
from dagserve.serving.remote.target import Address, Target
from dagserve.serving.tensors import STRINGS, Buffer
from dagserve_ext.http_exchange import SMALL_BODY
from dagserve_ext.oip_entries import parameters_in, read_tensors, write_tensor
from dagserve_ext.signature import Binder
from dagserve_ext.wire_tensors import to_bytes

_ERROR_LIMITS = Limits(max_json_bytes=2**16)
_as_bytes = Binder({"output": TensorSpec(object)})


class RestLink:
    def __init__(self, address: Address, target: Target) -> None:
        self._connections = Connections(address, target)
        self._limits = Limits(max_json_bytes=target.max_reply_bytes)
        self._server_path = f"{address.prefix}/v2".encode()
        version = "" if target.version is None else f"/versions/{quote(str(target.version), safe='')}"
        self._model_path = self._server_path + f"/models/{quote(target.model, safe='')}{version}".encode()
        host = address.authority.removesuffix(":443" if address.is_secure else ":80")
        token = "" if target.token is None else f"Authorization: Bearer {target.token}\r\n"
        self._headers = f"Host: {host}\r\nUser-Agent: dagserve\r\nAccept-Encoding: identity\r\n{token}".encode()
        # Most calls are laid out like the one before, and need no JSON written or read.
        self._last_layout: object = None
        self._last_start = b""
        self._last_reply: _ReplyLayout | None = None

    async def describe(self) -> Description:
        await self._get(self._model_path + b"/ready")
        return Description.of(await self._metadata(self._server_path), await self._metadata(self._model_path))

    async def infer(self, request: Payload, description: Description, seconds: float | None) -> Payload:
        reply = await self._connections.exchange(self._write(request, "binary_tensor_data" in description.extensions))
        if reply.status != 200:
            raise _error_in(reply)
        if self._last_reply is not None and self._last_reply.fits(reply):
            return self._last_reply.read(reply.body)
        return self._read(reply)

    def close(self) -> None:
        self._connections.close()

    def _write(self, request: Payload, is_binary: bool) -> list[Buffer]:
        tensors = request.tensors
        layout = is_binary, request.parameters, [(name, each.dtype, each.shape) for name, each in tensors.items()]
        if layout == self._last_layout:
            return [self._last_start, *map(to_bytes, tensors.values())]
        blobs: list[Buffer] | None = [] if is_binary else None
        try:
            content: dict[str, Any] = {"inputs": [write_tensor(*each, blobs) for each in tensors.items()]}
        except Fault as cause:
            raise InputError(f"the server takes only JSON, and {cause}") from None
        if parameters := request.parameters | ({"binary_data_output": True} if is_binary else {}):
            content["parameters"] = parameters
        parts, headers = join_body(content, blobs or [])
        headers.append((b"content-length", b"%d" % sum(map(len, parts))))
        head = self._head(b"POST", self._model_path + b"/infer", headers)
        if is_binary and len(parts[0]) < SMALL_BODY and not any(each.dtype.hasobject for each in tensors.values()):
            self._last_layout, self._last_start = layout, head + parts[0]
        return [head, *parts]

    def _read(self, reply: Reply) -> Payload:
        content, blobs = split_body(reply.body, reply.headers.get(HEADER_LENGTH), self._limits)
        try:
            payload = Payload(tensors := read_tensors(content, "outputs", blobs), dict(parameters_in(content)))
        except InputError as cause:
            raise Fault(str(cause)) from None
        for name, tensor in tensors.items():
            if tensor.dtype is STRINGS:  # JSON gives text, and a result must not depend on how it came.
                tensors[name] = _as_bytes(tensor)[0]
            elif tensor.base is not None and 2 * tensor.nbytes <= len(blobs):  # It would keep all the reply alive.
                tensors[name] = tensor.copy()
        self._last_reply = _ReplyLayout.of(reply, payload, len(blobs))
        return payload

    async def _metadata(self, path: bytes) -> dict[str, Any]:
        try:
            return parse_object(await self._get(path), self._limits)
        except (Absent, Unsupported):
            return {}

    async def _get(self, path: bytes) -> Buffer:
        reply = await self._connections.exchange([self._head(b"GET", path, [])])
        if reply.status != 200:
            raise _error_in(reply)
        return reply.body

    def _head(self, method: bytes, path: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
        lines = b"".join([b"%s: %s\r\n" % each for each in headers])
        return b"%s %s HTTP/1.1\r\n%s%s\r\n" % (method, path, self._headers, lines)


@attrs.define
class _ReplyLayout:
    """Where the tensors lie in a small reply that is all binary numbers. The same JSON means the same places."""

    header_length: bytes | None
    size: int
    text: bytes
    parameters: dict[str, Any]
    places: dict[str, tuple[tuple[int, ...], np.dtype[Any], int]]

    @classmethod
    def of(cls, reply: Reply, payload: Payload, binary_size: int) -> "_ReplyLayout | None":
        start = at = len(reply.body) - binary_size
        places = {}
        for name, tensor in payload.tensors.items():
            if tensor.dtype.kind not in "iuf":
                return None
            places[name] = tensor.shape, tensor.dtype, at
            at += tensor.nbytes
        if at != len(reply.body) or at > SMALL_BODY:
            return None
        return cls(reply.headers.get(HEADER_LENGTH), at, bytes(reply.body[:start]), payload.parameters, places)

    def fits(self, reply: Reply) -> bool:
        return (
            len(reply.body) == self.size
            and reply.headers.get(HEADER_LENGTH) == self.header_length
            and bytes(reply.body[: len(self.text)]) == self.text
        )

    def read(self, body: Buffer) -> Payload:
        tensors = {name: np.ndarray(shape, dtype, body, at).copy() for name, (shape, dtype, at) in self.places.items()}
        return Payload(tensors, self.parameters)


def _error_in(reply: Reply) -> Exception:
    if 300 <= reply.status < 400:
        where = reply.headers.get(b"location", b"")[:200].decode(errors="replace")
        return Error(f"it redirects to {where!r}, and redirects are not followed")
    with contextlib.suppress(Fault):
        content = parse_object(reply.body, _ERROR_LIMITS)
        if cause := content.get("error") or content.get("detail"):
            return refusal(reply.status, str(cause))
        if content.get("ready") is False:
            return Unavailable("the model is not ready")
    return refusal(reply.status, f"HTTP {reply.status} {bytes(reply.body[:200]).decode(errors='replace')}".strip())
