"""`ds.Remote` against servers that are not dagserve, sound or broken."""

import concurrent.futures
import json
import random

import grpc
import numpy as np
import pytest

import dagserve as ds
from dagserve.serving.oip.messages import SERVICE, messages
from dagserve.serving.remote import connections
from tests.core.support import PATIENCE, SOON, assert_same, eventually, outcomes, rows
from tests.serving.scripted import Last, Reset, Scripted, Stale, echo, forgetful_proxy, reply

ONE = json.dumps({"outputs": [{"name": "y", "datatype": "FP32", "shape": [1], "data": [1]}]}).encode()


def output(**entry):
    return reply({"outputs": [{"name": "y", "datatype": "FP32", **entry}]})


def test_json_goes_to_a_server_without_the_binary_extension():
    with Scripted() as server, ds.Remote(server.url, "a b", version="2") as step:
        assert step.inputs == {"x": ds.TensorSpec(np.float32, (None,))}
        assert_same(step([1, 2.5]), rows(1, 2.5))
        assert_same(step.options(timeout=100, priority=3)(1), rows(1))
        assert_same(step(x=[1], text=["é"], unset=None), {"x": rows(1), "text": np.array(["é".encode()], object)})
        assert (server.requests[-1][0], len(server.connections)) == ("/v2/models/a%20b/versions/2/infer", 1)
        for wrong, cause in ({"x": "a"}, "expects float32"), ({"raw": b"\xff"}, "only JSON"), ({"z": 1j}, "complex"):
            with pytest.raises(ds.InputError, match=cause):
                step(**wrong)
    plain, urgent, _ = map(json.loads, server.posts)
    assert plain == {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2.5]}]}
    assert urgent["parameters"] == {"timeout": pytest.approx(1e8, rel=0.1), "priority": 1}


def test_a_server_without_metadata_is_called_all_the_same():
    server = Scripted(get=lambda path: reply({}, 200 if path.endswith("/ready") else 404))
    with server, ds.Remote(server.url, "step") as step:
        assert_same(step(rows(1), rows(2)), {"input-0": rows(1), "input-1": rows(2)})


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n%x\r\n%s\r\n0\r\n\r\n"
        % (len(ONE) - 1, ONE[1:]),
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply(ONE),
        Last(b"HTTP/1.0 200 OK\r\n\r\n" + ONE),
        Last(reply(ONE)),
        reply(ONE + b" " * 100_000),
        reply(ONE) + output(shape=[1], data=[2]),
        reply(ONE) + b"HTTP/1.1 200",
    ],
    ids=["chunked", "interim", "until the end", "closed unannounced", "large", "answered twice", "left over"],
)
def test_every_framing_of_a_reply_is_read(data):
    with Scripted(lambda body: data) as server, ds.Remote(server.url, "step") as step:
        assert [step([0]).tolist() for _ in range(5)] == [[1]] * 5


@pytest.mark.parametrize(
    "answers",
    [[Stale(reply(ONE))], [Reset(reply(ONE))], [reply(ONE), Last(reply(b"", 408))]],
    ids=["closed", "reset", "408"],
)
def test_a_kept_connection_that_is_closed_with_the_request_unread_is_no_error(answers, monkeypatch):
    monkeypatch.setattr(connections, "_LATEST_RESET", PATIENCE)
    monkeypatch.setattr(connections, "_RESET_AFTER_EOF", 1)
    answers = iter([*answers, reply(ONE)])
    with Scripted(lambda body: next(answers)) as server, ds.Remote(server.url, "step") as step:
        assert [step([0]).tolist() for _ in range(2)] == [[1], [1]]
        assert len(server.connections) == 2


