"""Swapping versions under load, watching, and loading sealed models."""

import itertools
import os
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import dagserve as ds
from tests.benchmarks.harness import Result, costs, interleave
from tests.checkout import python
from tests.formats import builders

THREADS, SWAPS, ROUNDS = 16, 100, 10
SWAP_EVERY = 0.1
WIDTH = 512
MB = 1e6

_LOAD = """
import sys, time
import dagserve as ds
from tests.benchmarks.live_memory import Peak
small, source, key = sys.argv[1:]
ds.Model(small, key=key or None).start().close()  # Imports the engine.
with Peak() as peak:
    start = time.perf_counter()
    ds.Model(source, key=key or None).start()
    seconds = time.perf_counter() - start
print(seconds, peak.bytes)
"""


def run():
    with tempfile.TemporaryDirectory() as name:
        for kind, write in (("ONNX", _write_onnx), ("SavedModel", _write_saved_model)):
            folder = Path(name, kind)
            yield from _swapping(kind, write, folder / "swapped")
            yield _idle_watcher(kind, folder / "swapped" / "served")
            yield from _sealed(kind, write, folder / "sealed")


def _write_onnx(folder, weights):
    folder.mkdir(parents=True)
    ends = ({name: (TensorProto.FLOAT, ["rows", size])} for name, size in zip("xy", weights.shape, strict=True))
    node = helper.make_node("MatMul", ["x", "kernel"], ["y"])
    builders.onnx_model(folder / "model.onnx", [node], *ends, {"kernel": weights})
    return folder


def _write_saved_model(folder, weights):
    kernel, spec = builders.tf.Variable(weights), builders.tf.TensorSpec([None, len(weights)])
    return builders.saved_model(folder, lambda x: {"y": x @ kernel}, spec, kernel=kernel)


def _resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _swapping(kind, write, folder):
    """Each request calls the model twice. Versions multiply by 2 and 3 in turn, so a mixed request gives 6."""
    drafts = [write(folder / f"times {factor}", factor * np.eye(WIDTH, dtype=np.float32)) for factor in (2, 3)]
    for number in range(SWAPS + 1):
        shutil.copytree(drafts[number % 2], folder / "waiting" / str(number))
    (folder / "served").mkdir()
    numbers = itertools.count()

    def publish():
        name = str(next(numbers))
        (folder / "waiting" / name).rename(folder / "served" / name)

    def swap():
        publish()
        assert model.reload()

    publish()
    model = ds.Model(folder / "served", batch=THREADS)
    faults, calm, swapping, memory = [], [], [], []
    with ds.pipeline(lambda x: model(model(x))) as twice:
        for _ in range(ROUNDS):
            calm.append(_p99_under_load(twice, lambda: None, faults))
            swapping.append(_p99_under_load(twice, swap, faults))
            memory.append(_resident())
    work = f"{kind}, {SWAPS} swaps under {THREADS} threads"
    yield Result(f"{work}: failed or mixed requests", str(len(faults)), "", len(faults), at_most=0, unit="")
    yield costs(f"{work}: p99", statistics.median(swapping), "no swaps", statistics.median(calm), at_most=2)
    last, middle = memory[-1], memory[ROUNDS // 2 - 1]
    beside = f"after {SWAPS // 2}: {middle / MB:.0f} MB"
    yield Result(f"{work}: resident memory", f"{last / MB:.0f} MB", beside, last / middle, at_most=1.02)


def _p99_under_load(step, action, faults):
    done, row, latencies = threading.Event(), np.ones((1, WIDTH), np.float32), []

    def call():
        while not done.is_set():
            start = time.perf_counter()
            try:
                if (value := step(row)[0, 0]) not in (4, 9):
                    faults.append(value)
            except Exception as error:
                faults.append(error)
            latencies.append(time.perf_counter() - start)

    threads = [threading.Thread(target=call) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(SWAPS // ROUNDS):
            action()
            time.sleep(SWAP_EVERY)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    return np.percentile(latencies, 99)


def _idle_watcher(kind, folder, seconds=8):
    with ds.Model(folder, watch=True):
        time.sleep(2.5)
        (watcher,) = (thread for thread in threading.enumerate() if thread.name.endswith("watcher"))
        clock = time.pthread_getcpuclockid(watcher.ident)
        start = time.clock_gettime(clock)
        time.sleep(seconds)
        spent = (time.clock_gettime(clock) - start) / seconds
    work = f"{kind}, idle watcher of {SWAPS + 1} versions: share of a core"
    return Result(work, f"{spent * 1e6:.0f} µs a second", "", 100 * spent, at_most=0.1, unit="%")


def _sealed(kind, write, folder):
    weights, key = np.random.default_rng(0).random((5000, 10000), np.float32), ds.generate_key()
    plain = [write(folder / "small", weights[:2, :2]), write(folder / "large", weights)]
    sealed = [ds.encrypt(path, path.with_suffix(".sealed"), key) for path in plain]
    peaks = {key: [], "": []}

    def load(paths, key):
        done = python("-c", _LOAD, *paths, key)
        seconds, peak = map(float, done.stdout.split())
        peaks[key].append(peak)
        return seconds

    ours, theirs = interleave([lambda: load(sealed, key), lambda: load(plain, "")], rounds=5)
    yield costs(f"{kind}, loading 200 MB sealed", ours, "plain", theirs, at_most=1.5)
    ours, theirs = map(statistics.median, peaks.values())
    extra = round((ours - theirs) / weights.nbytes, 1)
    work = f"{kind}, loading 200 MB sealed: extra copies at the peak"
    yield Result(work, f"{ours / MB:.0f} MB", f"plain: {theirs / MB:.0f} MB", extra, at_most=1, unit="")
