"""The HTTP routes as an ASGI application, for a server of the user's own."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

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
        refusal: Response = await exchange.respond()
        return refusal
    responding: asyncio.Task[Response] = asyncio.create_task(exchange.respond())
    leaving = asyncio.create_task(_gone(receive))
    try:
        await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        return responding.result() if responding.done() else None
    finally:
        responding.cancel()
        leaving.cancel()


async def _gone(receive: Receive) -> None:
    if (await receive())["type"] != "http.disconnect":  # Middleware that has read the body may give it over and over.
        await asyncio.Event().wait()


def _path_below_root(scope: Message) -> str:
    """Percent-encoded as it came, so that a slash inside a name is still told from those between names."""
    path, raw = scope["path"], (scope.get("raw_path") or b"").partition(b"?")[0].decode(errors="replace")
    if unquote(raw) != path:  # The server gives none, or middleware has rewritten the path.
        raw = quote(path, safe="/:")
    whole = scope.get("root_path", "").rstrip("/")
    for root in whole, whole.removeprefix(scope.get("app_root_path", "").rstrip("/")):  # A proxy may have cut its part.
        if path.startswith(f"{root}/"):
            return "/" + raw.split("/", root.count("/") + 1)[-1]
    return raw
