import gc
import json
import pickle
import weakref

import numpy as np
import pytest

import dagserve as ds
from dagserve.observe.table import Stats
from dagserve.observe.text import columns
from dagserve.runtime.stats import Timing
from tests.core.support import Boom, chain, double, explode, increment, same
from tests.observe.support import AWKWARD, ESCAPED, UNPRINTABLE, Page, queued_behind_one


def counted(name, ran, waited=0.0, replicas=0, batch=None, batches=None, calls=100):
    """A step and what it might have counted in 10 seconds. `batches` maps rows to a count and their seconds."""
    counters = ds.NodeStats(
        calls=calls,
        errors=0,
        batch_sizes={rows: count for rows, (count, _) in (batches or {}).items()},
        batch_seconds={rows: seconds for rows, (_, seconds) in (batches or {}).items()},
        latency=Timing(ran, 0.001, 0.02, 0.03),
        queue_wait=Timing(waited, 0, 0.5, 1),
        elapsed=10,
        replica_seconds=(ran / max(replicas, 1),) * replicas,
        unfused={},
    )
    return ds.op(same, name=name, batch=batch, replicas=replicas or None), counters


def table(*nodes):
    steps = {step.name: step for step, _ in nodes}
    return Stats.of(chain(*steps.values()), {step.name: counters for step, counters in nodes}, steps)


def test_the_table_reads_in_a_terminal():
    stats = table(counted("fetch", 2), counted("model", 6, replicas=2, batch=8, batches={4: (25, 6)}))
    assert str(stats).splitlines()[:3] == [
        "step   calls  errors  time  run p50  run p99  queue p50  queue p99  batch rows     busy",
        "fetch    100       0   25%     1 ms    20 ms          0     500 ms",
        "model    100       0   75%     1 ms    20 ms          0     500 ms   4 (max 4)  30% 30%",
    ]


def test_real_counts_are_a_mapping_and_plain_data():
    step = chain(ds.op(double, batch=4, replicas=2), ds.fallback(explode, same))
    step(np.ones(3))
    stats = step.stats()
    data = json.loads(json.dumps(stats.to_dict()))
    assert isinstance(stats, dict) and stats["explode"].errors == data["explode"]["errors"] == 1
    assert data["double"]["batch_sizes"] == {"3": 1} and len(data["double"]["busy"]) == 2
    assert pickle.loads(pickle.dumps(stats)) == stats


def test_a_step_without_traffic_has_a_table_and_no_advice():
    stats = chain(increment).stats()
    assert str(stats).split() == ["step", "calls", "errors", "increment", "0", "0"]
    assert stats.bottleneck is None and stats.advice == [] and "increment" in Page(stats._repr_html_()).texts


def test_a_nested_pipeline_is_not_the_bottleneck():
    step = chain(chain(increment))
    step(1)
    assert step.stats().shares() == {"increment": 1} and step.stats().bottleneck == "increment"


def test_a_shadow_is_not_the_bottleneck():
    (answer, quick), (candidate, slow) = counted("answer", 1), counted("candidate", 9)
    root, steps = ds.shadow(answer, candidate), {"answer": answer, "candidate": candidate}
    assert Stats.of(root, {"answer": quick, "candidate": slow}, steps).bottleneck == "answer"


def test_stats_keep_no_step_alive():
    step = ds.op(same, replicas=2)
    step(1)
    stats, alive = step.stats(), weakref.ref(step)
    del step
    gc.collect()
    assert alive() is None and stats.bottleneck == "same"


def test_a_batch_counts_once_towards_the_share():
    stats = table(counted("fused", 100, replicas=1, batch=50, batches={50: (2, 2)}), counted("plain", 6))
    assert stats.shares() == {"fused": 0.25, "plain": 0.75}


def test_full_replicas_outrank_a_function_that_only_takes_long():
    stats = table(counted("fetch", 300), counted("model", 9.8, waited=200, replicas=1))
    assert stats.bottleneck == "model" and "raise replicas= above 1, or set batch=" in stats.advice[0]


def test_a_busy_step_with_room_in_its_batches_is_not_blamed_for_a_line_elsewhere():
    fused = counted("model", 30, waited=20, replicas=1, batch=8, batches={4: (25, 9.5)})
    assert table(counted("fetch", 20, waited=300), fused).bottleneck == "fetch"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"ran": 9}, "make its own code quicker"),
        ({"ran": 9, "waited": 50}, "workers="),
        ({"ran": 9, "waited": 50, "replicas": 1, "batch": 4, "batches": {4: (25, 9)}}, "raise batch= above 4"),
        ({"ran": 9, "waited": 50, "replicas": 1, "batch": ds.Batch(64, wait=0.5), "batches": {4: (25, 9)}}, "hardly"),
        ({"ran": 9, "replicas": 1, "batch": 8, "batches": {1: (20, 2), 8: (10, 7.5)}}, "Fusing does not help 'x'"),
    ],
)
def test_advice(node, words):
    assert words in " ".join(table(counted("x", **node)).advice)


def test_a_remote_steps_time_is_put_down_to_its_servers():
    [advice] = table((ds.Remote("http://127.0.0.1:1", "x"), counted("x", 9, replicas=256)[1])).advice
    assert "its servers or the network" in advice


def test_fusing_that_helps_draws_no_remark():
    assert len(table(counted("x", 3, replicas=1, batch=8, batches={1: (20, 2), 8: (10, 1.2)})).advice) == 1


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([np.ones((1, width)) for width in range(1, 12)], "shapes differ"),
        ([[0, 0, 0]] * 12, "one call takes over half of a batch"),
    ],
)
def test_it_says_why_waiting_calls_did_not_fuse(calls, words):
    assert words in queued_behind_one(calls, batch=4).stats().advice[-1]


def test_it_says_when_calls_came_one_at_a_time():
    step = ds.op(same, batch=8)
    for _ in range(10):
        step([1])
    assert "one at a time" in step.stats().advice[-1]


def test_calls_that_fused_are_not_said_not_to():
    assert "did not fuse" not in str(queued_behind_one([[0]] * 12, batch=4).stats())


def test_names_stay_text():
    step = chain(*(ds.op(same, name=name) for name in AWKWARD), ds.op(explode, name=UNPRINTABLE))
    with pytest.raises(Boom):
        step(1)
    stats = step.stats()
    page = Page(stats._repr_html_())
    assert {*AWKWARD, ESCAPED} <= set(page.texts)
    assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    lines = str(stats).splitlines()[: len(stats) + 1]
    assert "\x1b" not in str(stats) and lines[-1].startswith(ESCAPED) and len(set(map(columns, lines))) == 1
