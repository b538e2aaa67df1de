"""Timing one piece of work through a step's four interfaces, and under load, beside what plain Python needs for it."""

import asyncio
import collections
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from tests.benchmarks.harness import duration, interleave

ROUNDS = 5
ROUND_SECONDS = 0.015
LOAD_SECONDS = 0.15


@dataclass
class Comparison:
    """A row with several pairs of times."""

    work: str
    ours: list[float]
    floors: list[float]

    def row(self):
        ratios = " / ".join(f"{ours / floor:.3g}x" for ours, floor in zip(self.ours, self.floors, strict=True))
        ours, floors = (" / ".join(map(duration, times)) for times in (self.ours, self.floors))
        return f"| {self.work} | {ours} | floor: {floors} | {ratios} |  |"


class Plain:
    """A plain function behind a step's interfaces, with the standard library's hand-offs where they need a thread."""

    def __init__(self, function, executor):
        self.function, self.executor = function, executor
        self.submit, self.map = partial(executor.submit, function), partial(map, function)

    def acall(self, x):
        return asyncio.get_running_loop().run_in_executor(self.executor, self.function, x)


def by_call(function, x, count):
    for _ in range(count):
        function(x)


def by_submit(step, x, count):
    for _ in range(count):
        step.submit(x).result()


def by_acall(loop, step, x, count):
    async def caller():
        for _ in range(count):
            await step.acall(x)

    loop.run(caller())


def by_map(step, x, count):
    collections.deque(step.map(itertools.repeat(x, count)), 0)


def timed(repeat, seconds=ROUND_SECONDS):
    """A measure of the seconds that `repeat(count)` takes for each of as many as fill a round."""

    def measure(count):
        began = time.perf_counter()
        repeat(count)
        return (time.perf_counter() - began) / count

    count = 1
    while (each := measure(count)) * count < seconds / 4:
        count *= 4
    return partial(measure, max(1, round(seconds / each)))


def four_ways(work, step, function, x):
    """Seconds per call by call, `submit`, `acall` and `map`."""
    with step, ThreadPoolExecutor(1) as executor, asyncio.Runner() as loop:
        np.testing.assert_equal(step(x), function(x))
        plain = Plain(function, executor)
        repeats = [partial(by_call, step, x), partial(by_call, function, x)]
        repeats += [
            partial(way, each, x) for way in (by_submit, partial(by_acall, loop), by_map) for each in (step, plain)
        ]
        times = interleave([timed(repeat) for repeat in repeats], ROUNDS)
    return Comparison(work, times[::2], times[1::2])


def from_threads(function, x, callers):
    """Seconds, and seconds of CPU, per call in a closed loop."""
    counts, start = [], threading.Barrier(callers + 1)
    until = float("inf")

    def caller():
        count = 0
        start.wait()
        while time.perf_counter() < until:
            function(x)
            count += 1
        counts.append(count)

    threads = [threading.Thread(target=caller) for _ in range(callers)]
    for thread in threads:
        thread.start()
    began, used = time.perf_counter(), time.process_time()
    until = began + LOAD_SECONDS + callers / 2000  # Starting and ending threads must not be most of it.
    start.wait()
    for thread in threads:
        thread.join()
    return (time.perf_counter() - began) / sum(counts), (time.process_time() - used) / sum(counts)


def from_tasks(acall, x, callers):
    """Seconds, and seconds of CPU, per call in a closed loop."""

    async def caller(until):
        count = 0
        while time.perf_counter() < until:
            await acall(x)
            count += 1
        return count

    async def load():
        began, used = time.perf_counter(), time.process_time()
        count = sum(await asyncio.gather(*(caller(began + LOAD_SECONDS) for _ in range(callers))))
        return (time.perf_counter() - began) / count, (time.process_time() - used) / count

    return asyncio.run(load())


def arrivals(per_second, seconds=0.5):
    """Yields the moments of Poisson arrivals, which come whether or not earlier calls have ended."""
    gaps, moment = random.Random(0), time.perf_counter()
    for _ in range(int(per_second * seconds)):
        moment += gaps.expovariate(per_second)
        yield moment


def open_loop_submit(step, x, per_second):
    """The median and 99th percentile of the seconds from when a call was due until its answer."""
    waits, finished, count = [], threading.Semaphore(0), 0

    def note(due, future):
        waits.append(time.perf_counter() - due)
        finished.release()

    for due in arrivals(per_second):
        if (early := due - time.perf_counter()) > 0:
            time.sleep(early)
        step.submit(x).add_done_callback(partial(note, due))
        count += 1
    for _ in range(count):
        finished.acquire()
    return np.percentile(waits, [50, 99])


def open_loop_acall(step, x, per_second):
    """As for `submit`. A thread paces the arrivals, since a loop's own timers are a millisecond coarse."""

    async def call(due):
        await step.acall(x)
        return time.perf_counter() - due

    async def load():
        loop, tasks = asyncio.get_running_loop(), []

        def pace():
            for due in arrivals(per_second):
                if (early := due - time.perf_counter()) > 0:
                    time.sleep(early)
                loop.call_soon_threadsafe(lambda due: tasks.append(loop.create_task(call(due))), due)

        await asyncio.to_thread(pace)
        return await asyncio.gather(*tasks)

    return np.percentile(asyncio.run(load()), [50, 99])


def under_load(work, ours, floor, rounds=3):
    """Compares two measures that each give several times."""
    samples = [(ours(), floor()) for _ in range(rounds)]
    return Comparison(work, *np.median(samples, axis=0).tolist())
