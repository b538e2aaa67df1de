"""Workers that die, clusters that grow or close, and executors of other kinds."""

import functools
import multiprocessing.connection
import os
import signal
import threading
from concurrent.futures import Executor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import dask
import pytest

import dagserve as ds
from tests.cluster.support import PATIENCE, Engine, dask_client, process_pool, scaler, until
from tests.core.support import chain, in_thread, notes, outcomes, same


def test_a_cluster_grows_and_loses_a_worker_but_no_call(board, tmp_path):
    """One story, as a cluster takes seconds to start."""
    with dask_client(workers=1) as client:
        executor = client.get_executor(pure=False)
        with ds.op(functools.partial(Engine, board, 2), pool=executor, batch=1) as step:
            futures = [step.submit([0]) for _ in range(4)]
            client.cluster.scale(2)
            assert len({future.result(PATIENCE)[0] for future in futures}) == 2

        model = scaler(tmp_path, board, batch=8)
        pipeline = chain(lambda x: [board.hold(x) if x == 100 else x], model, lambda answer: answer["y"][0])
        with ds.op(ds.each(pipeline), pool=executor) as on_cluster, ThreadPoolExecutor(1) as threads:
            chunks = threads.submit(list, on_cluster.map(range(start, start + 10) for start in range(0, 300, 10)))
            os.kill(board.wait_for("held")[0], signal.SIGKILL)
            board.post("go")
            assert [y for chunk in chunks.result(PATIENCE) for y in chunk] == [3 * x for x in range(300)]
        assert len(set(board.posters("held"))) == 2
        client.wait_for_workers(2)  # Dask is slow to close while it restarts one.


ENDINGS = {
    "cluster": lambda client, executor: client.cluster.close(),
    "client": lambda client, executor: client.close(),
    "scheduler": lambda client, executor: client.cluster.sync(client.cluster.scheduler.close),
    "executor": lambda client, executor: executor.shutdown(wait=False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_cluster_that_ends_midway_fails_the_calls_and_the_starts(ending, board, tmp_path):
    with dask_client(workers=0) as client, ds.op(same, pool=(executor := client.get_executor())) as step:
        futures = [in_thread(scaler(tmp_path, board, pool=executor).start), *map(step.submit, range(6))]
        until(lambda: len(client.cluster.scheduler.tasks) == 5)
        ENDINGS[ending](client, executor)
        kinds = {type(future.exception(PATIENCE)) for future in futures}
        assert kinds == {ds.Closed, RuntimeError if ending == "executor" else ds.Closed}
        with dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):  # It would look for the scheduler.
            client.close()
            client.cluster.close()


@pytest.mark.parametrize("settings", [{}, {"batch": 2}], ids=str)
def test_a_killed_worker_fails_every_call_of_a_process_pool(board, settings):
    with process_pool(1) as pool, ds.op(board.hold, pool=pool, **settings) as step:
        futures = [step.submit([x]) for x in range(8)]
        (worker,) = board.wait_for("held")
        assert futures.pop().cancel()
        os.kill(worker, signal.SIGKILL)
        errors = [future.exception(PATIENCE) for future in futures]
        assert {(type(error), notes(error)) for error in errors} == {(BrokenProcessPool, "in 'hold'")}


def test_a_worker_that_dies_halfway_through_its_answer_hangs_neither_the_call_nor_the_pool():
    def die_while_answering():
        def send_half(connection, content):
            os.write(connection.fileno(), (1000).to_bytes(4, "big") + bytes(10))
            os._exit(9)

        multiprocessing.connection.Connection._send_bytes = send_half

    with process_pool() as pool:
        error = ds.op(die_while_answering, pool=pool).submit().exception(PATIENCE)
    assert isinstance(error, BrokenProcessPool)


def test_a_pool_that_replaces_its_workers_closes_each_instance(board):
    with process_pool(1, max_tasks_per_child=2) as pool, ds.op(functools.partial(Engine, board), pool=pool) as step:
        workers = sorted({process for _ in range(2) for process in step([0])})
    assert until(lambda: board.posters("closed") == board.posters("built") == workers)


class Relay(Executor):
    """Nothing shows what its workers are."""

    def __init__(self, inner):
        self.submit = inner.submit


def test_an_unknown_executor_of_threads_pickles_nothing(board, tmp_path):
    lock = threading.Lock()
    with ThreadPoolExecutor(1) as threads:
        assert ds.op(lambda x: (x, lock), pool=Relay(threads))(lock) == (lock, lock)
        with scaler(tmp_path, board, pool=Relay(threads), batch=4) as model:
            assert model([1])["y"] == 3
    assert board.posters("built") == board.posters("closed") == [os.getpid()]


def test_an_unknown_executor_of_processes_is_served_too(processes, board, tmp_path):
    assert ds.op(lambda: os.getpid(), pool=Relay(processes))() != os.getpid()
    assert outcomes([ds.op(same, pool=Relay(processes)).submit(threading.Lock())]) == [TypeError]
    with scaler(tmp_path, board, pool=Relay(processes), batch=4) as model:
        assert model([1])["y"] == 3
    assert os.getpid() not in board.posters("built") == board.posters("closed")


def test_a_rebound_name_reaches_the_workers_of_an_unknown_executor(processes, board):
    class Scale(Engine):
        def __call__(self):
            return factor

    with ds.op(functools.partial(Scale, board), pool=Relay(processes)) as step:
        for factor in (2, 3, 4):
            assert [step(), step()] == [factor, factor]
    assert until(lambda: board.posters("built") == board.posters("closed"))
