"""The settings worth trying on a step, and copies of the step that have them."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from dagserve.backends.cpu import cores
from dagserve.backends.predictor import Predictor
from dagserve.graph.spec import GraphSpec
from dagserve.models.building import runs_elsewhere
from dagserve.models.model import Model
from dagserve.observe.declared import declared
from dagserve.runtime.batch import Batch, as_batch
from dagserve.runtime.service import Service
from dagserve.steps.combinators import Combinator
from dagserve.steps.experiment import Experiment
from dagserve.steps.op import Op, _class_in
from dagserve.steps.pipeline import build_graph, default_workers
from dagserve.steps.step import Options, Step

AnyStep: TypeAlias = Step[..., Any]
Settings: TypeAlias = dict[str, dict[str, Any]]
"""Arguments, by the name that their step has in `stats()`."""

_NATIVE_ENGINES = {".onnx": "onnxruntime", ".tflite": "litert", ".plan": "tensorrt", ".engine": "tensorrt"}
_ENGINE_MODULES = {"litert": ["ai_edge_litert"], "tensorrt": ["tensorrt", "tensorrt_rtx"]}
_BATCH_SIZES = (8, 32, 128, 512)
_ARGUMENTS = ("backend", "batch", "replicas", "threads")  # Conversions go first, while there is time for them.


@attrs.frozen
class Axis:
    """One argument of one step: what it is now, and the values to try."""

    name: str
    argument: str
    current: Any
    values: tuple[Any, ...]


def current_steps(root: AnyStep) -> dict[str, AnyStep]:
    """By name, the steps that its next call would use. `stats()` alone has those from before a name was rebound."""
    seen, pending = set(), [root]
    for step in pending:
        if step not in seen:
            seen.add(step)
            step._graph()
            pending += step._parts()
    return dict(root.stats().steps)


def axes_of(steps: Mapping[str, AnyStep], asked: Mapping[str, Sequence[Any] | None]) -> list[Axis]:
    """`asked` replaces the values of an argument, for every step that is tuned."""
    axes = []
    for argument in _ARGUMENTS:
        for name, step in steps.items():
            values = _values(step, argument, asked[argument])
            for value in values if asked[argument] else ():
                step.replace(**{argument: value})  # A mistaken value raises now, and not as a note on a trial.
            current = tunable(step).get(argument)
            if any(value != current for value in values):
                axes.append(Axis(name, argument, current, tuple(dict.fromkeys(values))))
    return axes


def tunable(step: AnyStep) -> dict[str, Any]:
    """The arguments that tuning varies, as they are declared."""
    settings = declared(step)
    implied = {} if _fits_its_workers(step) else {"replicas": _fewest_replicas(settings)}
    return implied | {name: settings[name] for name in _ARGUMENTS if name in settings}


def _fits_its_workers(step: AnyStep) -> bool:
    """Such a step makes as many calls at once as its executor can take, which no fixed number would keep up with."""
    return isinstance(step, Op | Model) and runs_elsewhere(step.settings) and step.settings.replicas is None


def _fewest_replicas(settings: Mapping[str, Any]) -> int:
    devices = settings.get("device")
    return len(devices) if isinstance(devices, tuple) else 1


def _values(step: AnyStep, argument: str, asked: Sequence[Any] | None) -> Sequence[Any]:
    if not isinstance(step, Op | Model):
        return ()
    settings, is_model = declared(step), isinstance(step, Model)
    is_class = isinstance(step, Op) and _class_in(step.function) is not None
    if argument == "batch" and (is_model or "batch" in settings):
        return [_resized(settings.get("batch"), rows) for rows in (_batch_sizes(settings) if asked is None else asked)]
    if argument == "replicas" and (is_model or is_class or {"batch", "replicas"} & {*settings}):
        if asked is not None:
            return asked
        if _fits_its_workers(step):
            return ()
        # A function that has always run alone may not be safe beside itself.
        replicas = tunable(step)["replicas"]
        counts = sorted({*_doublings(max(cores(), 4)), 2 * replicas}) if is_model or is_class or replicas > 1 else ()
        return [count for count in counts if count >= _fewest_replicas(settings)]
    if argument in ("threads", "backend") and isinstance(step, Model):
        if asked is not None:
            return asked
        # The user's own predictor takes neither.
        if isinstance(settings.get("backend", ""), str) and not isinstance(step.load_options.source, Predictor):
            return _doublings(cores()) if argument == "threads" else _other_backends(step)
    return ()


def _batch_sizes(settings: Mapping[str, Any]) -> Sequence[int | None]:
    batch: Batch | None = settings.get("batch")
    if batch is None:
        return _BATCH_SIZES
    return batch.sizes or sorted({*_BATCH_SIZES, 2 * batch.max_rows})


def _resized(batch: Batch | None, rows: int | Batch | None) -> Batch | None:
    """The rest of a `Batch` is the user's word about the step, and stays."""
    if batch is None or not isinstance(rows, int):
        return as_batch(rows)
    sizes = batch.sizes and [size for size in batch.sizes if size <= rows]
    return attrs.evolve(batch, max_rows=rows, sizes=sizes)


