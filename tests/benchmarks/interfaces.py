"""Each feature through each interface in the process, beside its floor.

The four times of a row are by call / `submit` / `acall` / `map`, one call at a time but for `map`. Their floors are the
plain function (or the bare engine), that on a `ThreadPoolExecutor`, that by `run_in_executor`, and the built-in `map`.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import dagserve as ds
from tests.benchmarks import commands
from tests.benchmarks.harness import chosen
from tests.benchmarks.onnx_networks import dense, engine
from tests.benchmarks.ways import (
    Plain,
    four_ways,
    from_tasks,
    from_threads,
    open_loop_acall,
    open_loop_submit,
    under_load,
)

MLP = (200, 800, 800, 12)


def floats(*shape):
    return np.random.default_rng(1).random(shape, dtype=np.float32)


def increment(x):
    return x + 1


def shout(texts):
    return [text.upper() for text in texts]


def combine(fields):
    return fields["a"] * fields["b"] + fields["c"]


def count_tokens(ids):
    return np.count_nonzero(ids, axis=1)


def op(function, make_input, **arguments):
    return lambda work: four_ways(work, ds.op(function, **arguments), function, make_input())


def pipeline(wire, make_input):
    """`wire(op, pipeline, each)` gives the step, and with plain stand-ins for those three its floor."""

    def plain_each(function):
        return lambda items: [function(item) for item in items]

    def measure(work):
        plain = wire(lambda function: function, lambda function: function, plain_each)
        return four_ways(work, wire(ds.op, ds.pipeline, ds.each), plain, make_input())

    return measure


def chain(op, pipeline, each, length=3):
    step = op(increment)

    def body(x):
        for _ in range(length):
            x = step(x)
        return x

    return pipeline(body)


def nested(op, pipeline, each, depth=4):
    step = op(increment)
    inner = step if depth == 1 else nested(op, pipeline, each, depth - 1)
    return pipeline(lambda x: step(inner(x)))


def two_readers(op, pipeline, each):
    size, first = op(len), op(lambda fields: fields["field 0"])
    return pipeline(lambda fields: (size(fields), first(fields)))


def over_items(op, pipeline, each):
    return each(op(increment))


def fields(count):
    return {f"field {index}": floats(1, 4) for index in range(count)}


def with_deadline(work):
    return four_ways(work, ds.op(increment).options(timeout=5), increment, 1)


def with_node_deadline(work):
    step = ds.op(increment)
    return four_ways(
        work, ds.pipeline(lambda x: step.options(timeout=5)(step(x))), lambda x: increment(increment(x)), 1
    )


def async_op(work):
    async def increment_soon(x):
        await asyncio.sleep(0)
        return x + 1

    return four_ways(work, ds.op(increment_soon), increment, 1)


def padded(work):
    count = ds.each(ds.op(count_tokens, batch=ds.Batch(32, pad={"ids": 0})))
    sentences = [np.ones((1, 5 + index % 40), np.int64) for index in range(256)]
    return four_ways(work, count, lambda sentences: [count_tokens(ids) for ids in sentences], sentences)


def split(work):
    def in_slices(x):
        return np.concatenate([increment(x[at : at + 64]) for at in range(0, len(x), 64)])

    return four_ways(work, ds.op(increment, batch=64), in_slices, floats(10_000, 16))


def model(widths, rows, **arguments):
    return lambda work: four_ways(
        work, ds.Model(dense(*widths), **arguments), engine(dense(*widths)), floats(rows, widths[0])
    )


def three_ops():
    return chain(ds.op, ds.pipeline, ds.each), chain(lambda each: each, lambda each: each, None), 1


def fused_mlp():
    return ds.Model(dense(*MLP), batch=64), engine(dense(*MLP)), floats(1, MLP[0])


def threads(subject, callers):
    def measure(work):
        step, function, x = subject()
        with step:
            return under_load(work, *(partial(from_threads, each, x, callers) for each in (step, function)))

    return measure


def handed_off(subject, load):
    """`load(step, x)` beside the same load on one thread of the standard library's."""

    def measure(work):
        step, function, x = subject()
        with step, ThreadPoolExecutor(1) as executor:
            return under_load(work, *(partial(load, each, x) for each in (step, Plain(function, executor))))

    return measure


def tasks(subject, callers):
    return handed_off(subject, lambda step, x: from_tasks(step.acall, x, callers))


ROWS = {
    "Op, 16 bytes": op(increment, partial(floats, 1, 4)),
    "Op, 40 MB": op(increment, partial(floats, 10, 1_000_000)),
    "Op, a string": op(str.upper, lambda: "sixteen letters."),
    "Op, a dict of 3 arrays": op(combine, lambda: dict.fromkeys("abc", floats(1, 4))),
    "Op with retries, 16 bytes": op(increment, partial(floats, 1, 4), retries=2),
    "Op with a deadline": with_deadline,
    "Async op": async_op,
    "Pipeline of 3 ops": pipeline(chain, lambda: 1),
    "Pipeline of 3 ops, 40 MB": pipeline(chain, partial(floats, 10, 1_000_000)),
    "Pipeline with a node's deadline": with_node_deadline,
    "Pipelines nested 4 deep": pipeline(nested, lambda: 1),
    "Two readers of a dict of 1,000 arrays": pipeline(two_readers, partial(fields, 1000)),
    "each, 1 item": pipeline(over_items, lambda: [1]),
    "each, 10,000 items": pipeline(over_items, lambda: list(range(10_000))),
    "Batched op, 16 bytes": op(increment, partial(floats, 1, 4), batch=64),
    "Batched op, 40 MB": op(increment, partial(floats, 10, 1_000_000), batch=64),
    "Batched op, 1 string": op(shout, lambda: ["sixteen letters."], batch=64),
    "Batched op, 10,000 strings, split": op(shout, lambda: ["sixteen letters."] * 10_000, batch=64),
    "Batched op, a dict of 3 arrays": op(combine, lambda: dict.fromkeys("abc", floats(1, 4)), batch=64),
    "Batched op, 10,000 rows, split": split,
    "Batched op, each over 256 padded rows": padded,
    "Model, 16 bytes": model((4, 2), 1),
    "Model, 40 MB": model((1000, 4), 10_000),
    "Model, batched, 16 bytes": model((4, 2), 1, batch=64),
    "Model, batched, 40 MB, split": model((1000, 4), 10_000, batch=1024),
    "Pipeline, 256 threads: time / CPU": threads(three_ops, 256),
    "Pipeline, 1 task: time / CPU": tasks(three_ops, 1),
    "Pipeline, 64 tasks: time / CPU": tasks(three_ops, 64),
    "Pipeline, 256 tasks: time / CPU": tasks(three_ops, 256),
    "Batched model, 256 threads: time / CPU": threads(fused_mlp, 256),
    "Batched model, 256 tasks: time / CPU": tasks(fused_mlp, 256),
    "Pipeline, submit at 2,000/s: p50 / p99": handed_off(three_ops, partial(open_loop_submit, per_second=2000)),
    "Pipeline, acall at 2,000/s: p50 / p99": handed_off(three_ops, partial(open_loop_acall, per_second=2000)),
    "Batched model, submit at 5,000/s: p50 / p99": handed_off(fused_mlp, partial(open_loop_submit, per_second=5000)),
    "Batched model, acall at 5,000/s: p50 / p99": handed_off(fused_mlp, partial(open_loop_acall, per_second=5000)),
    **commands.ROWS,
}


def run(only=""):
    return chosen(ROWS, only)
