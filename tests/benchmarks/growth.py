"""Ten times the usual graph, callers and payload. The cost of each unit may grow by half at most."""

import asyncio
import contextlib
import time
from functools import partial

import dagserve as ds
from tests.benchmarks import interfaces
from tests.benchmarks.harness import chosen, costs, interleave
from tests.benchmarks.interfaces import floats, increment
from tests.benchmarks.ways import by_acall, by_call, from_tasks, from_threads, timed

LIMIT = 1.5
LONG_ROUND = 1  # Seconds, so that both sizes meet their share of full garbage collections.


def grown(usual, make_measure):
    """`make_measure(size, stack)` gives a function that times one unit."""

    def compare(work):
        with contextlib.ExitStack() as stack:
            small, large = interleave([make_measure(size, stack) for size in (usual, 10 * usual)], 5)
        return costs(work, large, f"at {usual:,}", small, LIMIT)

    return compare


def called(make_step, make_input, way=by_call, seconds=0.05):
    def make_measure(size, stack):
        measure = timed(partial(way, stack.enter_context(make_step(size)), make_input(size)), seconds)
        return lambda: measure() / size

    return make_measure


def loaded(load, subject):
    def make_measure(callers, stack):
        step, _, x = subject()
        stack.enter_context(step)
        return lambda: load(step.acall if load is from_tasks else step, x, callers)[0]

    return make_measure


def fan_out(width):
    step, total = ds.op(increment), ds.op(lambda *parts: sum(parts))
    return ds.pipeline(lambda x: total(*[step(x) for _ in range(width)]))


def chain(length):
    return interfaces.chain(ds.op, ds.pipeline, ds.each, length)


def nested(depth):
    return interfaces.nested(ds.op, ds.pipeline, ds.each, depth)


def started(size, stack):
    def measure():
        began = time.perf_counter()
        with fan_out(size):
            return (time.perf_counter() - began) / size

    return measure


def all_submitted(step, items, count):
    for _ in range(count):
        for future in [step.submit(item) for item in items]:
            future.result()


def awaited(step, x, count):
    with asyncio.Runner() as loop:
        by_acall(loop, step, x, count)


async def increment_soon(x):
    return x + 1


def numbers(count):
    return list(range(1000, 1000 + count))


def batched(size):
    return ds.op(increment, batch=64)


ROWS = {
    "Chain of 1,000 by acall, per node": grown(100, called(chain, lambda _: 1000, awaited)),
    "Fan-out of 1,000, per node": grown(100, called(fan_out, lambda _: 1000)),
    "Fan-out of 1,000, declared and started, per node": grown(100, started),
    "Pipelines nested 50 deep, per level": grown(5, called(nested, lambda _: 1000)),
    "640 threads on a batched model, per call": grown(64, loaded(from_threads, interfaces.fused_mlp)),
    "640 tasks on a batched model, per call": grown(64, loaded(from_tasks, interfaces.fused_mlp)),
    "640 tasks on a pipeline, per call": grown(64, loaded(from_tasks, interfaces.three_ops)),
    "4,000 futures at once, per call": grown(400, called(lambda _: chain(3), numbers, all_submitted, LONG_ROUND)),
    "each over 100,000 items, per item": grown(10_000, called(lambda _: ds.each(ds.op(increment)), numbers)),
    "each over 100,000 items of a pipeline, per item": grown(10_000, called(lambda _: ds.each(chain(3)), numbers)),
    "each over 10,000 async calls, per item": grown(
        1000, called(lambda _: ds.each(ds.op(increment_soon)), numbers, seconds=LONG_ROUND)
    ),
    "each over 100,000 batched rows, per item": grown(
        10_000, called(lambda size: ds.each(batched(size)), lambda size: list(floats(size, 1, 4)))
    ),
    "A call of 100,000 rows, split, per row": grown(10_000, called(batched, lambda size: floats(size, 16))),
    "A batched call of 400 MB, per MB": grown(40, called(batched, lambda size: floats(10, size * 25_000))),
    "Two readers of a dict of 10,000 arrays, per array": grown(
        1000, called(lambda _: interfaces.two_readers(ds.op, ds.pipeline, ds.each), interfaces.fields)
    ),
}


def run(only=""):
    return chosen(ROWS, only)
