"""A server's life: starting, its safety settings, and every way of stopping."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import dagserve as ds
from tests.checkout import ROOT
from tests.core.support import FOREVER, PATIENCE, Hold, as_async, double, eventually, run_python
from tests.serving.raw_http import Wire, post
from tests.serving.support import fetch, infer, infer_body, pending


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_it_listens_on_loopback_and_leaves_its_steps_usable():
    step = ds.op(double)
    with ds.serve(step, port=0) as server:
        assert server._http._listener.getsockname() == ("127.0.0.1", server.port)
        assert (infer(server, "double", x=2), server.grpc_port, server.wait(0)) == ({"output": 4}, None, False)
        assert server.url in repr(server)
    server.close()
    assert server.wait() and not is_listening(server.port)
    assert (step(3), step.stats()["double"].calls) == (6, 2)
    with ds.serve(step, port=server.port) as again:
        assert infer(again, "double", x=1) == {"output": 2}


def test_it_starts_and_stops_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        with ds.serve({"double": double}, port=0) as server:
            return infer(server, "double", x=2)

    assert asyncio.run(cell()) == {"output": 4}


def test_a_start_that_fails_says_why_and_frees_the_port(serve, tmp_path):
    taken = serve(double).port
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    for steps, arguments, kind, cause in [
        (double, {"port": taken}, ds.Error, f"port {taken}: Address already in use$"),
        (double, {"grpc_port": free}, ValueError, "must differ"),
        (double, {"grpc_port": taken}, ds.Error, str(taken)),
        ({"m": ds.Model(tmp_path / "absent")}, {}, ds.ModelError, "absent"),
        ({"m": 3}, {}, TypeError, "name: step"),
        ([double], {}, TypeError, "name: step"),
        (double, {"port": 70_000}, ValueError, "0 to 65535"),
        (double, {"host": ""}, ValueError, "host is empty"),
        (double, {"token": ""}, ValueError, "not empty"),
        (double, {"tls_key": tmp_path}, ValueError, "needs tls_cert"),
        (double, {"tls_cert": tmp_path / "absent.pem"}, ds.Error, "absent.pem"),
    ]:
        with pytest.raises(kind, match=cause):
            ds.serve(steps, **{"port": free} | arguments)
        assert not is_listening(free)


def test_a_token_guards_all_but_health(serve):
    server = serve({"double": double}, token="s3cret")
    for path in (
        "/v2",
        "/v2/models/double",
        "/v2/models/absent",
        "/v1/models/double",
        "/metrics",
        "/v2/models/health/ready",
    ):
        for offered in {}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3cret"}:
            assert fetch(server, path, headers=offered)[0] == 401
    assert fetch(server, "/v2/health/ready")[0] == fetch(server, "/v2/health/live")[0] == 200
    assert fetch(server, "/v2/models/double/infer", infer_body(x=1), {"Authorization": "bearer s3cret"})[0] == 200


@pytest.fixture
def tls(tmp_path):
    """A client's context, and the server's file that it trusts."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    return context, tmp_path / "both.pem"


def test_tls(serve, tls):
    context, certificate = tls
    server = serve({"double": double}, tls_cert=certificate)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    for size in 1, 200_000:
        body = json.dumps(infer_body(x=np.arange(size))).encode()
        with opener.open(f"{server.url}/v2/models/double/infer", body) as reply:
            assert json.load(reply)["outputs"][0]["data"] == list(range(0, 2 * size, 2))
    with pytest.raises(OSError):
        fetch(server, "/v2")


def test_a_tls_reply_that_is_not_read_is_counted_and_outlasts_a_close_that_idle_clients_do_not_hold_up(tls):
    context, certificate = tls
    server = ds.serve({"large": lambda x: np.zeros(x)}, port=0, tls_cert=certificate)
    with Wire(server, post("large", x=1), context) as idle, Wire(server, post("large", x=5_000_000), context) as slow:
        assert idle.data() == [0]
        eventually(lambda: server._gateway.budget._held > 10_000_000)
        closing = threading.Thread(target=server.close, args=[None])
        closing.start()
        eventually(lambda: len(server._http._connections) == 1)
        assert len(slow.data()) == 5_000_000
        assert server.wait(PATIENCE) and idle.has_ended() and slow.has_ended()
        closing.join()


