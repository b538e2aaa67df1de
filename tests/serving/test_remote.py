"""`ds.Remote` against dagserve's own server, over REST and gRPC."""

import asyncio
import contextvars
import dataclasses
import functools
import gc
import os
import threading
import weakref

import fastapi
import numpy as np
import pytest
import trustme
from numpy.typing import NDArray

import dagserve as ds
from dagserve.serving.oip import common
from tests.core.support import (
    FOREVER,
    LATER,
    PATIENCE,
    Hold,
    add,
    chain,
    double,
    eventually,
    explode,
    in_own_process,
    only_stats,
    outcomes,
    results,
    rows,
    run_async,
    same,
)
from tests.serving.scripted import unanswered
from tests.serving.support import pending
from tests.serving.test_asgi import running
from tests.serving.test_forms import VALUES, described


@pytest.fixture(params=["http", "grpc"])
def scheme(request):
    return request.param


@pytest.fixture
def start(serve, scheme):
    """A server, whose `address` is in this test's scheme."""

    def start(step, **arguments):
        server = serve({"step": step}, grpc_port=0 if scheme == "grpc" else None, **arguments)
        server.address = server.grpc_url or server.url
        return server

    return start


@pytest.fixture
def remote(start):
    """A step behind a server of its own."""
    made = []

    def remote(step, **arguments):
        made.append(ds.Remote(start(step).address, "step", **arguments))
        return made[-1]

    yield remote
    for each in made:
        each.close()


class Scale(ds.Predictor):
    def __init__(self, path):
        self.inputs = {"x": ds.TensorSpec(np.float32, (None, 2)), "by": ds.TensorSpec(np.int32, ())}
        self.outputs = {"y": ds.TensorSpec(np.float32, (None, 2)), "unit": ds.TensorSpec(object, (1,))}

    def predict(self, x, by):
        return [(x * by).astype(np.float32), np.array([b"cm"], object)]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "scale").write_text("scale")
    with ds.Model(tmp_path / "scale", backend=Scale) as model:
        yield model


def test_a_call_equals_the_local_one(remote):
    step = remote(same)
    for value in VALUES:
        assert described(step(value)) == described(value)


def test_calls_that_are_laid_out_alike_keep_their_own_values(remote):
    step = remote(lambda x, y: (y, x))
    calls = [(np.full(shape, at, kind), rows(at, 1)) for kind in "iIf?" for shape in (2, (2, 1)) for at in range(3)]
    calls += [(text, rows(1)) for text in ("a", "b", b"a", b"bc")]
    found = [step(*args) for args in calls]
    assert described(found) == described([args[::-1] for args in calls])
    assert all(first.flags.behaved and first.flags.owndata for first, _ in found)


def test_arguments_arrive_as_they_were_passed(remote):
    step = remote(lambda a, /, b=2, *rest, scale=1, **others: (a, b, rest, scale, others))
    assert step(1) == (1, 2, (), 1, {})
    assert step({"a": 1}, None, 3, a=4, scale=[5]) == ({"a": 1}, None, (3,), [5], {"a": 4})


def test_arguments_go_by_position_by_name_or_as_one_dict(remote):
    step = remote(lambda x, y: x - y)
    assert [step(3, 1), step(y=1, x=3), step(3, y=1), step({"y": 1, "x": 3})] == [2] * 4
    for args, kwargs in ((1,), {}), ((1, 2, 3), {}), ((1, 2), {"z": 3}), (({1: 2},), {}):
        with pytest.raises(ds.InputError, match=r"\['x', 'y'\]"):
            step(*args, **kwargs)
    assert remote(ds.switch({"a": double}))(x=4, key="a") == 8


def test_annotations_refuse_but_convert_nothing(remote):
    def typed(x: NDArray[np.float32], ids: list[list[int]] | None = None, count: int = 0):
        return x, ids, count

    step = remote(typed)
    for args in (np.ones(2), [[1], [2, 3]], 2**70), ([1], None, 1):
        assert described(step(*args)) == described(args)
    assert step({"x": 1, "count": 2}) == (1, None, 2)
    for wrong in {"x": "a"}, {"x": 1, "ids": [1]}, {"x": 1, "count": 1.5}:
        with pytest.raises(ds.InputError, match=repr([*wrong][-1])):
            step(**wrong)


