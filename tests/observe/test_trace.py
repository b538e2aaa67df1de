import asyncio
import contextvars
import gc
import itertools
import json
import threading
import weakref

import pytest

import dagserve as ds
from tests.core.support import Boom, Hold, Token, chain, double, explode, increment, meeting, same
from tests.observe.support import AWKWARD, ESCAPED, UNPRINTABLE, Page, hints, queued_behind_one, texts


def of_kind(trace, kind):
    return [each for each in trace.slices if each.kind == kind]


def saved(trace, tmp_path):
    trace.save(tmp_path / "trace.json")
    return json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_only_requests_inside_the_block_are_kept():
    step, hold = chain(increment, double), Hold()
    held = ds.op(hold)
    step(0)
    with ds.trace() as trace:
        step(1)
        late = hold.occupy(held, 1)
    step(2)
    hold.finish([late])
    [request], (first, second) = of_kind(trace, "request"), of_kind(trace, "run")
    assert (request.name, first.name, second.name) == ("chain", "increment", "double")
    assert request.began <= first.began <= first.ended <= second.began <= second.ended <= request.ended


def test_branches_lie_on_their_own_named_threads(tmp_path):
    meet = ds.op(meeting(2))
    with ds.trace() as trace, ds.pipeline(lambda x: (meet(x), meet(x))) as step:
        step(1)
    events = saved(trace, tmp_path)
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    threads = {names[event["tid"]] for event in events if event["ph"] == "X"}
    assert len(threads) == 2 and threading.current_thread().name in threads
    assert not any(name.startswith("thread ") for name in threads) and threads <= set(hints(trace.to_svg()))


def test_threads_that_inherit_an_id_keep_their_own_names(tmp_path):
    step, names = ds.op(same), [f"caller {index}" for index in range(8)]
    with ds.trace() as trace:
        for name in names:
            thread = threading.Thread(target=step, args=(1,), name=name)
            thread.start()
            thread.join()
    assert [event["args"]["name"] for event in saved(trace, tmp_path) if event["ph"] == "M"] == names


def test_a_batch_is_one_slice_that_names_its_requests(tmp_path):
    with ds.trace() as trace:
        queued_behind_one([[1], [2, 3], [4]], batch=8)
    first, *rest = (request.requests[0] for request in of_kind(trace, "request"))
    events = saved(trace, tmp_path)
    runs = [event["args"] | {"requests": sorted(event["args"]["requests"])} for event in events if event["ph"] == "X"]
    assert runs == [{"requests": [first], "rows": 1}, {"requests": rest, "rows": 4}]
    waits = [event["args"]["requests"][0] for event in events if event["ph"] == "b" and event["cat"] == "queue"]
    assert set(rest) <= set(waits)
    assert "waiting for held" in texts(trace.to_svg())
    assert any("a batch of 4 rows" in hint and f"#{rest[2]}" in hint for hint in hints(trace.to_svg()))


def test_a_split_call_is_in_each_of_its_batches():
    with ds.trace() as trace:
        ds.op(same, batch=2)([1, 2, 3, 4, 5])
    assert [run.rows for run in of_kind(trace, "run")] == [2, 2, 1]


def test_no_two_slices_overlap_on_a_track(tmp_path):
    barrier = asyncio.Barrier(3)

    async def gather(x):
        return await barrier.wait()

    with ds.trace() as trace:
        ds.each(gather)([1, 2, 3])
    events = saved(trace, tmp_path)
    runs = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    assert len(runs) == 3
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 1e-6 for a, b in itertools.pairwise(runs))
    begun, ended = ([event["id2"] for event in events if event["ph"] == phase] for phase in "be")
    assert begun == ended and len({each["local"] for each in begun}) == len(begun)


def test_a_nested_pipeline_is_not_work_on_a_thread():
    with ds.trace() as trace:
        chain(chain(increment))(1)
    assert [each.name for each in of_kind(trace, "run")] == ["increment"]
    assert [each.name for each in of_kind(trace, "pipeline")] == ["chain"]


def test_a_request_that_an_op_makes_names_its_parent():
    inner = ds.op(increment)
    with ds.trace() as trace:
        ds.op(lambda x: inner(x))(1)
    outer, made = of_kind(trace, "request")
    assert [made.parent] == outer.requests


def test_it_keeps_the_latest_within_its_limit():
    step = chain(increment, double)
    with ds.trace(limit=30) as trace:
        for x in range(1000):
            step(x)
        ds.op(same)(1)
    requests = of_kind(trace, "request")
    assert len(requests) == 11 and trace.dropped == 990 and requests[-1].name == "same"
    assert "The last 11 of 1,001 requests" in trace._repr_html_()


def test_one_huge_request_is_bounded_too():
    with ds.trace(limit=4000) as trace:
        ds.each(same)(range(5000))
    assert len(of_kind(trace, "run")) == 3999 and len(hints(trace.to_svg())) < 3100


def test_it_keeps_no_value_error_or_context():
    token, variable = Token(), contextvars.ContextVar("variable")
    alive, reset = weakref.ref(token), variable.set(token)
    with ds.trace() as trace, pytest.raises(Boom):
        chain(same, explode)(token)
    variable.reset(reset)
    del token
    gc.collect()
    assert alive() is None
    assert [(run.name, run.error) for run in of_kind(trace, "run")] == [("same", None), ("explode", "Boom")]


def test_an_empty_trace_displays_and_saves(tmp_path):
    with ds.trace() as trace:
        pass
    assert "No request" in trace._repr_html_() and saved(trace, tmp_path) == [] and hints(trace.to_svg()) == []


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="limit"):
        ds.trace(limit=0)
    with ds.trace() as trace, pytest.raises(RuntimeError, match="already recording"):
        trace.__enter__()


def test_names_stay_text(tmp_path):
    with ds.trace() as trace:
        chain(*(ds.op(same, name=name) for name in (*AWKWARD, UNPRINTABLE)))(1)
    assert [event["name"] for event in saved(trace, tmp_path) if event["ph"] == "X"] == [*AWKWARD, ESCAPED]
    assert {*AWKWARD, ESCAPED} <= set(texts(trace.to_svg()))
    assert Page(trace._repr_html_()).tags == {"div", "svg", "g", "line", "rect", "text", "title"}
