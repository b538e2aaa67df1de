"""The threads that a burst of calls starts do not outlast it for long."""

import threading

import pytest

import dagserve as ds
from dagserve_ext import pool
from tests.core.support import eventually, meeting, results

BURST = 8
RESTING = 5  # One for nodes, one for results and one for replicas, and their clocks.


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(pool, "SPARE_THREAD_SECONDS", 0.0)


def threads_of(name):
    return sum(thread.name.startswith(f"dagserve {name}") for thread in threading.enumerate())


@pytest.mark.parametrize("replicas", [None, BURST])
def test_they_end_and_start_again(replicas):
    with ds.op(meeting(BURST), replicas=replicas) as step:
        for _ in range(3):
            assert results([step.submit(x) for x in range(BURST)]) == list(range(BURST))
            eventually(lambda: threads_of("meet") <= RESTING)


def test_no_call_is_lost_to_a_thread_that_is_ending():
    with ds.op(meeting(3)) as step:
        for _ in range(100):
            assert results([step.submit(x) for x in range(3)]) == [0, 1, 2]


def test_a_pool_keeps_the_threads_that_it_has_initialised():
    initialised = []
    threads = ds.Pool(BURST, lambda: initialised.append(threading.current_thread()))
    with ds.op(meeting(BURST), pool=threads) as step:
        for _ in range(3):
            results([step.submit(x) for x in range(BURST)])
        assert [thread.is_alive() for thread in initialised] == [True] * BURST