def _other_backends(model: Model) -> list[str]:
    """The installed engines that its format converts to. One that turns out not to run it is left out later."""
    settings, options = declared(model), model.load_options
    if model.live_options.key is not None:  # A conversion is a file, and this model is never to be one.
        return []
    native = _NATIVE_ENGINES.get(getattr(options.source, "suffix", ""), "tensorflow")
    engines = [native, "onnxruntime", *["litert"] * (native == "tensorflow")]
    engines += ["tensorrt"] * ("cuda" in str(settings.get("device")))
    others = (engine for engine in engines if engine != settings.get("backend", native))
    return [engine for engine in others if any(map(importlib.util.find_spec, _ENGINE_MODULES.get(engine, [engine])))]


def _doublings(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


class Variants:
    """Copies of one step. They share the parts that have equal settings, so a model that is running stays loaded."""

    def __init__(self, step: AnyStep, steps: Mapping[str, AnyStep]) -> None:
        self._step = step
        self._names = {each: name for name, each in steps.items()}
        self._leaves: dict[tuple[AnyStep, frozenset[tuple[str, Any]]], AnyStep] = {}

    def make(self, settings: Settings) -> AnyStep:
        return self._copy(self._step, settings, {})

    def _copy(self, step: AnyStep, settings: Settings, copies: dict[AnyStep, AnyStep]) -> AnyStep:
        if step in copies:
            return copies[step]
        copy: AnyStep
        if isinstance(step, Options):
            copy = Options(self._copy(step.step, settings, copies), step._timeout, step._priority)
        elif isinstance(step, Experiment):
            arms = {label: self._copy(part, settings, copies) for label, part in step.variants.items()}
            copy = step.replace(variants=arms)
        elif isinstance(step, Combinator):
            copy = step.replace(steps=tuple(self._copy(part, settings, copies) for part in step.steps))
        elif (graph := step._graph()) is not None:
            parts = {part: self._copy(part, settings, copies) for part in graph.steps()}
            nodes = tuple(attrs.evolve(node, step=parts.get(node.step, node.step)) for node in graph.nodes)
            copy = _Rewired(step, attrs.evolve(graph, nodes=nodes))
        else:
            copy = self._leaf(step, settings.get(self._names.get(step, ""), {}))
        return copies.setdefault(step, copy)

    def _leaf(self, step: AnyStep, changes: dict[str, Any]) -> AnyStep:
        key = step, frozenset(changes.items())
        if key not in self._leaves:
            # The samples repeat, so a cache would answer them all.
            self._leaves[key] = step.replace(**changes, **({"cache": None} if "cache" in declared(step) else {}))
        return self._leaves[key]


@attrs.frozen(eq=False, slots=False, repr=False)
class _Rewired(Step[..., Any]):
    """A pipeline's graph with other steps at its nodes."""

    original: AnyStep
    graph: GraphSpec
    name: str = attrs.field(init=False, default=attrs.Factory(lambda self: self.original.name, takes_self=True))

    def __attrs_post_init__(self) -> None:
        self._declare(getattr(self.original, "workers", None) or default_workers())

    def _build(self, service: Service) -> None:
        build_graph(self, self.graph, service)

    def _graph(self) -> GraphSpec:
        return self.graph

    def _parts(self) -> Sequence[AnyStep]:
        return self.graph.steps()

    def _check_call(self, positional: int, keywords: Sequence[str]) -> None:
        self.graph.parameters.check_call(positional, keywords)
