"""Executors on this machine alone, and ways to order other processes through files."""

import contextlib
import functools
import logging
import multiprocessing
import os
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import dagserve as ds

PATIENCE = 60  # Starting a process can take long on a busy machine.


@contextlib.contextmanager
def dask_client(workers=2, threads=1, **arguments):
    """Any other way to start a cluster looks up the machine's outward address."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            host="127.0.0.1",
            protocol="tcp://",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **arguments,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def process_pool(workers=2, method="spawn", **arguments):
    return ProcessPoolExecutor(workers, multiprocessing.get_context(method), **arguments)


def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)
    return found


class Board:
    """Events that any process can post and wait for."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def post(self, event):
        (self.folder / f"{event}.{os.getpid()}.{uuid.uuid4().hex}").touch()

    def posters(self, event):
        """The process of each such event so far."""
        return sorted(int(path.name.split(".")[1]) for path in self.folder.glob(f"{event}.*"))

    def wait_for(self, event, count=1):
        until(lambda: len(self.posters(event)) >= count)
        return self.posters(event)

    def meet(self, parties):
        """Return once that many processes have come."""
        self.post("here")
        until(lambda: len(set(self.posters("here"))) >= parties)

    def hold(self, value=None):
        self.post("held")
        self.wait_for("go")
        return value


class Engine:
    """A class op that gives its process for each item, once `parties` processes have had a call."""

    def __init__(self, board, parties=1):
        self.board, self.parties = board, parties
        board.post("built")

    def __call__(self, items):
        self.board.meet(self.parties)
        return [os.getpid()] * len(items)

    def close(self):
        self.board.post("closed")


class Picky(OSError):
    def __init__(self, code, *, where):
        super().__init__(code, f"at {where}", "a file")
        self.where, self.lock = where, threading.Lock()


class Scaler(ds.Predictor):
    """Its file holds a factor. Beside the product, it gives each row the size of its batch."""

    inputs = {"x": ds.TensorSpec(np.dtype("float32"), (None,))}  # noqa: RUF012
    outputs = {"y": inputs["x"], "rows": inputs["x"]}  # noqa: RUF012

    def __init__(self, path, board, parties=1):
        self.factor = float((path / "factor" if path.is_dir() else path).read_text())
        self.board, self.parties, self.metadata = board, parties, {"factor": self.factor}
        board.post("built")

    def predict(self, x):
        self.board.meet(self.parties)
        return [x * self.factor, np.full_like(x, len(x))]

    def close(self):
        self.board.post("closed")


def scaler(folder, board, parties=1, **arguments):
    (folder / "factor").write_text("3")
    return ds.Model(folder / "factor", backend=functools.partial(Scaler, board=board, parties=parties), **arguments)


@ds.op
def cube(x):
    return x**3


@ds.op
class Doubler:
    def __call__(self, x):
        return 2 * x


@ds.pipeline
def cube_and_double(x):
    return Doubler(cube(x))
