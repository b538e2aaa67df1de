"""Models on TensorRT: building a plan by way of ONNX, proving it, and opening it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dagserve.backends.formats import Format, ModelFile
from dagserve.backends.onnx.file import read_onnx
from dagserve.backends.onnx.predictor import OnnxPredictor
from dagserve.backends.predictor import Predictor
from dagserve.backends.tensorrt.building import build_plan
from dagserve.backends.tensorrt.engine import RTX_MAGIC, Engine
from dagserve.backends.tensorrt.library import Library, find_library, require_installed
from dagserve.backends.tensorrt.predictor import TensorRTPredictor
from dagserve.backends.tensorrt.profiles import ShapeHints, ShapeRange
from dagserve.cuda.devices import device_count, open_device
from dagserve.errors import ModelError
from dagserve.models.conversion import cache, comparing
from dagserve.models.conversion.checked import convert_file, describe_trials
from dagserve.models.conversion.result import Conversion
from dagserve.models.options import ModelOptions
from dagserve.models.storage.files import digest
from dagserve.models.storage.locations import temporary_folder
from dagserve.runtime.devices import CPU

_FIRST_GPU = "cuda:0"


@contextlib.contextmanager
def plan_factory(file: ModelFile | None, options: ModelOptions, replicas: int) -> Iterator[Callable[[], Predictor]]:
    """Give a function that loads the model onto one GPU, building it first unless it is a plan or is in the cache."""
    options = attrs.evolve(options, device=[_gpu(options)] * replicas)
    require_installed()  # First, to name the extra that brings PyCUDA too.
    gpu = open_device(options.device[0])
    if file is not None and file.format is Format.PLAN:
        if options.precision != "fp32" or options.profile or options.shapes:
            raise ModelError("a plan is already built, so precision=, profile= and shapes= do not apply")
        yield lambda: _open(file.path, options, options.inputs, options.outputs)
        return
    # All that shapes an engine beyond what shapes any conversion. The cache's key covers the suffix.
    facts = [
        _library(options).title,
        gpu.model,
        replicas,
        options.max_rows,
        sorted(options.profile.items()),
        [_shapes_in(sample, "input") for sample in options.examples],
        [digest(path) for path in options.plugins],
    ]
    with cache.converted(file, options, f".{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.plan") as result:

        def load() -> Predictor:
            predictor = _open(result.target, options, result.inputs, result.outputs)
            predictor.metadata = {**result.metadata, "difference": result.difference}
            return predictor

        yield load


def write_plan(file: ModelFile | None, options: ModelOptions, target: Path) -> Conversion:
    """Each of `options.device` stands for a replica, which gets an optimisation profile of its own."""
    name = _gpu(options)
    gpu = open_device(name) if options.device or device_count() else None
    library = _library(options)
    nothing = contextlib.nullcontext()
    with _as_onnx(file, options) as onnx, gpu.captures if gpu else nothing, gpu or nothing:
        hints = _hints(options, onnx.inputs)
        target.write_bytes(build_plan(library, onnx.target, hints, len(options.device) or 1, options.label))
        result = attrs.evolve(onnx, target=target)
        if gpu is None:
            return attrs.evolve(result, differences={}, unchecked="there is no GPU to run it on")
        try:
            trials = _trials(onnx, hints, options)
        except ModelError as error:  # TensorRT has operations of its own.
            return attrs.evolve(result, differences={}, unchecked=f"ONNX Runtime cannot run the source ({error})")
    with contextlib.closing(_open(target, options, onnx.inputs, onnx.outputs)) as built:
        found = comparing.compare(_OnHost(built), trials, options.precision, options.tolerance)
    differences = {name: found[name] + onnx.differences.get(name, 0) for name in found}
    return attrs.evolve(result, differences=differences, checked_on=describe_trials(trials, options))


def _gpu(options: ModelOptions) -> str:
    if options.device == CPU:
        raise ModelError("TensorRT runs only on a GPU")
    return options.device[0] if options.device else _FIRST_GPU


def _library(options: ModelOptions, prefer_rtx: bool = False) -> Library:
    library = find_library(prefer_rtx)
    library.load_plugins(options.plugins)
    return library


def _open(path: Path, options: ModelOptions, inputs: Any, outputs: Any) -> Predictor:
    plan = path.read_bytes()
    library = _library(options, prefer_rtx=plan.startswith(RTX_MAGIC))
    engine = Engine(library, open_device(_gpu(options)), plan, options.trusted)
    try:
        return TensorRTPredictor(engine, inputs, outputs, options.cuda_graphs)
    except BaseException:
        engine.close()
        raise


@contextlib.contextmanager
def _as_onnx(file: ModelFile | None, options: ModelOptions) -> Iterator[Conversion]:
    """An ONNX file of the precision that is wanted, with the inputs and outputs that are wanted."""
    is_as_wanted = options.precision == "fp32" and not (options.inputs or options.outputs or options.shapes)
    if file is not None and file.format is Format.ONNX and is_as_wanted:
        onnx = read_onnx(file.path)
        onnx.external_paths(file.path)
        inputs, outputs = ({name: name for name in names} for names in (onnx.inputs, onnx.outputs))
        yield Conversion(file.path, {}, "", inputs, outputs, dict(onnx.metadata))
        return
    with temporary_folder() as folder:
        yield convert_file(file, attrs.evolve(options, backend="tensorrt"), folder / "model.onnx")


def _shapes_in(sample: Any, lone_input: str) -> dict[str, tuple[int, ...]]:
    named = sample if isinstance(sample, Mapping) else {lone_input: sample}
    return {name: np.shape(value) for name, value in named.items()}


def _hints(options: ModelOptions, tensors: Mapping[str, str]) -> ShapeHints:
    seen = [_shapes_in(sample, next(iter(tensors), "")) for sample in options.examples]
    return ShapeHints(
        {tensors.get(name, name): ShapeRange(*shapes) for name, shapes in options.profile.items()},
        {tensor: [shapes[name] for shapes in seen if name in shapes] for name, tensor in tensors.items()},
        options.max_rows,
    )


def _trials(onnx: Conversion, hints: ShapeHints, options: ModelOptions) -> list[comparing.Trial]:
    with contextlib.closing(OnnxPredictor(onnx.target, inputs=onnx.inputs, outputs=onnx.outputs)) as source:
        specs = source.inputs
        declared = {name: tuple(-1 if size is None else size for size in specs[name].shape or ()) for name in specs}
        ranges = hints.profile({onnx.inputs[name]: shape for name, shape in declared.items()})
        # Made-up inputs must lie within the profile, and small ones are quick on the CPU.
        small = {name: attrs.evolve(specs[name], shape=ranges[onnx.inputs[name]].small) for name in specs}
        return comparing.record_trials(source, small, options.examples)


class _OnHost(Predictor):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.inputs, self.outputs = predictor, predictor.inputs, predictor.outputs

    def predict(self, *inputs: Any) -> Sequence[Any]:
        return [np.asarray(output) for output in self._predictor.predict(*inputs)]