def test_closing_tells_a_client_that_is_still_shaking_hands_that_nothing_ran(tls, monkeypatch):
    monkeypatch.setattr("dagserve.serving.http.server._HANDSHAKE_GRACE", PATIENCE)
    context, certificate = tls
    server = ds.serve(double, port=0, tls_cert=certificate)
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as plain:
        eventually(lambda: server._http._accepted)
        server._gateway.drain_within(PATIENCE)
        assert not server.wait(0.05)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            assert secure.recv(12) == b"HTTP/1.1 408"
    assert server.wait(PATIENCE)


def test_closing_finishes_what_has_begun_to_arrive():
    hold = Hold()
    server, request = ds.serve({"held": hold}, port=0), post("held", value=2)
    with Wire(server, request[:-1]) as arriving, Wire(server) as idle, Wire(server, post("held", value=1)) as running:
        hold.wait_for()
        closing = threading.Thread(target=server.close)
        closing.start()
        assert idle.reply() == (408, None) and idle.has_ended() and not is_listening(server.port)
        arriving.send(request[-1:])
        hold.release()
        assert (running.data(), arriving.data(), running.headers["connection"]) == ([1], [2], "close")
        closing.join()


def test_closing_past_its_timeout_says_so():
    hold = Hold()
    server = ds.serve({"held": hold}, port=0)
    with Wire(server, post("held", value=1)) as stuck:
        hold.wait_for()
        server.close(timeout=0)
        assert stuck.refusal() == (503, "the server stopped before this request finished")
    hold.release()


@pytest.mark.parametrize("kind", [lambda function: function, as_async])
def test_a_served_step_may_close_its_server(kind):
    server = ds.serve({"stop": kind(lambda x: server.close(FOREVER) or x)}, port=0, grpc_port=0)
    with Wire(server, post("stop", x=1)) as wire:
        assert wire.data() == [1] and server.wait(PATIENCE)


@pytest.mark.parametrize("how", ["a second close", "Ctrl-C"])
def test_closing_can_be_hurried(how):
    hold = Hold()
    server = ds.serve({"held": hold}, port=0, grpc_port=0)

    def hurry():
        eventually(lambda: not is_listening(server.port))
        if how == "Ctrl-C":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            server.close(0)

    with Wire(server, post("held", value=1)) as stuck, ThreadPoolExecutor(1) as other:
        hold.wait_for()
        with pytest.raises(TypeError, match="timeout must be a number"):
            server.close("soon")
        with pytest.raises(KeyboardInterrupt) if how == "Ctrl-C" else contextlib.nullcontext():
            other.submit(hurry)
            server.close(None)
        assert stuck.refusal()[0] == 503 and server.wait(0) and not is_listening(server.grpc_port)
    hold.release()


def test_connections_fit_the_limit_on_open_files():
    source = """
import resource, dagserve as ds
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 400))
for most in 100, 4096:
    with ds.serve(abs, port=0, max_connections=most) as server:
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], server._gateway.limits.max_connections)
"""
    assert run_python("-c", source) == "200 100\n400 300\n"


SERVER = """
import sys, threading, traceback, dagserve as ds
from tests.core.support import eventually
def is_waiting():  # Before that, a signal is still Python's to handle.
    main = sys._current_frames()[threading.main_thread().ident]
    return any(frame.f_code.co_name == "_join" for frame, _ in traceback.walk_stack(main))
def ask(x):
    eventually(is_waiting)
    print("inside", flush=True)
    return x + int(sys.stdin.readline())
server = ds.serve(ask, port=0)
print(server.port, flush=True)
server.wait()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_admitted_requests_and_exits_cleanly(number):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=ROOT, text=True, **pipes) as process:
        try:
            process.port = int(process.stdout.readline())
            with Wire(process, post("ask", x=1)) as wire:
                assert process.stdout.readline() == "inside\n"
                os.kill(process.pid, number)
                eventually(lambda: not is_listening(process.port))
                if number == signal.SIGTERM:
                    os.kill(process.pid, number)
                assert process.communicate("10\n", PATIENCE) == ("", "")
                assert (wire.data(), process.returncode) == ([11], 0)
        finally:
            process.kill()


def test_a_forked_child_neither_closes_the_server_nor_keeps_its_sockets_open():
    source = """