def test_a_model_answers_as_it_does_locally(remote, model):
    step = remote(model)
    assert (step.inputs, step.outputs) == (model.inputs, model.outputs)
    for x in [[1, 2]], np.ones((3, 2)), []:
        for found in step(x, 2), step(by=2, x=x), step({"x": x, "by": 2}):
            assert described(found) == described(model(x=x, by=2))
    with pytest.raises(ds.InputError, match=r"'by'.*1\.5"):
        step([[1, 2]], 1.5)


def test_a_server_without_forms_is_called_like_a_model(remote, model, monkeypatch):
    monkeypatch.setattr(common, "server_metadata", lambda: {"extensions": ["binary_tensor_data"]})
    assert described(remote(model)([[1, 2]], 2)) == described(model(x=[[1, 2]], by=2))
    assert described(remote(lambda x: {"only": x})(["a"])) == described(np.array([b"a"], object))


def test_what_cannot_travel_is_refused_on_either_side(remote):
    step = remote(lambda x: dataclasses.make_dataclass("Point", ["x"])(x))
    with pytest.raises(ds.InputError, match="function cannot travel"):
        step([same])
    with pytest.raises(ds.Error, match="Point cannot travel"):
        step(1)


@pytest.mark.parametrize("size", [3, 300_001])
def test_results_are_writable_and_hold_no_other_memory(remote, size):
    sent = np.arange(size, dtype=np.uint8), np.arange(size * 2.0), np.arange(3)
    for found, wanted in zip(remote(same)(sent), sent, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
        assert found.flags.behaved
        assert found.base is None or found.nbytes > 2**20


def test_every_way_to_call(remote):
    step = remote(double, replicas=8)

    async def gather():
        return await asyncio.gather(*map(step.acall, range(100)))

    wanted = list(range(0, 200, 2))
    assert results([step.submit(x) for x in range(100)]) == list(step.map(range(100))) == run_async(gather()) == wanted
    with ds.testing.serial():
        assert step(2) == 4
    assert only_stats(step).calls == 301


def test_it_is_a_node_in_pipelines_and_experiments(remote):
    halves, twice = remote(lambda x: divmod(x, 2), outputs=2), remote(double)

    @ds.pipeline
    def whole(x):
        half, rest = halves(x)
        return ds.op(add)(twice(half), rest)

    with whole, ds.Experiment({"a": twice, "b": remote(same)}) as experiment:
        assert whole(7) == 7
        assert {experiment(key, 2) for key in range(20)} == {("a", 4), ("b", 2)}
        assert [stats.calls for stats in whole.stats().values()] == [1, 1, 1]


def test_a_remote_can_be_served_in_turn(remote):
    assert remote(remote(lambda x, y=1: {"sum": [x + y]}))(2) == {"sum": [3]}


def test_a_server_starts_while_one_that_it_calls_is_down(remote, caplog):
    with unanswered() as url, ds.Remote(url, "step") as absent:
        assert remote(ds.pipeline(lambda x: ds.fallback(absent, double)(x)))(2) == 4
    assert url in caplog.text


def test_a_version_of_a_model_is_chosen(remote, half_plus):
    with ds.Model(half_plus, labels={"stable": 7}) as model:
        assert [remote(model, version=version)([[2]]).item() for version in (None, 7)] == [4, 3]


def test_declaring_starting_drawing_and_overriding_need_no_server(scheme):
    with unanswered(scheme) as url, ds.Remote(url, "step", token="secret", version=3) as step:
        with ds.pipeline(lambda x: ds.fallback(step, same)(x)) as pipeline:
            assert pipeline(1) == 1
            assert "version=3" in pipeline.to_svg()
            assert "secret" not in pipeline.to_dot() + repr(step) + repr(step.target)
            with ds.testing.override(step, double):
                assert pipeline(1) == 2
        with pytest.raises(ds.Error, match=f"no server can run 'step': {url}"):
            step(1)


def test_calls_fuse_before_the_hop(remote):
    hold = Hold()
    step = remote(lambda x, scale: hold(x) * scale, batch=ds.Batch(8, shared=["scale"]))
    futures = [hold.occupy(step, rows(0), [2]), *(step.submit(rows(x), [2]) for x in (1, 2, 3))]
    assert [each.tolist() for each in hold.finish(futures)] == [[0], [2], [4], [6]]
    assert [len(each) for each in hold.seen] == [1, 3]


def test_retries_cache_and_max_pending(remote):
    attempts, hold = iter([explode, same]), Hold()
    step = remote(lambda x: next(attempts)(x), retries=1, cache=4)
    assert [step(1), step(1)] == [1, 1]
    limited = remote(lambda x: hold(x), max_pending=1)
    first = hold.occupy(limited, 1)
    with pytest.raises(ds.Overloaded):
        limited.submit(2)
    assert hold.finish([first]) == [1]


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (ds.InputError, ds.InputError),
        (ds.Overloaded, ds.Overloaded),
        (TimeoutError, TimeoutError),
        (KeyError, ds.Error),
    ],
)
def test_errors_come_back_as_their_kinds(remote, raised, kind):
    def fail(x):
        raise raised("the cause")

    with pytest.raises(kind, match="the cause") as caught:
        remote(fail)(1)
    assert type(caught.value) is kind


