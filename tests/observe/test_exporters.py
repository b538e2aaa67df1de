import asyncio
import gc
import os
import signal
import sys
import weakref

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser

import dagserve as ds
from tests.core.support import (
    SOON,
    WAYS,
    Boom,
    Hold,
    chain,
    double,
    explode,
    in_own_process,
    in_thread,
    increment,
    same,
)
from tests.observe.support import AWKWARD, UNPRINTABLE, queued_behind_one


def registered(*steps):
    registry = CollectorRegistry()
    registry.register(ds.PrometheusCollector(*steps))
    return registry


def test_metrics_follow_the_counters():
    step = chain(increment, ds.fallback(explode, double))
    registry = registered(step)
    for calls in (1, 2):
        step(1)
        assert registry.get_sample_value("dagserve_calls_total", {"step": "chain", "node": "increment"}) == calls
        assert registry.get_sample_value("dagserve_errors_total", {"step": "chain", "node": "explode"}) == calls
    p99 = registry.get_sample_value("dagserve_run_seconds", {"step": "chain", "node": "double", "quantile": "0.99"})
    assert p99 == step.stats()["double"].latency.p99


def requests_of(step):
    registry = registered(step)
    names = "requests_total", "request_errors_total", "request_seconds_count", "request_seconds_sum"
    return [registry.get_sample_value(f"dagserve_{name}", {"step": step.name}) for name in names]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [ds.op, chain, lambda function: ds.fallback(explode, function)])
def test_a_steps_own_requests_are_counted_from_end_to_end(way, make):
    step = make(lambda x: 1 // x)
    WAYS[way](step.options(priority=1), 1)
    with pytest.raises(ZeroDivisionError):
        WAYS[way](step, 0)
    *counts, seconds = requests_of(step)
    assert counts == [2, 1, 2]
    assert sum(node.latency.total for node in step.stats().values()) <= seconds + 1e-9 < 1000
    chain(step)(1)  # As a node, it serves another step's request.
    assert requests_of(step)[0] == 2


def test_a_request_that_times_out_in_line_is_an_error_and_a_cancelled_one_is_not():
    hold = Hold()
    step = chain(hold, workers=1, max_pending=2)
    first = hold.occupy(step, 1)
    queued = step.submit(2)
    with pytest.raises(TimeoutError):
        step.options(timeout=SOON)(3)
    assert queued.cancel()
    hold.finish([first])
    *counts, seconds = requests_of(step)
    assert counts == [3, 1, 3] and seconds >= 3 * SOON


def test_batch_sizes_are_a_histogram():
    step = queued_behind_one([[1], [2, 3]], batch=8)
    registry, labels = registered(step), {"step": "held", "node": "held"}
    bounds = "1.0", "2.0", "4.0", "+Inf"
    assert [registry.get_sample_value("dagserve_batch_rows_bucket", labels | {"le": le}) for le in bounds] == [
        1,
        1,
        2,
        2,
    ]
    assert registry.get_sample_value("dagserve_batch_rows_sum", labels) == 4
    assert registry.get_sample_value("dagserve_replica_busy_seconds_total", labels | {"replica": "0"}) > 0


def test_names_survive_the_strict_parser():
    step = chain(*(ds.op(same, name=name, batch=2) for name in (*AWKWARD, UNPRINTABLE)))
    step([1])
    families = parser.text_string_to_metric_families(exposition.generate_latest(registered(step)).decode())
    assert set(AWKWARD) < {sample.labels.get("node") for family in families for sample in family.samples}


def test_a_collector_keeps_no_step_alive_and_takes_a_new_one_of_the_same_name():
    step, registry = ds.op(same), CollectorRegistry()
    collector, alive = ds.PrometheusCollector(step), weakref.ref(step)
    registry.register(collector)
    del step
    gc.collect()
    assert alive() is None and b'step="same"' not in generate_latest(registry)
    collector.add(again := ds.op(same))
    again(1)
    assert registry.get_sample_value("dagserve_calls_total", {"step": "same", "node": "same"}) == 1


def test_a_broken_pipeline_does_not_fail_the_scrape(caplog):
    broken, sound = ds.pipeline(lambda x: 1 if x else 0), ds.op(same)
    assert b'step="same"' in generate_latest(registered(broken, sound))
    assert "cannot read the stats" in caplog.text


def test_a_collector_refuses_mistakes():
    steps = ds.op(same), ds.op(same)
    with pytest.raises(ValueError, match="two steps are named 'same'"):
        ds.PrometheusCollector(*steps)
    with pytest.raises(TypeError, match="expected an op"):
        ds.PrometheusCollector(same)


class Spans:
    def __init__(self, **settings):
        self.provider = TracerProvider(shutdown_on_exit=False, **settings)
        self.memory = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.memory))
        self.open = self.provider.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self.memory.get_finished_spans() if span.name == name]

    def parents(self):
        spans = {span.context.span_id: span for span in self.memory.get_finished_spans()}
        return sorted((span.name, spans[span.parent.span_id].name) for span in spans.values() if span.parent)


