"""In a real kernel."""

import os
import signal

import nbformat
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.checkout import ROOT, python
from tests.observe.support import Page, texts

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
PATIENCE = 60

IMPORTING = """
import gc, threading, time, weakref
import numpy as np
import dagserve as ds
from tests.observe.support import Doubler

engines, collector, threads = weakref.WeakSet(), ds.PrometheusCollector(), set(threading.enumerate())
"""
DECLARING = """
class Engine(Doubler):
    def __init__(self, source):
        super().__init__()
        engines.add(self)

model = ds.Model("weights", backend=Engine, batch=4, replicas=2)
total = ds.op(lambda a, b: float(a.sum() + b.sum()), pool=ds.Pool(2))

@ds.pipeline
def both(x):
    return total(model(x), model(x))

with ds.trace() as trace:
    assert list(both.map([np.ones((1, 2))] * 8)) == [8] * 8
collector.add(both)
display(model, both)
model(np.ones((1, 2))), model.stats(), both.stats(), trace  # The kernel keeps a cell's last value for good.
"""
COUNTING_LEFTOVERS = """
del both, model, total
give_up = time.monotonic() + 10
while ((left := set(threading.enumerate()) - threads) or engines) and time.monotonic() < give_up:
    gc.collect()
    time.sleep(0.01)
print(len(left), len(engines))
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client, self.shown = manager, client, []

    def run(self, code, interrupt_at=None):
        """What the cell printed, and the name of its error if it had one."""
        printed = []

        def note(message):
            printed.append(message["content"].get("text", ""))
            if "data" in message["content"]:
                self.shown.append(message["content"]["data"])
            if interrupt_at and interrupt_at in printed[-1]:
                os.kill(self.manager.provisioner.pid, signal.SIGINT)  # As `interrupt_kernel`, which leaves a thread.

        reply = self.client.execute_interactive(code, output_hook=note, timeout=PATIENCE, stop_on_error=False)
        return "".join(printed).strip(), reply["content"].get("ename")


@pytest.fixture
def kernel(tmp_path):
    """A kernel of this very Python, whatever the user has installed under the name python3."""
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel(cwd=tmp_path, env=ENVIRONMENT | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_tour_runs(kernel):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    nbformat.validate(notebook)
    results = [kernel.run(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    assert [error for _, error in results if error] == []
    assert any("'text': '7777'" in printed for printed, _ in results)
    model, before, after = (texts(data["image/svg+xml"]) for data in kernel.shown if "image/svg+xml" in data)
    assert "float32 (None, 64)" in model and "segment" in before and len(after) == len(before) + 4
    pages = " ".join(text for data in kernel.shown for text in Page(data.get("text/html", "")).texts)
    assert all(words in pages for words in ("The bottleneck is", "a batch of", "p99 latency", "# classify"))


def test_running_a_cell_50_times_leaks_no_thread_or_model(kernel):
    assert kernel.run(IMPORTING) == ("", None)
    assert [kernel.run(DECLARING) for _ in range(50)] == [("", None)] * 50
    assert kernel.run(COUNTING_LEFTOVERS) == ("0 0", None)


def test_interrupting_a_cell_leaves_the_pipeline_usable(kernel):
    declaring = """
@ds.op(batch=4)
def wait(rows):
    if rows == ["block"]:
        print("inside", flush=True)
        while not released.wait(0.01):
            pass
    return rows

step = ds.pipeline(lambda x: wait(x))
"""
    assert kernel.run(IMPORTING + declaring) == ("", None)
    for call in ("step(['block'])", "step.submit(['block']).result()", "list(step.map([['block']]))"):
        cell = f"released = threading.Event()\nwith ds.trace(): {call}"
        assert kernel.run(cell, interrupt_at="inside")[1] == "KeyboardInterrupt"
        assert kernel.run("released.set(); print(step([1]))") == ("[1]", None)


def test_the_example_tests_pass():
    assert "passed" in python("-m", "pytest", "-p", "no:cacheprovider", "examples/test_read_numbers.py").stdout
