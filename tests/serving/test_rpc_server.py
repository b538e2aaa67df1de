"""The gRPC port: who may call, how much, for how long, and how it stops."""

import contextlib
import socket
import subprocess
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme

import dagserve as ds
from dagserve.serving.rpc import call, threads, traffic
from dagserve.serving.rpc.health import messages as health
from dagserve.serving.rpc.turns import Turns
from tests.core.support import eventually
from tests.serving.rpc_support import INFER, SERVICE, address, channel_to, inputs_of, output_of, refused, request_of
from tests.serving.support import infer

CHECK, STREAM = "/grpc.health.v1.Health/Check", f"{SERVICE}/ModelStreamInfer"


def echo(x):
    return x


class Held:
    """An op with one replica, which holds each call until `go` is set."""

    def __init__(self, **options):
        self.began, self.go, self.seen = threading.Event(), threading.Event(), []
        self.step = ds.op(self.run, replicas=1, **options)

    def run(self, x):
        self.seen.append(np.ravel(x)[0])
        self.began.set()
        assert self.go.wait(30)
        return x


@pytest.fixture
def held(serve):
    with contextlib.ExitStack() as stack:

        def start(limits=(), **options):
            held = Held(**options)
            held.server = serve({"m": stack.enter_context(held.step)}, grpc_port=0, **dict(limits))
            held.channel = stack.enter_context(channel_to(held.server))
            held.send = held.channel.unary_unary(INFER)
            stack.callback(held.go.set)
            return held

        yield start


def calls_on(server):
    return server._rpc._traffic._listed()


def waiting_on(server):
    return sum(each._abandon is not None for each in calls_on(server))


def is_idle(server):
    return not calls_on(server) and not server._gateway.budget._held


def status_of(channel, service=""):
    reply = channel.unary_unary(CHECK)(health.HealthCheckRequest(service=service).SerializeToString())
    return health.HealthCheckResponse.Status.Name(health.HealthCheckResponse.FromString(reply).status)


def after(event, *messages):
    event.wait(30)
    yield from messages


def test_the_standard_health_check(serve):
    step = ds.op(echo)
    with channel_to(serve(step, grpc_port=0)) as channel:
        assert status_of(channel) == status_of(channel, SERVICE[1:]) == "SERVING"
        with refused("NOT_FOUND", "no service is named 'echo'"):
            status_of(channel, "echo")
        with refused("RESOURCE_EXHAUSTED", "a health check takes at most"):
            status_of(channel, "a" * 2000)
        step.close()
        assert status_of(channel) == "NOT_SERVING"
        with refused("UNAVAILABLE", "closed"):
            channel.unary_unary(INFER)(request_of("echo", x=1))


def test_a_token_guards_all_but_health(serve):
    server = serve(echo, grpc_port=0, token="s3cret")
    with triton.InferenceServerClient(address(server)) as client, channel_to(server) as channel:
        assert client.is_server_live() and client.is_server_ready() and status_of(channel) == "SERVING"
        for headers in (None, {"authorization": "Bearer wrong"}, {"authorization": "s3cret"}):
            with refused("UNAUTHENTICATED", "Bearer <token>"):
                client.infer("echo", inputs_of(x=[1]), headers=headers)
        with refused("UNAUTHENTICATED"):
            client.get_model_metadata("absent")
        with refused("UNAUTHENTICATED"):
            next(channel.stream_stream(STREAM)(iter([request_of("echo", x=1)])))
        with refused("UNAUTHENTICATED"):  # Without waiting for the message.
            channel.stream_unary(INFER)(after(never := threading.Event()))
        never.set()
        result = client.infer("echo", inputs_of(x=[1]), headers={"authorization": "Bearer s3cret"})
        assert result.as_numpy("output") == 1


