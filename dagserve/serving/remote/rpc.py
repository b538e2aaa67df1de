"""The protocol's gRPC side, as a client. It does without `grpc.aio`, which misbehaves on a second event loop."""

import asyncio
import contextlib
import functools
import os
from typing import Any

import grpc  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dagserve.errors import Error, InputError
from dagserve.serving.faults import Fault
from dagserve.serving.oip.contents import read_parameters, read_tensors, write_parameters, write_tensors
from dagserve.serving.oip.messages import RAW_INPUTS, RAW_OUTPUTS, SERVICE, messages
from dagserve.serving.remote.link import Description, Lost, Payload, Unavailable, Unsupported, refusal
from dagserve.serving.remote.target import Address, Target
from dagserve.serving.rpc.framing import parse_apart, serialize_with
from dagserve.serving.rpc.schema import Message

_LARGEST_OPTION = 2**31 - 1
_processes: set[int] = set()  # That have opened a channel. A forked child finds its parent here.


class _Channel:
    """One that has failed is replaced, since it would wait ever longer before it tried to connect again."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self.method = functools.cache(lambda name: channel.unary_unary(f"/{SERVICE}/{name}"))
        self._users = 1

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        """Closing cancels the calls under way, which a server that is draining would still answer."""
        self._users -= 1
        if not self._users:
            self._channel.close()


class RpcLink:
    def __init__(self, address: Address, target: Target) -> None:
        self._address, self._target = address, target
        self._model = {"name": target.model, "version": "" if target.version is None else str(target.version)}
        self._metadata = None if target.token is None else (("authorization", f"Bearer {target.token}"),)
        self._channel: _Channel | None = None
        self._roots = None
        if address.is_secure and target.tls_ca is not None:
            target.tls_context()  # grpcio would not say what is wrong with the file.
            self._roots = target.tls_ca.read_bytes()

    async def describe(self) -> Description:
        server: dict[str, Any] = {}
        model = {}
        with contextlib.suppress(Unsupported):
            server["extensions"] = (await self._ask("ServerMetadata")).extensions
        with contextlib.suppress(Unsupported):
            found = await self._ask("ModelMetadata", **self._model)
            for side in ("inputs", "outputs"):
                model[side] = [
                    {"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in getattr(found, side)
                ]
        with contextlib.suppress(Unsupported):
            if not (await self._ask("ModelReady", **self._model)).ready:
                raise Unavailable("the model is not ready")
        return Description.of(server, model)

    async def infer(self, request: Payload, description: Description, seconds: float | None) -> Payload:
        message = messages.ModelInferRequest(model_name=self._model["name"], model_version=self._model["version"])
        write_parameters(message, request.parameters)
        data = serialize_with(message, RAW_INPUTS, write_tensors(message.inputs, request.tensors))
        data = await self._call("ModelInfer", data, seconds)
        try:
            reply, raws = parse_apart(messages.ModelInferResponse, data, RAW_OUTPUTS)
            return Payload(read_tensors(reply.outputs, raws), read_parameters(reply))
        except (DecodeError, InputError) as cause:
            raise Fault(str(cause)) from None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.release()

    async def _ask(self, name: str, /, **fields: str) -> Message:
        try:
            data = await self._call(name, getattr(messages, f"{name}Request")(**fields).SerializeToString(), None)
        except asyncio.CancelledError:
            self.close()  # It took too long. If the network has forgotten the connection, TCP takes minutes to say so.
            raise
        return getattr(messages, f"{name}Response").FromString(data)

    async def _call(self, name: str, data: bytes, seconds: float | None) -> bytes:
        """grpcio itself sends a call again if it knows that the server never saw it."""
        channel = self._channel = self._channel or self._open()
        channel.hold()
        try:
            call = channel.method(name).future(data, seconds, self._metadata)
            await _finished(call)
        finally:
            channel.release()
        if (code := call.code()) is grpc.StatusCode.OK:
            return call.result()  # type: ignore[no-any-return]
        details = call.details() or ""
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "CLIENT: Received message larger" in details:
            raise self._target.reply_too_large()
        error = refusal(code.name, details)
        if type(error) in (Unavailable, Lost) and channel is self._channel:
            self.close()
        raise error

    def _open(self) -> _Channel:
        if _processes - {os.getpid()}:
            raise Error("gRPC was in use before a fork, and does not work after it; use http:// or spawn the process")
        _processes.add(os.getpid())
        options = {
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.max_receive_message_length": min(self._target.max_reply_bytes, _LARGEST_OPTION),
        }.items()
        name = f"dns:///{self._address.authority}"
        if self._address.is_secure:
            return _Channel(grpc.secure_channel(name, grpc.ssl_channel_credentials(self._roots), list(options)))
        return _Channel(grpc.insecure_channel(name, list(options)))


async def _finished(call: Any) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    call.add_done_callback(wake)
    try:
        await done.wait()
    except BaseException:
        call.cancel()
        raise