@pytest.mark.parametrize(("raised", "kind"), [(ds.Overloaded, ds.Overloaded), (ds.Closed, ds.Error)])
def test_a_refusal_from_inside_a_step_does_not_run_it_on_another_server(start, raised, kind):
    def refuse(x):
        raise raised("'inner' is closed; call start() to use it again")

    ran = []
    served = chain(lambda x: ran.append(x), refuse)
    with ds.Remote([start(served).address for _ in range(2)], "step") as step:
        error = step.submit(1).exception(PATIENCE)
    assert (type(error), "'inner' is closed" in str(error), ran) == (kind, True, [1])


def test_an_unknown_name_or_version_is_explained(start):
    url = start(same).address
    with ds.Remote(url, "step", version=1) as step:
        assert step(1) == 1
    for name, version, cause in ("other", None, r"there are \['step'\]"), ("step", 2, "no version 2"):
        with ds.Remote(url, name, version=version) as step, pytest.raises(ds.Error, match=cause):
            step(1)


def test_both_ends_limit_sizes(start):
    server = start(lambda x, size: bytes(size), max_request_bytes=100_000)
    with ds.Remote(server.address, "step", max_reply_bytes=100_000) as step:
        with pytest.raises(ds.InputError, match="100000"):
            step(bytes(20_000_000), 0)
        with pytest.raises(ds.Error, match="max_reply_bytes"):
            step(b"", 200_000)
        assert step(b"", 1) == b"\0"


@pytest.mark.parametrize("batch", [None, 4])
def test_a_deadline_reaches_the_server(remote, batch, monkeypatch):
    asked, apply = [], common.apply_parameters
    monkeypatch.setattr(common, "apply_parameters", lambda it, *given: (apply(it, *given), asked.append(it.timeout)))
    step = remote(same, batch=batch)
    assert step([1]) == step.options(timeout=1000)([1]) == [1]
    assert (asked[0], 990 < asked[1] <= 1000) == (None, True)


def test_priorities_order_the_servers_queue(remote):
    hold = Hold()
    served = ds.op(lambda x: hold(x), replicas=1)
    step = remote(served)
    futures = [hold.occupy(step, "first"), *(step.options(priority=x).submit(x) for x in (-3, 0, 0.25, 7, 0.5))]
    eventually(lambda: pending(served) == 6)
    hold.finish(futures)
    assert hold.seen == ["first", 7, 0.5, 0.25, 0, -3]