@pytest.mark.parametrize("in_one_file", [False, True])
def test_tls(serve, tmp_path, in_one_file):
    authority, (root, chain, key) = trustme.CA(), (tmp_path / name for name in ("root", "chain", "key"))
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(root)
    issued.private_key_pem.write_to_path(key)
    (issued.private_key_and_cert_chain_pem if in_one_file else issued.cert_chain_pems[0]).write_to_path(chain)
    chain.write_bytes(chain.read_bytes().replace(b"\n", b"\r\n"))
    server = serve(echo, grpc_port=0, tls_cert=chain, tls_key=None if in_one_file else key)
    with triton.InferenceServerClient(address(server), ssl=True, root_certificates=str(root)) as client:
        assert client.infer("echo", inputs_of(x=[4])).as_numpy("output") == 4
    with channel_to(server) as plain, refused("UNAVAILABLE"):
        status_of(plain)


def test_a_taken_port_is_refused_and_a_released_one_is_free(serve):
    first = serve(echo, grpc_port=0)
    with pytest.raises(ds.Error, match=f"port {first.grpc_port}: Address already in use"):
        serve(echo, grpc_port=first.grpc_port)
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        rival.bind(("127.0.0.1", first.grpc_port))
    with channel_to(first) as channel:
        assert status_of(channel) == "SERVING"
        first.close()
    with channel_to(serve(echo, grpc_port=first.grpc_port)) as channel:
        assert status_of(channel) == "SERVING"


def test_calls_fuse_with_those_over_http():
    sizes = []

    @ds.op(batch=ds.Batch(6, wait=30))
    def double(x):
        sizes.append(len(x))
        return x * 2

    with double, ds.serve(double, port=0, grpc_port=0) as server, channel_to(server) as channel:
        futures = [channel.unary_unary(INFER).future(request_of("double", x=[index])) for index in range(5)]
        assert infer(server, "double", x=[5]) == {"output": [10]}
        assert [output_of(future.result()).item() for future in futures] == [0, 2, 4, 6, 8]
    assert sizes == [6]


def test_a_message_over_the_limits(serve):
    server = serve(echo, grpc_port=0, max_request_bytes=100_000, max_json_bytes=1000)
    with channel_to(server) as channel:
        send = channel.unary_unary(INFER)
        for compression in (None, grpc.Compression.Gzip, grpc.Compression.Deflate):
            with refused("RESOURCE_EXHAUSTED"):
                send(request_of("echo", x=np.zeros(100_001, np.uint8)), compression=compression)
        with refused("RESOURCE_EXHAUSTED", "over max_json_bytes"):
            send(request_of("echo") + b"\x2a\x00" * 1000)
        with refused("INVALID_ARGUMENT", "before a whole message"):
            channel.stream_unary(INFER)(iter([]))
        assert len(output_of(send(request_of("echo", x=np.zeros(50_000, np.uint8))))) == 50_000
    eventually(lambda: is_idle(server))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_pending": 2}, "max_pending"),
        ({"limits": {"max_buffered_bytes": 20_000}}, "max_buffered_bytes"),
        ({"limits": {"max_connections": 2}}, "2 gRPC calls"),
    ],
)
def test_overload_is_refused_while_admitted_calls_and_health_go_on(held, options, cause):
    held, request = held(**options), request_of("m", x=np.ones(1000))
    admitted = [held.send.future(request) for _ in range(2)]
    eventually(lambda: waiting_on(held.server) == 2)
    for _ in range(20):
        with refused("RESOURCE_EXHAUSTED", cause):
            held.send(request)
    assert status_of(held.channel) == "SERVING"
    held.go.set()
    assert [output_of(each.result()).sum() for each in admitted] == [1000, 1000]
    eventually(lambda: is_idle(held.server))
    assert held.server._gateway.replies == {("grpc", "OK"): 3, ("grpc", "RESOURCE_EXHAUSTED"): 20}


def test_a_flood_gets_answers_or_refusals_and_nothing_else(held):
    held = held({"max_connections": 8})
    futures = [held.send.future(request_of("m", x=1)) for _ in range(500)]
    eventually(lambda: sum(not each.done() for each in futures) == 8)
    held.go.set()
    assert Counter(each.code().name for each in futures) == {"OK": 8, "RESOURCE_EXHAUSTED": 492}


