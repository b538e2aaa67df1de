"""`ds.asgi` under uvicorn, alone and mounted in FastAPI."""

import asyncio
import contextlib
import json
import socket
import threading
import types

import fastapi
import pytest
import uvicorn

import dagserve as ds
from tests.core.support import Hold, double, eventually
from tests.serving.raw_http import Wire, head, post
from tests.serving.support import fetch, infer, infer_body, pending


@contextlib.contextmanager
def running(app, **settings):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield types.SimpleNamespace(port=listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("root_path", ["", "/behind/proxy"])
def test_it_mounts_in_fastapi_beside_the_users_routes(root_path):
    app, step = fastapi.FastAPI(), ds.op(double)
    app.mount("/ml/é", ds.asgi({"a/b": step}))

    @app.get("/own")
    async def own():
        return await step.acall(21)

    with running(app, root_path=root_path) as server:
        for size in 1, 100_000:
            status, reply = fetch(server, "/ml/%C3%A9/v2/models/a%2Fb/infer", infer_body(x=[3] * size))
            assert (status, reply["outputs"][0]["data"]) == (200, [6] * size)
        assert fetch(server, "/ml/%C3%A9/v1/models/a%2Fb:predict", {"instances": [1]}) == (200, {"predictions": [2]})
        assert "no model is named 'c'" in fetch(server, "/ml/%C3%A9/v2/models/c")[1]["error"]
        assert fetch(server, "/own") == (200, 42)


def test_the_token_and_the_limits_hold():
    with running(ds.asgi(double, token="t", max_request_bytes=200)) as server:
        assert infer(server, "double", x=1)[0] == 401
        for size, status in (1, 200), (100, 413):
            body = json.dumps(infer_body(x=[1] * size)).encode()
            start = head("double", "Authorization: Bearer t", "Transfer-Encoding: chunked")
            with Wire(server, b"%s%x\r\n%s\r\n0\r\n\r\n" % (start, len(body), body)) as wire:
                assert wire.reply()[0] == status


def test_a_disconnect_drops_the_queued_call():
    hold = Hold()
    step = ds.op(hold, replicas=1)
    first = hold.occupy(step, 0)
    with running(ds.asgi({"held": step})) as server:
        with Wire(server, post("held", value=1)):
            eventually(lambda: pending(step) == 2)
        eventually(lambda: pending(step) == 1)
        hold.finish([first])
        assert (infer(server, "held", value=2), hold.seen) == ({"output": 2}, [0, 2])


PATH = "/v1/models/double:predict"


@pytest.mark.parametrize(
    "scope",
    [
        {"path": PATH},
        {"path": PATH, "raw_path": b"/before/it/was/rewritten"},
        {"path": f"/ml{PATH}", "root_path": "/proxy/ml", "app_root_path": "/proxy"},
        {"path": PATH, "headers": [(b"content-length", b"3")]},
        {"path": PATH, "headers": [(b"content-length", b"100000")]},
    ],
)
def test_what_other_servers_and_middleware_make_of_a_request(scope):
    sent = []

    async def receive_over_and_over():
        return {"type": "http.request", "body": b'{"instances": [1]}'}

    async def send(message):
        sent.append(message)

    app = ds.asgi(double)
    asyncio.run(app({"type": "http", "method": "POST", "headers": [], **scope}, receive_over_and_over, send))
    assert (json.loads(sent[1]["body"]), app._routes.budget._held) == ({"predictions": [2]}, 0)
