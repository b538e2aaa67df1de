import json
import os
import signal
import socket
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc
import trustme

import dagserve as ds
from tests.live.support import X, adder, publish, versions
from tests.serving.commands import address, command, end, write
from tests.serving.support import fetch, infer, infer_body

WAITING = """
    import sys

    def hold(x: int) -> int:
        print("holding", flush=True)
        sys.stdin.readline()
        return x + 1
"""


def wait_for_log(process, text):
    assert any(text in line for line in process.stderr)


def test_steps_files_and_folders_are_served_together_and_watched(tmp_path):
    write(tmp_path / "app.py", "import dagserve as ds\nshout = ds.op(lambda text: text.upper())")
    write(tmp_path / "lib" / "json.py", "from neighbour import N\ndef scale(x: int) -> int: return N * x")
    write(tmp_path / "lib" / "neighbour.py", "N = 3")
    adder(tmp_path / "lone.onnx", 7)
    versions(tmp_path / "models" / "adder", 1)
    targets = ["app:shout", "triple=lib/json.py:scale", "--port", "0", "lone.onnx", "--grpc-port", "0", "models"]
    with command(tmp_path, *targets, "--watch", "0.01") as process:
        server = address(process)
        assert infer(server, "shout", text="hi") == {"output": "HI"}
        assert infer(server, "triple", x=2) == {"output": 6}
        assert infer(server, "lone", x=X) == {"y": [[7, 7]]}
        publish(tmp_path / "models" / "adder", 2)
        wait_for_log(process, "'adder' swapped to")
        assert infer(server, "adder", x=X) == {"y": [[2, 2]]}
        with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client:
            assert client.get_model_metadata("adder").versions == ["2"]
        status, printed, _ = end(process, signal.SIGTERM)
    assert server.line == f"Serving on http://127.0.0.1:{server.port} and grpc://127.0.0.1:{server.grpc_port}\n"
    assert status == 0
    assert "  lone: onnxruntime_onnx, version 1\n    (x: float32[?,2]) -> y: float32[?,2]\n" in printed


def test_a_config_file_with_tls_a_token_and_a_sealed_model(tmp_path):
    folder, authority, key = tmp_path / "etc", trustme.CA(), ds.generate_key()
    write(folder / "model.key", f"{key}\n")
    (folder / "token").write_text("s3cret\r\n", encoding="utf-16")
    ds.encrypt(adder(tmp_path / "plain.onnx", 4), folder / "model.sealed", key)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    settings = """
        port = 1
        tls-cert = "tls.pem"
        token-file = "token"
        max-request-bytes = 1000

        [models.secret]
        target = "model.sealed"
        key-file = "model.key"
    """
    write(folder / "serve.toml", settings)
    authority.configure_trust(context := ssl.create_default_context())

    def post(body, token):
        url = f"https://127.0.0.1:{server.port}/v2/models/secret/infer"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.urlopen(request, context=context) as reply:
                return json.load(reply)["outputs"][0]["data"]
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    with command(tmp_path, "--config", "etc/serve.toml", "--port", "0") as process:
        server = address(process)
        assert post(infer_body(x=X), "s3cret") == [4, 4]
        assert post(infer_body(x=X), "other") == 401
        assert post({"id": "x" * 1000}, "s3cret") == 413
        status, printed, logged = end(process, signal.SIGINT)
    assert status == 0 and "s3cret" not in printed + logged


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_admitted_requests_finish(tmp_path, stop):
    write(tmp_path / "app.py", WAITING)
    with ThreadPoolExecutor(1) as threads, command(tmp_path, "app:hold", "--port", "0") as process:
        reply = threads.submit(infer, address(process), "hold", x=1)
        assert "holding\n" in process.stdout
        process.send_signal(stop)
        wait_for_log(process, "finishing the requests under way")
        process.send_signal(signal.SIGTERM)  # As from a wrapper that passes on its own.
        print(file=process.stdin, flush=True)
        assert reply.result() == {"output": 2}
        assert end(process) == (0, "", "")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 200), (signal.SIGTERM, 500)])
def test_a_forked_worker_outlasts_ctrl_c_but_not_sigterm(tmp_path, stop, status):
    source = """
        import multiprocessing, os, dagserve
        from concurrent.futures import ProcessPoolExecutor

        @dagserve.op(pool=ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
        def hold():
            print(os.getpid(), flush=True)
            return len(os.read(0, 1))
    """
    write(tmp_path / "app.py", source)
    with ThreadPoolExecutor(1) as threads, command(tmp_path, "app:hold", "--port", "0") as process:
        reply = threads.submit(fetch, address(process), "/v2/models/hold/infer", infer_body())
        os.kill(next(int(line) for line in process.stdout if line.strip().isdigit()), stop)
        print(file=process.stdin, flush=True)
        assert reply.result()[0] == status and "KeyboardInterrupt" not in str(reply.result())
        assert end(process, signal.SIGTERM)[0] == 0


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    write(tmp_path / "app.py", "import threading\ndef hold(): print('holding', flush=True); threading.Event().wait()")
    with ThreadPoolExecutor(1) as threads, command(tmp_path, "app:hold", "--port", "0") as process:
        threads.submit(fetch, address(process), "/v2/models/hold/infer", infer_body())
        assert "holding\n" in process.stdout
        process.send_signal(signal.SIGINT)
        wait_for_log(process, "finishing the requests under way")
        assert end(process, signal.SIGINT)[::2] == (-signal.SIGINT, "")


@pytest.mark.parametrize(
    ("stop", "source"),
    [
        (signal.SIGTERM, "try: hold(1)\nexcept BaseException: raise ImportError('as some libraries do')"),
        (signal.SIGTERM, "try: hold(1)\nexcept BaseException: step = hold"),
        (signal.SIGINT, "class step:\n    def __init__(self): hold(1)\n    def __call__(self): pass"),
    ],
)
def test_a_signal_during_the_start_ends_it_quietly(tmp_path, stop, source):
    write(tmp_path / "waiting.py", WAITING)
    write(tmp_path / "app.py", f"from waiting import hold\n{source}")
    with command(tmp_path, "app:step", "--port", "0", "--log-level", "warning") as process:
        assert process.stdout.readline() == "holding\n"
        assert end(process, stop) == (0, "", "")


def test_a_start_that_fails_is_one_line(tmp_path):
    write(tmp_path / "app.py", WAITING)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with command(tmp_path, "app:hold", "--port", str(port)) as process:
            status, printed, logged = end(process)
    assert (status, printed, logged.count("\n")) == (1, "", 1)
    assert logged.startswith(f"dagserve: cannot listen on 127.0.0.1 port {port}: Address already in use")
