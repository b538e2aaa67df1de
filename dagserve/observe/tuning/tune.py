"""`ds.tune`."""

import contextlib
import importlib.util
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dagserve.errors import import_extra
from dagserve.observe.text import number, printable
from dagserve.observe.tuning.bench import Bench
from dagserve.observe.tuning.result import Trial, Tuning
from dagserve.observe.tuning.search import Search
from dagserve.observe.tuning.variants import Variants, axes_of, current_steps, tunable
from dagserve.runtime.batch import Batch
from dagserve.runtime.checks import check_count, check_number
from dagserve.runtime.deadline import Deadline
from dagserve.steps.step import Step

_MOST_SAMPLES = 256


def tune(
    step: Step[..., Any],
    samples: Iterable[Any],
    latency: float | None = None,
    *,
    budget: float = 60.0,
    callers: int | None = None,
    batch: Sequence[int | Batch | None] | None = None,
    replicas: Sequence[int] | None = None,
    threads: Sequence[int | None] | None = None,
    backend: Sequence[str | None] | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Measure copies of a model, op or pipeline under other settings, and give those with the most throughput.

    samples: one call each: a lone argument, or a tuple of them. They are run many times over.
    latency: the most seconds that 99% of calls may take.
    budget: the most seconds to spend.
    callers: how many threads call at once. By default, as many as `latency` allows, up to 64.
    batch, replicas, threads, backend: the values to try. An empty list leaves that argument as it is.
    progress: whether to show a bar. By default there is one if tqdm is installed.
    """
    if not isinstance(step, Step):
        raise TypeError(f"tune takes an op, a model or a pipeline, not {step!r}")
    for name, seconds in (("budget", budget), ("latency", 1 if latency is None else latency)):
        check_number(name, seconds)
        if not 0 < seconds < math.inf:
            raise ValueError(f"{name} is a number of seconds above 0, not {seconds}")
    if callers is not None:
        check_count("callers", callers, 1)
    asked: dict[str, Any] = {"batch": batch, "replicas": replicas, "threads": threads, "backend": backend}
    for name, values in asked.items():
        if isinstance(values, str) or not isinstance(values, Sequence | None):
            raise TypeError(f"{name} is a list of the values to try, as in [{values!r}]")
    calls = _as_calls(samples)

    steps = current_steps(step)
    axes = axes_of(steps, asked)
    with _progress_bar(step.name, budget, progress) as report:
        bench = Bench(Variants(step, steps), calls, Deadline.after(budget))
        search = Search(bench, axes, latency, callers, budget, report)
        best = search.run()

    settings, notes = {}, bench.notes
    for name in dict.fromkeys(axis.name for axis in axes):
        before = tunable(steps[name])
        settings[name] = before | best.settings.get(name, {})
        if settings[name].get("batch") and "batch" not in before:
            notes.append(f"batch= is your word that the rows of {name!r} are independent; samples cannot prove it.")
    if not axes:
        notes.append("There was nothing to vary: only models, classes and ops with batch= or replicas= are tuned.")
    return Tuning(best, search.trials, latency, settings, notes)


def _as_calls(samples: Iterable[Any]) -> list[tuple[Any, ...]]:
    if isinstance(samples, Mapping | str | bytes | np.ndarray):
        raise TypeError(f"samples is a list with one item for each call; put this {type(samples).__name__} in one")
    calls = [each if type(each) is tuple else (each,) for each in itertools.islice(samples, _MOST_SAMPLES)]
    if not calls:
        raise ValueError("tune needs at least one sample")
    return calls


@contextlib.contextmanager
def _progress_bar(name: str, budget: float, wanted: bool | None) -> Iterator[Callable[[Trial], None]]:
    if not (importlib.util.find_spec("tqdm") if wanted is None else wanted):
        yield lambda trial: None
        return
    with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it warns, and then shows a bar of text.
        tqdm = import_extra("tqdm.auto", "progress").tqdm
    unmonitored = type("Bar", (tqdm,), {"monitor_interval": 0})  # The monitor is a thread that would outlive the bar.
    began, layout = time.perf_counter(), "{desc}: {bar} {n:.0f} of up to {total:.0f} s{postfix}"
    with unmonitored(desc=f"tuning {printable(name)}", total=budget, bar_format=layout, leave=False) as bar:

        def report(trial: Trial) -> None:
            bar.n = min(time.perf_counter() - began, budget)
            bar.set_postfix_str(f"{number(trial.throughput)} calls/s")

        yield report