import os, sys, warnings, dagserve as ds
from tests.serving.raw_http import Wire, post
import socket
warnings.simplefilter("ignore", DeprecationWarning)
server = ds.serve({"same": lambda x: x}, port=0)
if not os.fork():
    sys.exit(not server.wait())
os.wait()
wire = Wire(server, post("same", x=1))
print(wire.data())
reader, writer = os.pipe()
if not os.fork():
    os.close(writer)
    os._exit(len(os.read(reader, 1)))
server.close()
print(wire.has_ended(), socket.socket().connect_ex(("127.0.0.1", server.port)) != 0)
ds.serve({"never closed": abs}, port=server.port)
"""
    assert run_python("-c", source) == "[1]\nTrue True\n"


def test_a_missing_extra_is_named():
    source = """
import sys, dagserve as ds
sys.modules.update(dict.fromkeys(["httptools", "orjson", "grpc", "uvloop", "prometheus_client"]))
for start in ds.serve, ds.asgi:
    try:
        start(abs)
    except ds.Error as error:
        print("dagserve[serve]" in str(error))
"""
    assert run_python("-c", source) == "True\nTrue\n"


def test_every_protocol_and_a_local_caller_share_one_batch(serve):
    import tritonclient.grpc as triton

    hold = Hold()
    step = ds.op(lambda x: hold(x), batch=8, name="held")
    server, first = serve({"held": step}, grpc_port=0), hold.occupy(step, np.array([0.0]))
    with triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client, ThreadPoolExecutor(3) as callers:
        x = triton.InferInput("x", [1], "FP64").set_data_from_numpy(np.array([3.0]))
        futures = [
            callers.submit(lambda: infer(server, "held", x=[1.0])["output"]),
            callers.submit(lambda: fetch(server, "/v1/models/held:predict", {"instances": [2.0]})[1]["predictions"]),
            callers.submit(lambda: client.infer("held", [x]).as_numpy("output")),
            step.submit(np.array([4.0])),
        ]
        eventually(lambda: pending(step) == 5)
        assert [list(each) for each in hold.finish([first, *futures])] == [[0], [1], [2], [3], [4]]
    assert step.stats()["held"].batch_sizes == {1: 1, 4: 1}


@pytest.mark.parametrize(("before", "during"), [(0.005, 0.0005), (0.0001, 0.0001)])
def test_threads_switch_promptly_until_the_last_server_closes(before, during):
    source = f"""
import sys, dagserve as ds
sys.setswitchinterval({before})
for server in [ds.serve(abs, port=0), ds.serve(abs, port=0)]:
    print(round(sys.getswitchinterval(), 4))
    server.close()
print(round(sys.getswitchinterval(), 4))
"""
    assert run_python("-c", source).split() == [str(during), str(during), str(before)]


def test_the_switch_interval_is_the_programs_own_in_a_forked_child_and_once_it_sets_one():
    source = """
import os, sys, warnings, dagserve as ds
warnings.simplefilter("ignore", DeprecationWarning)
show = lambda: print(round(sys.getswitchinterval(), 4), flush=True)
with ds.serve(abs, port=0):
    if not os.fork():
        show()
        with ds.serve(len, port=0):
            show()
        show()
        os._exit(0)
    os.wait()
    sys.setswitchinterval(0.01)
    with ds.serve(abs, port=0):
        show()
show()
with ds.serve(abs, port=0):
    sys.setswitchinterval(0.02)
show()
"""
    assert run_python("-c", source).split() == ["0.005", "0.0005", "0.005", "0.0005", "0.01", "0.02"]