def test_cancelling_closing_and_timing_out_drop_the_servers_work(remote):
    hold = Hold()
    served = ds.op(lambda x: hold(x), replicas=1)
    step = remote(served)

    async def cancel():
        task = asyncio.create_task(step.acall("cancelled"))
        await asyncio.to_thread(eventually, lambda: pending(served) == 2)
        task.cancel()

    first = hold.occupy(served, "first")
    run_async(cancel())
    eventually(lambda: pending(served) == 1)
    with pytest.raises(TimeoutError):
        step.options(timeout=0.05)("late")
    eventually(lambda: pending(served) == 1)
    closed = step.submit("closed")
    eventually(lambda: pending(served) == 2)
    step.close(0)
    eventually(lambda: pending(served) == 1)
    assert outcomes([closed]) == [ds.Closed]
    hold.finish([first])
    assert step.start()("last") == "last"
    assert hold.seen == ["first", "last"]


def test_a_call_without_a_deadline_has_a_limit(remote):
    hold = Hold()
    step = remote(lambda x: hold(x), timeout=LATER / 2)
    patient = hold.occupy(step.options(timeout=FOREVER), 1)
    with pytest.raises(TimeoutError, match=r"no answer within timeout \(0.2 s\)"):
        step(2)
    assert hold.finish([patient]) == [1]


def test_calls_take_turns_and_avoid_a_busy_server(start):
    hold = Hold()
    urls = [start(lambda x, name=name: hold(name) if x else name).address for name in "ab"]
    with ds.Remote(urls, "step") as step:
        eventually(lambda: {step(0), step(0)} == {"a", "b"})
        held = hold.occupy(step, 1)
        assert {step(0) for _ in range(4)} == {"a", "b"} - {*hold.seen}
        hold.finish([held])


def test_dead_and_silent_servers_delay_nothing(start, scheme):
    with unanswered(scheme) as dead, unanswered(scheme, listens=True) as silent:
        with ds.Remote([dead, silent, start(same).address], "step", connect_timeout=FOREVER) as step:
            assert list(step.map(range(20))) == list(range(20))
        with ds.Remote(silent, "step", connect_timeout=0.05) as step, pytest.raises(ds.Error, match="connect_timeout"):
            step(1)


def test_a_server_that_stops_loses_no_call_and_is_used_again_later(start, scheme):
    hold = Hold()
    first, second = start(lambda x: hold("a") if x else "a"), start(lambda x: "b")
    with ds.Remote([first.address, second.address], "step") as step:
        eventually(lambda: step(0) == "a")
        eventually(lambda: step(0) == "b")
        admitted = hold.occupy(step, 1)
        (closing := threading.Thread(target=first.close)).start()
        assert "b" in results([step.submit(0) for _ in range(20)])
        assert hold.finish([admitted]) == ["a"]
        closing.join()
        assert {step(0) for _ in range(10)} == {"b"}
        with ds.serve({"step": lambda x: "again"}, port=first.port, grpc_port=first.grpc_port):
            eventually(lambda: step(0) == "again")
            step.close()


def test_a_call_that_a_server_cuts_short_does_not_run_on_another(start):
    hold = Hold()
    first, second = start(lambda x: hold(x) if x else "a"), start(lambda x: "b")
    with ds.Remote([first.address, second.address], "step") as step:
        eventually(lambda: step(0) == "a")
        eventually(lambda: step(0) == "b")
        cut = hold.occupy(step, 1)
        first.close(0)
        assert "may have run" in str(cut.exception(PATIENCE))
        assert step(0) == "b"
        hold.finish([])


def test_a_restart_of_the_only_server_goes_unnoticed(start):
    server = start(same)
    with ds.Remote(server.address, "step") as step:
        assert step(1) == 1
        for is_missed in False, True:
            server.close()
            if is_missed:
                with pytest.raises(ds.Error, match="no server"):
                    step(1)
            with ds.serve({"step": double}, port=server.port, grpc_port=server.grpc_port):
                assert step(1) == 2


