"""HTTP itself: framing, limits, overload, and clients that go or stall."""

import gzip
import json
import random
import socket
import zlib

import numpy as np
import pytest

import dagserve as ds
from tests.core.support import Hold, double, eventually, same
from tests.serving.raw_http import Wire, head, post
from tests.serving.support import fetch, infer, infer_body, pending


def held_bytes(server):
    return server._gateway.budget._held


def chunked(body, size):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nTrailer: x\r\n\r\n"


@pytest.mark.parametrize("seed", range(3))
def test_pipelined_requests_are_answered_in_order_however_their_bytes_are_cut(serve, seed):
    server, rng = serve({"total": lambda x: x.sum()}), random.Random(seed)
    sizes = [rng.choice([1, 1, 1, 1, 300, 30_000]) for _ in range(150)]
    stream = b""
    for index, size in enumerate(sizes):
        body = json.dumps(infer_body(x=[index] * size)).encode()
        offer = rng.choice([(), (), ("Connection: Upgrade", "Upgrade: h2c")])
        if rng.random() < 0.7:
            stream += post("total", body, *offer)
        else:
            stream += head("total", "Transfer-Encoding: chunked", *offer) + chunked(body, rng.choice([7, 5000]))
    with Wire(server) as wire:
        while stream:
            cut = rng.choice([1, 10, 1000, 100_000])
            wire.send(stream[:cut])
            stream = stream[cut:]
        assert [wire.data() for _ in sizes] == [[index * size] for index, size in enumerate(sizes)]
    eventually(lambda: held_bytes(server) == 0)


def test_a_connection_outlives_a_refusal_but_not_connection_close(serve):
    server = serve({"double": double})
    with Wire(server, post("absent", x=1) + post("double", b"{") + b"HEAD /v2 HTTP/1.1\r\n\r\n") as wire:
        assert [wire.reply()[0], wire.reply()[0], wire.reply(has_body=False)[0]] == [404, 400, 200]
        wire.send(post("double", None, "Connection: close", x=1))
        assert wire.data() == [2] and wire.has_ended()
    with Wire(server, b"GET http://here/v2/health/live HTTP/1.0\r\n\r\n") as wire:
        assert wire.reply() == (200, {"live": True}) and wire.has_ended()


