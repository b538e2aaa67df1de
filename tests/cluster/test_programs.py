"""Whole programs, whose ops live in `__main__`: a script, or a notebook, which has no file for a worker to import."""

import os
import subprocess
import sys

import pytest

from tests.checkout import ROOT
from tests.cluster.support import PATIENCE
from tests.live.support import adder

NOTEBOOK = """
import os, sys, threading
import numpy as np
import dagserve as ds
from tests.cluster.support import dask_client, process_pool

class Refusal(Exception):
    pass

with dask_client(workers=1) if sys.argv[1] == "dask" else process_pool(1, sys.argv[1]) as owner:
    pool = owner.get_executor() if sys.argv[1] == "dask" else owner
    OFFSET = 1

    @ds.op(pool=pool)
    def shift(x):
        if x is None:
            raise Refusal
        return x + OFFSET

    assert shift(1) == 2
    OFFSET = 2
    assert shift(1) == 3
    assert type(shift.submit(None).exception()) is Refusal

    @ds.op(pool=pool)
    def shift(x):
        return x - OFFSET

    @ds.op
    class Wrap:
        def __call__(self, x):
            return np.full((1, 2), x, np.float32)

    model = ds.Model(sys.argv[2], batch=8)

    @ds.pipeline
    def whole(x):
        return model(Wrap(shift(x)))

    assert [each[0, 0] for each in ds.op(ds.each(whole), pool=pool)([2, 3])] == [5, 6]
    assert pool.submit(whole, 4).result()[0, 0] == 7
    assert model.replace(pool=pool)([[1, 1]])[0, 0] == 6
    assert "onnxruntime" not in sys.modules

    lock = threading.Lock()

    @ds.op(pool=pool)
    def locked():
        with lock:
            pass

    error = locked.submit().exception()
    assert type(error) is ds.Error and "cannot pickle '_thread.lock'" in str(error), error
"""

SCRIPT = """
import os, threading
import dagserve as ds
from tests.cluster.support import process_pool

table, lock = None, threading.Lock()

def load():
    global table
    table = {1: "one"}

def look_up(x):
    return table[x]

@ds.op
class Locked:
    def __call__(self):
        with lock:
            return os.getpid()

    def close(self):
        print("closed")

if __name__ == "__main__":
    with process_pool(1, initializer=load) as pool:
        assert ds.op(look_up, pool=pool)(1) == "one"
    left_open = Locked.replace(pool=process_pool(1))
    assert left_open() != os.getpid()
"""


def run(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1.5 * PATIENCE)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return done.stdout


@pytest.mark.parametrize("workers", ["fork", "spawn", "forkserver", "dask"])
def test_a_notebook_sends_its_ops_pipelines_and_models(workers, tmp_path):
    assert run("-c", NOTEBOOK, workers, adder(tmp_path / "adder", 5)) == ""


def test_a_script_keeps_what_its_workers_set_up_for_themselves(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(tmp_path / "script.py") == "closed\n"


INHERITED = """
import os
from concurrent.futures import ThreadPoolExecutor
from distributed import Client
import dagserve as ds
from dagserve.runtime import inherited
from tests.cluster.support import PATIENCE, dask_client, process_pool

with process_pool(1, "fork") as processes, ThreadPoolExecutor(1) as threads, dask_client(1) as client:
    on_its_loop = Client(client.scheduler.address, loop=client.loop)
    for pool in processes, threads, client.get_executor(), on_its_loop.get_executor():
        pool.submit(int).result()
        if not os.fork():
            inherited._dask_clients.discard(client)  # As if dagserve had been imported only now.
            try:
                ds.op(int, pool=pool).options(timeout=PATIENCE)()
            except Exception as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    on_its_loop.close()
"""


def test_a_pool_from_before_a_fork_is_refused_in_the_child():
    assert run("-W", "ignore", "-c", INHERITED).count("made before a fork") == 4