def test_only_so_many_messages_may_arrive_slowly(serve):
    server, go = serve(echo, grpc_port=0, max_request_bytes=1000, max_buffered_bytes=2000), threading.Event()
    with channel_to(server) as channel:
        slow = []
        for count in range(1, 5):
            slow.append(channel.stream_unary(INFER).future(after(go, request_of("echo", x=count))))
            eventually(lambda: len(calls_on(server)) + sum(each.done() for each in slow) >= len(slow))
        assert output_of(channel.unary_unary(INFER)(request_of("echo", x=9))) == 9
        for future in slow[2:]:
            with refused("RESOURCE_EXHAUSTED", "over a second to arrive"):
                future.result()
        go.set()
        assert [output_of(future.result()) for future in slow[:2]] == [1, 2]


def test_a_message_that_gets_no_turn_is_refused(serve, monkeypatch):
    monkeypatch.setattr(call, "_LONGEST_WAIT", 0.01)
    monkeypatch.setattr(traffic, "_QUICK_TICKS", 1000)
    server, go = serve(echo, grpc_port=0, max_request_bytes=1000, max_buffered_bytes=1000), threading.Event()
    with channel_to(server) as channel:
        slow = [channel.stream_unary(INFER).future(after(go, request_of("echo", x=1))) for _ in range(4)]
        eventually(lambda: sum(each.is_receiving for each in calls_on(server)) == 4)
        with refused("RESOURCE_EXHAUSTED", "too many other messages"):
            channel.unary_unary(INFER)(request_of("echo", x=1))
        assert status_of(channel) == "SERVING"
        go.set()
        assert [output_of(each.result()) for each in slow] == [1] * 4


def test_turns_go_in_order():
    turns = Turns(1)
    assert turns.take("first", 0) and not turns.take("hasty", 0)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(turns.take, "second", 30)
        eventually(lambda: turns._waiting)
        turns.give_back("hasty")
        assert turns._waiting
        turns.give_back("first")
        assert not turns.take("newcomer", 0) and second.result()


def test_a_stalled_message_is_given_up_in_either_direction(serve):
    server, never = serve(echo, grpc_port=0, idle_timeout=0.4), threading.Event()
    with grpc.insecure_channel(address(server), [("grpc.http2.bdp_probe", 0)]) as channel:
        unread = channel.unary_stream(INFER)(request_of("echo", x=np.zeros(2**17)))
        with refused("DEADLINE_EXCEEDED", "idle_timeout"):
            channel.stream_unary(INFER)(after(never))
        never.set()
        eventually(lambda: server._gateway.replies["grpc", "OK"] and is_idle(server))
        with refused("DEADLINE_EXCEEDED"):
            next(unread)


def test_deadlines_reach_the_scheduler(held):
    held = held()
    first = held.send.future(request_of("m", x=0))
    assert held.began.wait(30)
    with refused("DEADLINE_EXCEEDED"):
        held.send(request_of("m", x=1), timeout=0.05)
    with refused("DEADLINE_EXCEEDED"):
        held.send(request_of("m", {"timeout": 1000}, x=2), timeout=60)
    eventually(lambda: len(calls_on(held.server)) == 1)
    held.go.set()
    assert (output_of(first.result()), output_of(held.send(request_of("m", x=3))), held.seen) == (0, 3, [0, 3])


def test_priorities_reach_the_scheduler(held):
    held, futures = held(), []
    for count, priority in enumerate([9, 0, 2, 1], 1):
        futures.append(held.send.future(request_of("m", {"priority": priority}, x=priority)))
        eventually(lambda count=count: waiting_on(held.server) == count and held.began.is_set())
    held.go.set()
    assert ([output_of(each.result()) for each in futures], held.seen) == ([9, 0, 2, 1], [9, 1, 2, 0])


@pytest.mark.parametrize("how", ["cancel", "disconnect", "stream"])
def test_a_client_that_goes_takes_its_work_along(held, how, caplog):
    held = held()
    first = held.send.future(request_of("m", x=0))
    assert held.began.wait(30)
    with channel_to(held.server) as other:
        request = request_of("m", x=1)
        sent = (
            other.stream_stream(STREAM)(iter([request]))
            if how == "stream"
            else other.unary_unary(INFER).future(request)
        )
        eventually(lambda: waiting_on(held.server) == 2)
        other.close() if how == "disconnect" else sent.cancel()
        eventually(lambda: held.server._gateway.replies["grpc", "CANCELLED"] == 1)
    held.go.set()
    assert (output_of(first.result()), output_of(held.send(request_of("m", x=2))), held.seen) == (0, 2, [0, 2])
    assert not caplog.records