@pytest.fixture
def spans():
    spans = Spans()
    with ds.export_spans(spans.provider):
        yield spans


@pytest.mark.parametrize(
    "call",
    [
        lambda step: step(1),
        lambda step: step.submit(1).result(),
        lambda step: asyncio.run(step.acall(1)),
        lambda step: list(step.map([1])),
    ],
    ids=["call", "submit", "acall", "map"],
)
def test_spans_join_the_callers_trace(spans, call):
    with spans.open("handler"):
        call(chain(increment, double))
    assert spans.parents() == [("chain", "handler"), ("double", "chain"), ("increment", "chain")]
    [handler], [node] = spans.named("handler"), spans.named("double")
    assert node.context.trace_id == handler.context.trace_id
    assert handler.start_time - 10**9 < node.start_time <= node.end_time < handler.end_time + 10**9


def test_calls_that_share_a_batch_keep_their_own_traces(spans):
    hold = Hold()
    step = ds.op(hold, name="held", batch=8)
    futures = [hold.occupy(step, [0])]
    for caller in ("a", "b"):
        with spans.open(caller):
            futures.append(step.submit([1]))
    hold.finish(futures)
    fused = [span for span in spans.named("held") if span.attributes.get("dagserve.batch.rows") == (2,)]
    assert {span.context.trace_id for span in fused} == {spans.named(caller)[0].context.trace_id for caller in "ab"}
    assert len({span.attributes["dagserve.batch.ids"] for span in fused}) == 1


def test_a_request_that_an_op_makes_lies_under_its_parent(spans):
    first, second = (ds.pipeline(lambda x: x, name=name) for name in ("first", "second"))

    def calls_both(x):
        with spans.open("own"):
            first(x)
        return second(x)

    chain(calls_both)(1)
    assert spans.parents() == [("calls_both", "chain"), ("first", "own"), ("second", "chain")]


def test_processors_see_the_callers_baggage_on_any_thread(spans):
    class Copier(SpanProcessor):
        def on_start(self, span, parent_context=None):
            span.set_attributes(baggage.get_all(parent_context))

    spans.provider.add_span_processor(Copier())
    token = context.attach(baggage.set_baggage("tenant", "a"))
    future = chain(increment).submit(1)
    context.detach(token)
    future.result()
    assert [spans.named(name)[0].attributes.get("tenant") for name in ("chain", "increment")] == ["a", "a"]


@in_own_process(prints="1")
def test_a_fork_in_the_middle_of_an_export_hangs_no_child():
    spans, hold = Spans(), Hold()
    export = ds.export_spans(spans.provider)

    def exporting():
        with export._lock:
            hold()

    in_thread(exporting)
    hold.wait_for()
    if not os.fork():
        signal.alarm(5)
        ds.pipeline(same)(1)
        print(len(spans.named("same")), flush=True)
        os._exit(0)
    os.wait()
    hold.release()


def test_a_failure_marks_the_node_and_the_request(spans):
    with pytest.raises(Boom):
        chain(same, explode)(1)
    codes = [spans.named(name)[0].status.status_code for name in ("same", "explode", "chain")]
    assert codes == [StatusCode.UNSET, StatusCode.ERROR, StatusCode.ERROR]
    assert spans.named("explode")[0].attributes["error.type"] == "Boom"


def test_a_provider_that_raises_fails_no_request_and_is_logged_once(spans, caplog, monkeypatch):
    monkeypatch.setattr(spans.provider.id_generator, "generate_span_id", explode)
    assert list(chain(increment).map(range(3))) == [1, 2, 3]
    assert caplog.text.count("exporting spans failed") == 1


def test_exporting_again_doubles_nothing_and_closing_ends_it(spans):
    step = chain(same)
    with ds.export_spans(spans.provider):
        step(1)
    step(2)
    assert len(spans.named("chain")) == 1


def test_the_sampler_is_heeded():
    spans = Spans(sampler=ALWAYS_OFF)
    with ds.export_spans(spans.provider):
        assert chain(same)(1) == 1
    assert not spans.memory.get_finished_spans()


@pytest.mark.parametrize(
    ("module", "make", "extra"),
    [
        ("prometheus_client", "PrometheusCollector", "prometheus"),
        ("opentelemetry.trace", "export_spans", "opentelemetry"),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, module, make, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ds.Error, match=rf"dagserve\[{extra}\]"):
        getattr(ds, make)()
