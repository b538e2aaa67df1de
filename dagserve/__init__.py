"""Run several models as one pipeline inside a Python program."""

import importlib
from typing import TYPE_CHECKING

from dagserve.errors import BatchError, Closed, Error, GraphError, InputError, ModelError, Overloaded
from dagserve.runtime.batch import Batch
from dagserve.runtime.placement import Pool
from dagserve.runtime.stats import NodeStats
from dagserve.steps.combinators import each, fallback, switch
from dagserve.steps.graph import Graph
from dagserve.steps.op import op
from dagserve.steps.pipeline import pipeline
from dagserve.steps.step import Step
from dagserve.steps.views import StepStats

if TYPE_CHECKING:
    from dagserve import cuda, testing
    from dagserve.backends.predictor import Predictor, TensorSpec
    from dagserve.models.conversion.convert import convert
    from dagserve.models.conversion.result import Conversion
    from dagserve.models.inspection.inspect import inspect
    from dagserve.models.inspection.report import Inspection
    from dagserve.models.live.options import ReloadEvent
    from dagserve.models.model import Model
    from dagserve.models.storage.sealing import encrypt, generate_key
    from dagserve.observe.exporters.prometheus import PrometheusCollector
    from dagserve.observe.exporters.spans import export_spans
    from dagserve.observe.traces.trace import Trace, trace
    from dagserve.observe.tuning.result import Tuning
    from dagserve.observe.tuning.tune import tune
    from dagserve.serving.api import asgi, serve
    from dagserve.serving.remote.step import Remote
    from dagserve.serving.server import Server
    from dagserve.steps.experiment import Experiment
    from dagserve.steps.shadow import shadow
else:
    # Imported on first use: a program should not wait for the parts that it does without.
    _LAZY = {
        "Predictor": "dagserve.backends.predictor",
        "TensorSpec": "dagserve.backends.predictor",
        "ReloadEvent": "dagserve.models.live.options",
        "Model": "dagserve.models.model",
        "encrypt": "dagserve.models.storage.sealing",
        "generate_key": "dagserve.models.storage.sealing",
        "Experiment": "dagserve.steps.experiment",
        "shadow": "dagserve.steps.shadow",
        "convert": "dagserve.models.conversion.convert",
        "Conversion": "dagserve.models.conversion.result",
        "inspect": "dagserve.models.inspection.inspect",
        "Inspection": "dagserve.models.inspection.report",
        "PrometheusCollector": "dagserve.observe.exporters.prometheus",
        "export_spans": "dagserve.observe.exporters.spans",
        "asgi": "dagserve.serving.api",
        "Remote": "dagserve.serving.remote.step",
        "serve": "dagserve.serving.api",
        "Server": "dagserve.serving.server",
        "trace": "dagserve.observe.traces.trace",
        "Trace": "dagserve.observe.traces.trace",
        "tune": "dagserve.observe.tuning.tune",
        "Tuning": "dagserve.observe.tuning.result",
    }

    def __getattr__(name: str) -> object:
        if name in ("cuda", "testing"):
            return importlib.import_module(f"dagserve.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Batch",
    "BatchError",
    "Closed",
    "Conversion",
    "Error",
    "Experiment",
    "Graph",
    "GraphError",
    "InputError",
    "Inspection",
    "Model",
    "ModelError",
    "NodeStats",
    "Overloaded",
    "Pool",
    "Predictor",
    "PrometheusCollector",
    "ReloadEvent",
    "Remote",
    "Server",
    "Step",
    "StepStats",
    "TensorSpec",
    "Trace",
    "Tuning",
    "asgi",
    "convert",
    "cuda",
    "each",
    "encrypt",
    "export_spans",
    "fallback",
    "generate_key",
    "inspect",
    "op",
    "pipeline",
    "serve",
    "shadow",
    "switch",
    "testing",
    "trace",
    "tune",
]
