import contextlib
import threading

import pytest

from tests.cluster.support import Board, dask_client, process_pool


@pytest.fixture
def board(tmp_path):
    (tmp_path / "board").mkdir()
    found = Board(tmp_path / "board")
    yield found
    found.post("go")


@pytest.fixture(scope="module")
def client():
    with dask_client(threads=2) as found:
        yield found


@pytest.fixture(scope="module")
def processes():
    with process_pool() as pool:
        yield pool


@pytest.fixture(params=["processes", "dask"])
def pool(request):
    """Two workers. Dask's have two threads each, and its executor has the default `pure=True`."""
    if request.param == "processes":
        return request.getfixturevalue("processes")
    return request.getfixturevalue("client").get_executor()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item):
    """The executors outlast a test, and Dask keeps threads for good. Only dagserve's own count as left behind."""
    try:
        return (yield)
    finally:
        with contextlib.suppress(AttributeError):
            item.threads_before |= {each for each in threading.enumerate() if not each.name.startswith("dagserve ")}
