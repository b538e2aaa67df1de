"""An op that holds the GIL on two processes against one, and what the hop costs beside the bare executor."""

import contextlib
import time
import warnings
from functools import partial

import numpy as np

import dagserve as ds
from tests.benchmarks.harness import costs, faster, interleave
from tests.cluster.support import dask_client, process_pool


def spin(count):
    total = 0
    for number in range(count):
        total += number
    return total


def echo(value):
    return value


def timed(work, calls):
    def measure():
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) / calls

    measure()
    return measure


def mapped(function, items):
    return timed(lambda: list(function(items)), len(items))


def two_against_one(work, function, items, one, two):
    with ds.op(function, pool=one) as narrow, ds.op(function, pool=two) as wide:
        on_two, on_one = interleave([mapped(wide.map, items), mapped(narrow.map, items)], 5)
    return faster(work, on_two, "one", on_one, at_least=1.7)


def hops(kind, executor, calls):
    row, large = np.zeros((1, 256), np.float32), np.ones(10_000_000, np.float32)

    def bare(value):
        return executor.submit(echo, value).result()

    with ds.op(echo, pool=executor) as step:
        for work, items in (("one row", [row] * calls), ("40 MB", [large])):
            ours, theirs = interleave([mapped(partial(map, each), items) for each in (step, bare)], 7)
            yield costs(f"{kind}: {work} there and back", ours, "the bare executor", theirs)
        rows = [row] * 4 * calls

        def submit_all(items):
            return [future.result() for future in [executor.submit(echo, item) for item in items]]

        with ds.op(echo, pool=executor, batch=64) as fused:
            ours, together, theirs = interleave([mapped(each, rows) for each in (step.map, fused.map, submit_all)], 5)
    yield costs(f"{kind}: each of many rows", ours, "the bare executor", theirs)
    yield faster(f"{kind}: each of many rows, with `batch=64`", together, "the bare executor", theirs)


def run():
    with process_pool(1) as one, process_pool(2) as two:
        yield two_against_one("An op that holds the GIL, on two processes", spin, [200_000] * 64, one, two)
        yield from hops("Process pool", two, 200)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # Dask advises against sending 40 MB.
        one, two = (stack.enter_context(dask_client(count)).get_executor(pure=False) for count in (1, 2))
        yield two_against_one("An op that holds the GIL, on two Dask workers", spin, [2_000_000] * 16, one, two)
        inner = ds.op(spin)
        whole, chunks = ds.each(ds.pipeline(lambda count: inner(count))), [[20_000] * 100] * 16
        yield two_against_one("A pipeline over chunks of 100, on two Dask workers", whole, chunks, one, two)
        yield from hops("Dask", two, 15)