def test_a_cancelled_calls_tensors_are_freed(serve):
    tensors, go = [], threading.Event()
    with ds.op(lambda x: (tensors.append(weakref.ref(x)), go.wait(30))[1]) as step:
        server = serve({"m": step}, grpc_port=0)
        with channel_to(server) as channel:
            sent = channel.unary_unary(INFER).future(request_of("m", x=[1, 2]))
            eventually(lambda: tensors)
            sent.cancel()
            eventually(lambda: server._gateway.replies["grpc", "CANCELLED"])
        go.set()
        eventually(lambda: tensors[0]() is None, collect=True)


def test_closing_finishes_what_was_admitted_and_ends_idle_streams(held):
    held, never = held(), threading.Event()
    admitted = held.send.future(request_of("m", x=np.ones(2**20)))
    streamed = held.channel.stream_stream(STREAM)(iter([request_of("m", x=2)]))
    idle = held.channel.stream_stream(STREAM)(after(never))
    eventually(lambda: waiting_on(held.server) == 2 and len(calls_on(held.server)) == 3)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(held.server.close, 100)
        with refused("UNAVAILABLE", "closing"):
            next(idle)
        with channel_to(held.server) as late, refused("UNAVAILABLE"):
            status_of(late)
        assert not closing.done()
        held.go.set()
        assert output_of(admitted.result()).sum() == 2**20 and len(list(streamed)) == 1
        closing.result(30)
    never.set()
    assert not [each.name for each in threading.enumerate() if "gRPC" in each.name]


def test_closing_gives_up_after_its_timeout(held):
    held = held()
    sent = held.send.future(request_of("m", x=1))
    assert held.began.wait(30)
    held.server.close(0.05)
    assert sent.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    assert is_idle(held.server)


def test_only_so_many_streams_may_be_open(serve, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_STREAMS", 1)
    server, go = serve(echo, grpc_port=0), threading.Event()
    with channel_to(server) as channel:
        first = channel.stream_stream(STREAM)(after(go, request_of("echo", x=1)))
        eventually(lambda: calls_on(server))
        with refused("RESOURCE_EXHAUSTED", "streams are open"):
            next(channel.stream_stream(STREAM)(iter([])))
        go.set()
        assert len(list(first)) == 1


def test_spare_threads_end_and_come_again(monkeypatch):
    monkeypatch.setattr("dagserve_ext.pool.SPARE_THREAD_SECONDS", 0.001)
    pool, before = threads.CallThreads(), threading.active_count()
    for _ in range(20):
        together = threading.Barrier(5)
        assert {each.result() for each in [pool.submit(together.wait, 30) for _ in range(5)]} == set(range(5))
    eventually(lambda: threading.active_count() <= before)
    assert pool.submit(abs, -1).result(30) == 1


def test_a_program_exits_with_a_stream_open_and_tritons_client_imported_last():
    program = """
import queue, dagserve as ds, numpy as np
server = ds.serve({"m": lambda x: x}, port=0, grpc_port=0)
import grpc, tritonclient.grpc as triton
request = triton.service_pb2.ModelInferRequest(model_name="absent").SerializeToString()
requests = queue.SimpleQueue()
requests.put(request)
channel = grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}")
stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(requests.get, None))
print(triton.service_pb2.ModelStreamInferResponse.FromString(next(stream)).error_message)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=25)
    assert (done.returncode, "no model is named" in done.stdout, "Traceback" in done.stderr) == (0, True, False), done


def test_an_ops_stop_iteration_is_reported_as_itself(serve):
    server = serve({"m": lambda: next(iter(()))}, grpc_port=0)
    with (
        triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
        pytest.raises(Exception, match=r"INTERNAL.*StopIteration"),
    ):
        client.infer("m", [])
