"""Finds a TensorRT, and turns what it logs into errors."""

import collections
import ctypes
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from dagserve.cuda.devices import device_count
from dagserve.cuda.driver import CudaError, OutOfMemory
from dagserve.errors import ModelError, import_extra, logger

T = TypeVar("T")

RTX = "tensorrt_rtx"
_MISSING = "this needs TensorRT, which comes with the extra dagserve[tensorrt] or dagserve[tensorrt-rtx]"
_OLDEST = 10


class _Complaints(threading.local):
    def __init__(self) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=8)


class Library:
    """One TensorRT package, as `trt`, with the one logger that all its objects must share."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = trt.__name__ == RTX
        self.title = f"TensorRT{'-RTX' * self.is_rtx} {trt.__version__}"
        if not self.is_rtx and int(trt.__version__.partition(".")[0]) < _OLDEST:
            raise ModelError(f"this needs TensorRT {_OLDEST} or later, but {self.title} is installed")
        self._complaints = complaints = _Complaints()
        self._plugins: set[Path] = set()

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    complaints.lines.append(msg)
                logger.debug("TensorRT: %s", msg)

        self.logger = Logger()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.logger))  # TensorRT points to it until the process ends.
        trt.init_libnvinfer_plugins(self.logger, "")

    def require(self, result: T | None, failure: str, without_room: str | None = None) -> T:
        """TensorRT fails by returning None or False, and gives the reason to its logger."""
        lines = self._complaints.lines
        if result is not None and result is not False:
            lines.clear()
            return result
        reason = "; ".join(dict.fromkeys(lines)) or "TensorRT gives no reason"
        lines.clear()
        if "outofmemory" in reason.lower().replace(" ", ""):
            raise OutOfMemory(f"{without_room or failure}: {reason}")
        raise CudaError(f"{failure}: {reason}")

    def load_plugins(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path in self._plugins:
                continue
            try:
                library = ctypes.CDLL(str(path))  # Some register their plugins as they open.
            except OSError as cause:
                raise ModelError(f"the plugin library {path} cannot be loaded: {cause}") from cause
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                handle = self.trt.get_plugin_registry().load_library(str(path))
                self.require(handle, f"the plugin library {path} cannot be registered")
            self._plugins.add(path)


def _is_installed(module: str) -> bool:
    return sys.modules[module] is not None if module in sys.modules else importlib.util.find_spec(module) is not None


def require_installed() -> None:
    if not _is_installed("tensorrt") and not _is_installed(RTX):
        raise ModelError(_MISSING)


def find_library(prefer_rtx: bool = False) -> Library:
    """TensorRT, or else TensorRT-RTX. Only the second can be used without a GPU: the first may crash."""
    has_gpu = device_count() > 0
    if _is_installed(RTX) and (prefer_rtx or not has_gpu or not _is_installed("tensorrt")):
        return _library(import_extra(RTX, "tensorrt-rtx", ModelError))
    if not has_gpu and _is_installed("tensorrt"):
        raise ModelError("TensorRT needs a GPU, and PyCUDA finds none; the extra dagserve[tensorrt-rtx] builds without")
    try:
        return _library(importlib.import_module("tensorrt"))
    except ImportError as cause:
        raise ModelError(f"{_MISSING}: {cause}") from cause


_library = functools.cache(Library)