def test_a_client_that_asks_first_is_told_to_go_on_or_refused(serve):
    server = serve({"double": double})
    start, _, body = post("double", None, "Expect: 100-continue", x=4).partition(b"\r\n\r\n")
    with Wire(server, start + b"\r\n\r\n") as wire:
        assert wire.reply() == (100, None)
        wire.send(body)
        assert wire.data() == [8]
        wire.send(head("absent", "Expect: 100-continue", "Content-Length: 5"))
        assert wire.reply()[0] == 404 and wire.has_ended()


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"\x16\x03\x01 a TLS greeting", 400, "not valid HTTP"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "not valid HTTP"),
        (b"CONNECT here:80 HTTP/1.1\r\n\r\n", 405, "not a proxy"),
        (head("echo", "Content-Length: 1", "Content-Length: 2"), 400, "Content-Length"),
        (head("echo", "Content-Length: 1", "Transfer-Encoding: chunked"), 400, "not valid HTTP"),
        (head("echo", "Transfer-Encoding: chunked") + b"zz\r\n", 400, "chunk size"),
        (head("echo", "Long: " + "x" * 200_000), 431, "headers are over"),
        (head("echo", *["A: b"] * 40_000), 431, "headers are over"),
        (head("echo", f"Content-Length: {2**60}"), 413, "max_request_bytes"),
        (post("echo", bytes(3_000_000)), 413, "the body is over max_request_bytes, which is 1000000"),
        (head("echo", "Transfer-Encoding: chunked") + chunked(bytes(1_100_000), 9000)[:-20], 413, "max_request_bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_refused_after_the_answers_before_it(serve, caplog, sent, status, cause):
    server = serve({"echo": same}, max_request_bytes=1_000_000)
    with Wire(server, post("echo", x=1) + sent) as wire:
        assert wire.data() == [1]
        found, message = wire.refusal()
        assert found == status and cause in message and wire.has_ended()
    eventually(lambda: held_bytes(server) == 0)
    assert not caplog.records


def test_inflated_and_json_sizes_are_limited(serve):
    server = serve({"echo": same}, max_request_bytes=1_000_000, max_json_bytes=1000)
    good = json.dumps(infer_body(x=1)).encode()
    for body, encoding, status, cause in [
        (gzip.compress(bytes(20_000_000)), "gzip", 413, "the inflated body is over"),
        (zlib.compress(good + b" " * 1000), "deflate", 413, "max_json_bytes"),
        (gzip.compress(good)[:-3], "gzip", 400, "not one whole gzip stream"),
        (gzip.compress(good) * 2, "gzip", 400, "not one whole gzip stream"),
        (good, "gzip", 400, "not valid gzip"),
        (good, "br", 415, "gzip or deflate"),
    ]:
        found, reply = fetch(server, "/v2/models/echo/infer", body, {"Content-Encoding": encoding})
        assert found == status and cause in reply["error"]
    eventually(lambda: held_bytes(server) == 0)


def test_each_kind_of_overload_is_429_and_passes(serve):
    hold = Hold()
    step = ds.op(hold, max_pending=1)
    server = serve({"held": step, "echo": same}, max_buffered_bytes=1000, max_connections=3)
    with Wire(server, post("held", value=1)) as first, Wire(server, post("echo", x=1)) as second:
        hold.wait_for()
        assert second.data() == [1]
        for request, cause in (post("held", value=2), "max_pending"), (post("echo", x=[1] * 400), "max_buffered_bytes"):
            second.send(request)
            status, message = second.refusal()
            assert status == 429 and cause in message
        with Wire(server), Wire(server) as fourth:
            assert fourth.refusal() == (429, "the server already has max_connections (3)")
        hold.release()
        assert first.data() == [1]
        second.send(post("echo", x=[1] * 400))
        assert second.data() == [1] * 400


def test_a_client_that_goes_takes_its_work_with_it(serve):
    hold, later = Hold(), []
    gate, after = ds.op(hold, replicas=1), ds.op(later.append)
    step = ds.pipeline(lambda x: after(gate(x)))
    server = serve({"held": step})
    with Wire(server, post("held", x=1)):
        hold.wait_for()
        with Wire(server, post("held", x=2) * 3), Wire(server, post("held", x=[0] * 100_000)[:-1]):
            eventually(lambda: pending(step) == 2)
    eventually(lambda: pending(step) == 0 and held_bytes(server) == 0)
    hold.release()
    assert (infer(server, "held", x=3), hold.seen, later) == ({}, [1, 3], [3])


def test_idle_and_stalled_clients_are_dropped_but_not_one_that_waits(serve):
    hold = Hold()
    server = serve({"held": hold, "large": lambda x: np.zeros(x)}, idle_timeout=0.2)
    with Wire(server, post("held", value=1)) as waiting, Wire(server) as idle:
        with Wire(server, post("held", value=2)[:-1]) as stalled, Wire(server, post("large", x=5_000_000)) as deaf:
            deaf.socket.recv(1, socket.MSG_PEEK)
            assert idle.reply() == (408, None) and idle.has_ended() and stalled.refusal()[0] == 408
            eventually(lambda: held_bytes(server) < 1000)
        hold.release()
        assert waiting.data() == [1]


def test_a_reply_that_is_not_read_counts_against_the_budget(serve):
    server = serve({"large": lambda x: np.zeros(x)}, max_buffered_bytes=10_000)
    with Wire(server, post("large", x=5_000_000)) as slow:
        eventually(lambda: held_bytes(server) > 10_000)
        assert infer(server, "large", x=1)[0] == 429
        assert fetch(server, "/v2/health/live")[0] == 200
        assert len(slow.data()) == 5_000_000
    eventually(lambda: held_bytes(server) == 0)


def test_large_uploads_that_stall_leave_room_for_small_requests(serve):
    server, start = serve({"echo": same}, max_buffered_bytes=400_000), head("echo", "Content-Length: 200000")
    with Wire(server, start):
        eventually(lambda: held_bytes(server) == 200_000)
        with Wire(server, start) as second:
            assert second.refusal()[0] == 429
            assert infer(server, "echo", x=1) == {"output": 1}
