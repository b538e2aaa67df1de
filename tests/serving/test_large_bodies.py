"""Bodies that take long to decode, or much memory."""

import gc
import json
import sys
import threading

import numpy as np
import pytest

import dagserve as ds
from dagserve.serving.forms import FORM
from dagserve.serving.oip import rest
from dagserve_ext.json_reader import read_json
from dagserve_ext.json_writer import texts_of
from dagserve_ext.wire_arrays import from_json
from dagserve_ext.wire_tensors import from_bytes
from tests.core.support import PATIENCE, Hold, eventually, same
from tests.serving.raw_http import Wire, post
from tests.serving.support import fetch, infer, infer_body, pending
from tests.serving.test_asgi import running

STRINGS = np.dtype(object)


def large(**inputs):
    return json.dumps(infer_body(**inputs)).encode() + b" " * 2**20


def test_lists_and_objects_are_limited_wherever_they_are_but_a_tensors_rows_are_not(serve):
    server = serve({"m": len}, max_json_bytes=16_000)
    for path, body in [
        ("/v2/models/m/infer", {"unknown": [[]] * 1000}),
        ("/v2/models/m/infer", infer_body({FORM: json.dumps({"values": [[[]] * 1000]})})),
        ("/v1/models/m:predict", {"instances": [{"x": [1]}] * 500}),
        ("/v1/models/m:regress", {"examples": [{}] * 1000}),
    ]:
        status, reply = fetch(server, path, body)
        assert status == 413 and "over 1000 lists and objects" in reply["error"]
    for rows in [[True]] * 998, [[1]] * 3000:
        assert fetch(server, "/v1/models/m:predict", {"inputs": rows}) == (200, {"outputs": len(rows)})


@pytest.mark.parametrize("dtype", ["int8", "bool", "O"])
def test_a_tensor_that_does_not_fit_is_not_turned_back_into_lists(dtype):
    deep = np.full([20_000] + [1] * 8, 0.5)
    for nested in deep, [deep, None]:
        collections = gc.get_stats()[0]["collections"]
        with pytest.raises(ds.InputError):
            from_json("x", nested, np.dtype(dtype))
        assert gc.get_stats()[0]["collections"] - collections < 5


def test_small_requests_are_answered_while_a_large_one_is_decoded(serve, monkeypatch):
    hold, split_body = Hold(), rest.split_body
    monkeypatch.setattr(rest, "split_body", lambda body, *more: split_body(hold(body) if body[999:] else body, *more))
    seen = []
    server = serve({"echo": same, "note": lambda x: seen.append(x)})
    with Wire(server, post("echo", large(x=1))) as first:
        hold.wait_for()
        with Wire(server, post("note", large(x=2))):
            eventually(lambda: server._gateway.budget._held > 2**21)
            assert infer(server, "echo", x=3) == {"output": 3}
        eventually(lambda: server._gateway.budget._held < 2**21)
        hold.release()
        assert first.data() == [1]
    assert (fetch(server, "/v2/models/note/infer", large(x=4))[0], seen) == (200, [4])


def test_a_large_request_fails_times_out_and_is_dropped_like_any_other(serve):
    hold = Hold()
    step = ds.op(hold, replicas=1)
    server, first = serve({"held": step, "exit": lambda x: sys.exit(x)}), hold.occupy(step, 0)
    assert fetch(server, "/v2/models/exit/infer", large(x=1))[0] == 500
    assert fetch(server, "/v2/models/exit/infer", large(y=1))[0] == 400
    assert fetch(server, "/v2/models/held/infer", large(value=1), {"X-Request-Timeout": "0.01"})[0] == 504
    with Wire(server, post("held", large(value=2))):
        eventually(lambda: pending(step) == 2)
    eventually(lambda: pending(step) == 1)
    with Wire(server, post("held", large(value=3))) as late:
        eventually(lambda: pending(step) == 2)
        server.close(0)
        assert late.refusal()[0] == 503
    assert (hold.finish([first]), hold.seen) == ([0], [0])


def test_an_application_that_is_dropped_ends_its_thread():
    with running(ds.asgi(same)) as server:
        assert fetch(server, "/v2/models/same/infer", large(x=1))[0] == 200


@pytest.mark.parametrize(
    ("decode", "arguments"),
    [
        (read_json, lambda count: (b"[%snull]" % (b"0," * count),)),
        (read_json, lambda count: (b'{"x":[%s0]}' % (b"0," * count), ["x"])),
        (from_json, lambda count: ("x", [True] * count, np.dtype(bool))),
        (from_json, lambda count: ("x", ["a"] * count, STRINGS)),
        (from_bytes, lambda count: ("x", bytes(4 * count), STRINGS, [count])),
        (texts_of, lambda count: (np.full(count, "a", STRINGS),)),
    ],
)
def test_compiled_loops_let_other_threads_run(decode, arguments):
    arguments, seen, done = arguments(200_000), threading.Event(), threading.Event()
    me = threading.get_ident()

    def watch():
        while not done.wait(0.0001):
            if sys._current_frames()[me].f_code.co_name == "let_others_run":
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        eventually(lambda: [decode(*arguments) for _ in range(5)] and seen.is_set())
    finally:
        done.set()
        watcher.join(PATIENCE)
