"""The HTTP routes as an ASGI application, for a server of the user's own."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import quote

from dagserve.serving.gateway import Gateway
from dagserve.serving.http.messages import Response
from dagserve.serving.http.routes import Routes
from dagserve_ext.http_exchange import Exchange

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]


class Application:
    """Made by `ds.asgi`."""

    def __init__(self, gateway: Gateway) -> None:
        self._routes = Routes(gateway)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._answer(scope, receive, send)
        elif scope["type"] == "lifespan":
            for event in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{event}.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _answer(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._routes, scope["method"], _path_below_root(scope), dict(scope["headers"]))
        try:
            response = await _read_and_respond(exchange, receive)
            if response is not None:
                body = b"".join(response.parts)
                headers = [*response.headers, (b"content-length", b"%d" % len(body))]
                await send({"type": "http.response.start", "status": response.status, "headers": headers})
                await send({"type": "http.response.body", "body": body})
        finally:
            exchange.close()


async def _read_and_respond(exchange: Exchange, receive: Receive) -> Response | None:
    """None if the client goes first."""
    while exchange.fault is None:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        if piece := message.get("body"):
            exchange.receive(piece)
        if not message.get("more_body"):
            break
    if exchange.fault is not None:
        return await exchange.respond()
    responding, leaving = asyncio.ensure_future(exchange.respond()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        return responding.result() if responding.done() else None
    finally:
        responding.cancel()
        leaving.cancel()


def _path_below_root(scope: Message) -> str:
    """The raw path, in which a slash inside a name is still told from those between names."""
    raw: str = (
        scope["raw_path"].partition(b"?")[0].decode(errors="replace") if scope.get("raw_path") else quote(scope["path"])
    )
    root = scope.get("root_path", "").rstrip("/")
    if not scope["path"].startswith(f"{root}/"):
        return raw
    return "/" + raw.split("/", root.count("/") + 1)[-1]
