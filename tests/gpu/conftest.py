import gc
import importlib.util
import sys

import pytest

import dagserve as ds
from dagserve.cuda import devices
from tests.core.support import eventually
from tests.gpu import double
from tests.gpu.support import IS_REAL, write_dense


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSERVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture
def gpu(monkeypatch):
    """The real GPU under `python -m tests.gpu`. Otherwise the double, which must have nothing to complain of."""
    if IS_REAL:
        if importlib.util.find_spec("pycuda") is None:
            pytest.skip("needs pycuda")
        before = ds.cuda.memory_use()
        yield None
        ds.cuda.set_memory_limits(memory=before.limit, pinned=before.pinned_limit)
        gc.collect()
        return
    monkeypatch.setattr(devices, "_devices", {})
    machine = double.install(lambda name, module: monkeypatch.setitem(sys.modules, name, module))
    yield machine
    assert not machine.violations
    eventually(lambda: not any([*machine.pushed.values()]))  # A dropped step may be closing on another thread.


@pytest.fixture
def two_gpus(gpu):
    if ds.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def tensorrt(gpu):
    if not IS_REAL:
        pytest.importorskip("onnxruntime")
    elif not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("needs tensorrt or tensorrt-rtx")


@pytest.fixture
def dense(tmp_path):
    return write_dense(tmp_path / "dense.onnx")
