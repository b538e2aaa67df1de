"""The protocol's REST side, as a client."""

import contextlib
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Error, InputError
from dagserve.serving.faults import Fault
from dagserve.serving.json_tensors import parse_object
from dagserve.serving.limits import Limits
from dagserve.serving.oip.body import HEADER_LENGTH, join_body, parameters_in, read_tensors, split_body, write_tensor
from dagserve.serving.remote.connections import Connections, Reply
from dagserve.serving.remote.link import Absent, Description, Payload, Unavailable, Unsupported, refusal
from dagserve.serving.remote.target import Address, Target
from dagserve.serving.tensors import STRINGS, Buffer
from dagserve_ext.signature import Binder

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

    async def describe(self) -> Description:
        await self._send(b"GET", self._model_path + b"/ready")
        return Description.of(await self._metadata(self._server_path), await self._metadata(self._model_path))

    async def _metadata(self, path: bytes) -> dict[str, Any]:
        try:
            return parse_object((await self._send(b"GET", path)).body, self._limits)
        except (Absent, Unsupported):
            return {}

    async def infer(self, request: Payload, description: Description, seconds: float | None) -> Payload:
        blobs: list[Buffer] | None = None
        if "binary_tensor_data" in description.extensions:
            blobs, request.parameters["binary_data_output"] = [], True
        try:
            content: dict[str, Any] = {"inputs": [write_tensor(*each, blobs) for each in request.tensors.items()]}
        except Fault as cause:
            raise InputError(f"the server takes only JSON, and {cause}") from None
        if request.parameters:
            content["parameters"] = request.parameters
        reply = await self._send(b"POST", self._model_path + b"/infer", *join_body(content, blobs or []))
        content, rest = split_body(reply.body, reply.headers.get(HEADER_LENGTH), self._limits)
        try:
            tensors = read_tensors(content, "outputs", rest)
        except InputError as cause:
            raise Fault(str(cause)) from None
        for name, tensor in tensors.items():
            if tensor.dtype is STRINGS:  # JSON gives text, and a result must not depend on how it came.
                tensors[name] = _as_bytes(tensor)[0]
            elif tensor.base is not None and 2 * tensor.nbytes <= len(rest):  # It would keep all the reply alive.
                tensors[name] = tensor.copy()
        return Payload(tensors, dict(parameters_in(content)))

    def close(self) -> None:
        self._connections.close()

    async def _send(
        self, method: bytes, path: bytes, parts: Sequence[Buffer] = (), headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> Reply:
        lines = [b"%s %s HTTP/1.1\r\n" % (method, path), self._headers, *[b"%s: %s\r\n" % each for each in headers]]
        lines.append(b"Content-Length: %d\r\n\r\n" % sum(map(len, parts)) if parts else b"\r\n")
        reply = await self._connections.exchange([b"".join(lines), *parts])
        if reply.status != 200:
            raise _error_in(reply)
        return reply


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