@pytest.mark.parametrize("ending", [Last(), Last(reply(ONE)[:-5]), reply(b"", 502)], ids=["silence", "half", "502"])
def test_a_call_that_may_have_run_is_sent_again_only_if_that_is_allowed(ending):
    def outcome(**settings):
        answers = iter([ending, reply(ONE)])
        one, other = (Scripted(lambda body: next(answers)) for _ in range(2))
        with one, other, ds.Remote([one.url, other.url], "step", **settings) as step:
            return step.submit([0]).exception(PATIENCE), len(one.posts + other.posts)

    error, sent = outcome()
    assert (type(error), "may have run" in str(error), sent) == (ds.Error, True, 1)
    assert outcome(retries=1) == outcome(batch=2) == (None, 2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (Last(), "without answering"),
        (Last(reply(ONE)[:-5]), "middle of the reply"),
        (Last(reply(bytes(200_000))[:-5]), "middle of the reply"),
        (b"\0\0\x12\x04\0\0\0\0\0", "not HTTP/1.1"),
        (b"HTTP/1.1 200 OK\r\nlong: " + b"a" * 200_000, "headers are over"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 10_000, "headers are over"),
        (b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", "not HTTP/1.1"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 1000000000000\r\n\r\n", "max_reply_bytes"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + bytes(400_000), "max_reply_bytes"),
        (reply(b"<html>"), "not JSON"),
        (reply({"outputs": None}), "must be a list"),
        (reply(ONE, 200, b"inference-header-content-length: 999"), "Inference-Header-Content-Length"),
        (output(shape=[2**40, 2**20], data=[]), "has the shape"),
        (output(shape=[2**40], parameters={"binary_data_size": 2**42}), "0 bytes are left"),
        (output(shape=[2**40, 0], data=[]), "too long"),
        (reply(b"<html>Bad gateway", 502), "HTTP 502 <html>Bad gateway"),
        (reply({"error": "out of memory"}, 500), "out of memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_reply_is_a_clear_error_and_the_next_call_works(data, cause):
    with Scripted(lambda body: data) as server, ds.Remote(server.url, "step", max_reply_bytes=300_000) as step:
        with pytest.raises(ds.Error, match=cause) as caught:
            step([1])
        assert (type(caught.value), server.url in str(caught.value)) == (ds.Error, True)
        server.infer = echo
        assert step([1]) == 1


@pytest.mark.parametrize(
    "metadata",
    [b"<html>", [], {"inputs": 3}, {"inputs": [{}]}, {"inputs": [{"name": "x", "datatype": "FP32", "shape": "a"}]}],
)
def test_broken_metadata_is_a_clear_error(metadata):
    with Scripted(metadata=metadata) as server, ds.Remote(server.url, "step") as step:
        assert "makes no sense" in str(step.submit([1]).exception(PATIENCE))


def test_damaged_replies_end_in_a_result_or_an_error():
    chance = random.Random(0)
    head = b'{"outputs":[{"name":"y","datatype":"BYTES","shape":[1],"parameters":{"binary_data_size":5}}]}'
    sound = reply(head + b"\1\0\0\0a", 200, b"inference-header-content-length: %d" % len(head))

    def damaged(body):
        at = chance.randrange(len(sound))
        return Last(sound[:at] + bytes([chance.choice(b'09-"{[\r\n\0\xff')]) + sound[at + chance.randrange(3) :])

    with Scripted(damaged) as server, ds.Remote(server.url, "step") as step:
        errors = [step.submit([1]).exception(PATIENCE) for _ in range(200)]
    assert set(map(type, errors)) == {ds.Error, type(None)}
    assert not any("timeout" in str(error) for error in errors)


def test_a_redirect_is_not_followed():
    with Scripted() as other:
        moved = reply(b"", 307, b"location: %s/v2/models/step/infer" % other.url.encode())
        with Scripted(lambda body: moved) as server, ds.Remote(server.url, "step", token="secret") as step:
            assert "redirects are not followed" in str(step.submit([1]).exception(PATIENCE))
    assert (server.requests[-1][1]["authorization"], other.connections) == ("Bearer secret", [])


def test_a_server_that_dies_in_a_reply_or_freezes_is_passed_over():
    with Scripted() as sound, Scripted() as broken, ds.Remote([sound.url, broken.url], "step", retries=1) as step:
        eventually(lambda: step([7]).tolist() == [7] and sound.posts)  # Until then, a retry has nowhere else to go.
        for broken.infer in (lambda body: Last(reply(ONE)[:-5]), echo):
            broken.posts.clear()
            eventually(lambda: step([7]).tolist() == [7] and broken.posts)
        broken.infer = broken.get = lambda asked: b""
        before = len(broken.posts)
        while len(broken.posts) == before:
            call = step.submit([7])
            eventually(lambda call=call: call.done() or len(broken.posts) > before)
        call.abandon()
        assert [step([7]).tolist() for _ in range(10)] == [[7]] * 10


def test_a_batch_to_a_silent_server_frees_its_replica():
    with Scripted(lambda body: b"") as server, ds.Remote(server.url, "step", batch=4) as step:
        assert step.inputs
        assert outcomes([step.options(timeout=SOON).submit(rows(x)) for x in range(8)]) == [TimeoutError] * 8
        server.infer = echo
        assert step.submit(rows(1)).result(PATIENCE) == 1


def test_a_grpc_reply_is_read_from_typed_fields_or_refused():
    typed = {"name": "y", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
    replies = [messages.ModelInferResponse(outputs=[each]) for each in (typed, typed | {"shape": [2**40]})]
    answers = iter([*(each.SerializeToString() for each in replies), b"\xff\xff"])
    infer = grpc.unary_unary_rpc_method_handler(lambda request, context: next(answers))
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, {"ModelInfer": infer})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with ds.Remote(f"grpc://127.0.0.1:{port}", "step") as step:
                assert_same(step(x=1), rows(1))
                for _ in range(2):
                    with pytest.raises(ds.Error, match="makes no sense"):
                        step(x=1)
        finally:
            server.stop(None).wait()


def test_a_version_with_other_inputs_is_noticed():
    def infer(body):
        return echo(body) if json.loads(body)["inputs"][0]["datatype"] == entry["datatype"] else reply({}, 400)

    entry = {"name": "x", "datatype": "FP32", "shape": [-1]}
    with Scripted(infer, {"inputs": [entry]}) as server, ds.Remote(server.url, "step") as step:
        assert step([1]).dtype == np.float32
        entry["datatype"] = "FP64"
        eventually(lambda: step.submit([1]).exception(PATIENCE) is None)
        assert step.inputs["x"].dtype == np.float64


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_connection_that_the_network_forgot_is_replaced(scheme):
    with ds.serve({"abs": lambda x: abs(x)}, port=0, grpc_port=0) as server:
        url = server.url if scheme == "http" else server.grpc_url
        with forgetful_proxy(url) as (near, forget), ds.Remote(near, "abs", connect_timeout=0.5) as step:
            eventually(lambda: step.submit(-1).exception(PATIENCE) is None)
            forget()
            eventually(lambda: step.options(timeout=0.2).submit(-1).exception(PATIENCE) is None)
            assert step(-2) == 2
