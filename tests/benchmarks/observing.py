"""What a trace and the exporters cost a request, and `tune` on the two TensorFlow examples beside a full grid."""

import contextlib
import functools
import importlib
import itertools
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest import mock

from opentelemetry.sdk.trace import TracerProvider

import dagserve as ds
from dagserve.observe.tuning.result import describe
from dagserve.observe.tuning.traffic import drive
from dagserve.observe.tuning.variants import Variants
from dagserve.runtime.deadline import Deadline
from tests.benchmarks.face_cascade import EXAMPLES, IMAGES
from tests.benchmarks.harness import Result, costs, duration, interleave
from tests.checkout import CORPUS

NODES = 10
CALLS = 5000


def timer(step, watching):
    """The caller runs a chain itself, so its processor time is the whole cost, whatever else the machine does."""

    def measure():
        with watching():
            began = time.thread_time()
            for x in range(CALLS):
                step(x)
            return (time.thread_time() - began) / CALLS

    return measure


@contextlib.contextmanager
def exporters_off(step):
    collector = ds.PrometheusCollector(step)
    ds.export_spans(TracerProvider()).close()
    yield collector


def trace_growth(step):
    tracemalloc.start()
    with ds.trace():
        held = []
        for _ in range(2):
            for x in range(20_000):
                step(x)
            held.append(tracemalloc.get_traced_memory()[0] / 2**20)
    tracemalloc.stop()
    work = "A full trace, growth over 200,000 more nodes"
    return Result(work, f"{held[0]:.0f} MB", "", held[1] - held[0], at_most=1, unit=" MB")


def watching():
    ops = [ds.op(lambda x: x + 1) for _ in range(NODES)]
    with ds.pipeline(lambda x: functools.reduce(lambda value, op: op(value), ops, x)) as step:
        ways = contextlib.nullcontext, ds.trace, functools.partial(exporters_off, step)
        plain, traced, off = interleave([timer(step, way) for way in ways], 21)
        added = (traced - plain) / NODES * 1e6
        yield Result(
            "Tracing, added to a node", duration(traced), f"untraced: {duration(plain)}", added, None, 1, " µs"
        )
        yield costs("Exporters that are off", off, "never on", plain, 1.05)
        yield trace_growth(step)


def example(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def against_grid(work, step, samples, callers, seconds, grid):
    """`grid` maps a step's name and an argument to its values. Each point runs for `seconds`."""
    variants, calls = Variants(step, step.stats().steps), [(sample,) for sample in samples]

    def throughput(variant):
        return drive(variant, calls, callers, seconds, Deadline.after(None)).throughput

    def settings_at(point):
        settings = {}
        for (name, argument), value in zip(grid, point, strict=True):
            settings.setdefault(name, {})[argument] = value
        return settings

    def score(settings):
        with variants.make(settings) as variant:
            drive(variant, calls, callers, seconds / 8, Deadline.after(None))
            return throughput(variant)

    points = list(map(settings_at, itertools.product(*grid.values())))
    for backend in grid.get(("classify", "backend"), ()):
        score({"classify": {"backend": backend}})  # Conversions are cached, so neither side pays for them.
    began = time.perf_counter()
    best = max(points, key=score)
    grid_time, began = time.perf_counter() - began, time.perf_counter()
    tuning = ds.tune(step, samples, callers=callers, budget=grid_time / 5.5, progress=False)
    tune_time = time.perf_counter() - began

    with variants.make(tuning.best.settings) as ours, variants.make(best) as theirs:
        our_rate, their_rate = interleave([functools.partial(throughput, each) for each in (ours, theirs)], 11)
    print(f"tune chose {describe(tuning.best.settings)}; the grid, {describe(best)}", *tuning.notes, file=sys.stderr)
    beside = f"best of {len(points)}: {their_rate:,.0f}/s"
    yield Result(f"tune's choice for {work}", f"{our_rate:,.0f}/s", beside, our_rate / their_rate, at_least=0.9)
    yield costs(f"tune's time for {work}", tune_time, "the grid", grid_time, 0.2)


def numbers():
    digits, reading = example("digits"), example("read_numbers")
    with tempfile.TemporaryDirectory() as folder:
        digits.train(Path(folder, "digits"), reading.segment)
        segment, spell = ds.op(reading.segment), ds.op(reading.spell)
        classify = ds.Model(Path(folder, "digits"), name="classify", batch=256)
        step = ds.pipeline(lambda strip: spell(classify(segment(strip))))
        values = {
            "batch": (8, 32, 128, 256, 512),
            "replicas": (1, 2, 4),
            "threads": (None, 1, 2),
            "backend": (None, "onnxruntime", "litert"),
        }
        grid = {("classify", argument): each for argument, each in values.items()}
        yield from against_grid("reading numbers", step, digits.held_out_strips(256)[0], 64, 0.4, grid)


def faces():
    """Every combination over three models would take days, so the grid has the arguments that matter most."""
    finding = example("faces")
    images = [finding.open_photo(CORPUS / "images" / name) for name in IMAGES[:3]]
    grid = {
        ("p_net", "replicas"): (1, 2, 4),
        ("p_net", "threads"): (None, 1, 2),
        ("r_net", "batch"): (32, 128, 512),
        ("r_net", "replicas"): (1, 2),
        ("o_net", "batch"): (8, 128),
    }
    step = finding.face_finder(CORPUS / "models" / "mtcnn_checkpoint_rnet")
    yield from against_grid("finding faces", step, images, 8, 0.8, grid)


def run():
    yield from watching()
    yield from numbers()
    if CORPUS.is_dir():
        yield from faces()