def test_overload_is_passed_over_but_an_ops_error_is_not(start):
    hold, failures = Hold(), []
    full = ds.op(lambda x: hold("full"), max_pending=1)
    with ds.Remote([start(full).address, start(lambda x: "free").address], "step") as step:
        held = hold.occupy(full, 0)
        assert {step(0) for _ in range(10)} == {"free"}
        hold.finish([held])
        eventually(lambda: step(0) == "full")
    urls = [start(lambda x: explode(failures.append(x))).address for _ in range(2)]
    with ds.Remote(urls, "step") as step, pytest.raises(ds.Error, match="Boom"):
        step(1)
    assert failures == [1]


def test_tls_and_a_token(start, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    url = start(same, token="secret", tls_cert=tmp_path / "server.pem").address
    connect = functools.partial(ds.Remote, url, "step", token="secret", tls_ca=tmp_path / "ca.pem")
    with unanswered() as proxy:
        for name in "grpc_proxy", "https_proxy", "http_proxy":
            monkeypatch.setenv(name, proxy)
        monkeypatch.setenv("no_proxy", "")
        with connect(replicas=8) as step:
            sent = [bytes(size) for size in (1, 70_000, 130_000, 400_000)] * 100  # All manner of reads and writes.
            assert list(map(len, step.options(timeout=PATIENCE).map(sent))) == list(map(len, sent))
    for change, cause in (
        ({"token": "x"}, "token="),
        ({"tls_ca": None}, "(?i)certificate"),
        ({"tls_ca": __file__}, "PEM"),
    ):
        with pytest.raises(ds.Error, match=cause), connect(**change) as step:
            step(1)


def test_a_mounted_application_is_reached_by_its_path():
    app = fastapi.FastAPI()
    app.mount("/ml/é", ds.asgi({"a/b c": double}))
    with running(app) as server, ds.Remote(f" HTTP://127.0.0.1:{server.port}/ml/é/\n", "a/b c") as step:
        assert step("a" * 100_000) == "a" * 200_000


def test_a_call_keeps_nothing_and_a_dropped_remote_lets_go(start, scheme):
    with unanswered(scheme) as dead:
        step, x = ds.Remote([dead, start(same).address], "step"), np.ones(100_000)
        context = contextvars.Context()
        context.run(contextvars.ContextVar("held").set, x)
        watched = [weakref.ref(x), weakref.ref(context.run(step, x))]
        del x, context
        eventually(lambda: all(each() is None for each in watched))
    del step
    gc.collect()
    eventually(lambda: not any("remote" in thread.name for thread in threading.enumerate()))


@pytest.fixture
def quiet_grpc(monkeypatch):
    monkeypatch.setenv("GRPC_VERBOSITY", "ERROR")  # It logs each fork.


@pytest.mark.usefixtures("quiet_grpc")
@in_own_process("2 4 fork 6 6")
def test_after_a_fork_rest_works_and_grpc_says_why_not():
    with ds.serve({"step": double}, port=0, grpc_port=0) as server:
        used, unused, rpc = (ds.Remote(url, "step") for url in (server.url, server.url, server.grpc_url))
        used(0), rpc(0)
        if not os.fork():
            try:
                print(used(1), unused(2), rpc(3), flush=True)
            except ds.Error as error:
                print(used(1), unused(2), "fork" if "before a fork" in str(error) else error, flush=True)
            finally:
                os._exit(0)
        os.wait()
        print(used(3), rpc(3))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"urls": "localhost:8000"}, "must be like"),
        ({"urls": []}, "empty"),
        ({"urls": [8000]}, "a string"),
        ({"urls": "http://127.0.0.1:port"}, "not a URL"),
        ({"urls": "http://user:secret@127.0.0.1"}, "^(?!.*secret).*token="),
        ({"urls": "grpc://127.0.0.1:1/path"}, "takes none"),
        ({"urls": "http://127.0.0.1/v2/models/a/infer"}, "before /v2"),
        ({"name": ""}, "name"),
        ({"token": "a\r\nb"}, "token"),
        ({"tls_ca": "ca.pem"}, "https"),
        ({"timeout": 0}, "timeout"),
        ({"version": 1.5}, "version"),
    ],
)
def test_a_mistake_in_declaring_is_explained(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ds.Remote(**{"urls": "http://127.0.0.1:1", "name": "step", **arguments})
