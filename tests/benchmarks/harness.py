"""Timing contenders against each other in one run. Only ratios mean anything on a shared machine."""

import statistics
import time
import timeit
from dataclasses import dataclass

ROUND_SECONDS = 0.03


@dataclass
class Result:
    work: str
    ours: str
    beside: str
    figure: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    def row(self):
        if self.at_least is not None:
            target, met = f">= {self.at_least:g}{self.unit}", self.figure >= self.at_least
        elif self.at_most is not None:
            target, met = f"<= {self.at_most:g}{self.unit}", self.figure <= self.at_most
        else:
            target, met = "", True
        cells = self.work, self.ours, self.beside, f"{self.figure:.3g}{self.unit}", target + ("" if met else " MISSED")
        return f"| {' | '.join(cells)} |"


def duration(seconds):
    scale, unit = next(
        pair for pair in ((1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns")) if seconds * pair[0] >= 1 or pair[0] == 1e9
    )
    return f"{seconds * scale:.3g} {unit}"


def rate(seconds):
    return f"{1 / seconds / 1000:.3g}k/s"


def interleave(measures, rounds):
    """The median of what each measure returns. They take turns, so that noise falls on all alike."""
    samples = [[] for _ in measures]
    for _ in range(rounds):
        for measure, found in zip(measures, samples, strict=True):
            found.append(measure())
    return [statistics.median(found) for found in samples]


def per_call(*functions, rounds=21):
    """Seconds per call of each function, after a warm-up."""

    def measure(function):
        timer = timeit.Timer(function, "import gc; gc.enable()")
        function()
        calls, warm = 0, time.perf_counter() + 5 * ROUND_SECONDS
        while time.perf_counter() < warm:
            function()
            calls += 1
        calls = max(calls // 5, 1)
        return lambda: timer.timeit(calls) / calls

    return interleave([measure(function) for function in functions], rounds)


def faster(work, ours, name, theirs, at_least=None, show=duration):
    return Result(work, show(ours), f"{name}: {show(theirs)}", theirs / ours, at_least=at_least)


def costs(work, ours, name, theirs, at_most=None):
    return Result(work, duration(ours), f"{name}: {duration(theirs)}", ours / theirs, at_most=at_most)


def chosen(rows, only):
    """Measure those of `rows`, functions by the name of their work, whose names contain `only`."""
    return (measure(work) for work, measure in rows.items() if only.lower() in work.lower())
