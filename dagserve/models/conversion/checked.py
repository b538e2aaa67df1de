"""Writes a model in another format, and proves the result against its source."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from dagserve.backends.converters import to_tensorflow
from dagserve.backends.converters.freezing import recorded_input_shapes
from dagserve.backends.converters.isolation import isolated
from dagserve.backends.formats import Format, ModelFile, recognise
from dagserve.backends.litert.file import read_tflite
from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.conversion import comparing
from dagserve.models.conversion.result import Conversion
from dagserve.models.conversion.writers import WRITERS, Job, keeps_all
from dagserve.models.options import ModelOptions


def convert_file(file: ModelFile | None, options: ModelOptions, target: Path) -> Conversion:
    """Write `target`, whose suffix is one of `SUFFIXES`. After a failure, it may be left half written."""
    if file and file.format is Format.PLAN:
        raise ModelError("a plan converts to nothing else; start from the model that it was made from")
    if target.suffix == ".plan":
        from dagserve.models.conversion.plans import write_plan

        return write_plan(file, options, target)
    options = attrs.evolve(options, device=None, providers=())  # Converters run on the CPU.
    _require_possible(file, options, target.suffix)
    if file and file.format is Format.GRAPH_DEF and keeps_all(options):  # noqa: SIM102
        if target.suffix == (".pb" if file.is_text else ".pbtxt"):
            to_tensorflow.transcode(file, target)
            return Conversion(target, {}, "every node and constant", {}, {})
    if file and not opening.depends_on_host(file, options):
        return isolated(_convert, file, options, target)
    with opening.runnable(file, options) as traced:
        options = attrs.evolve(options, source=traced.path, signature=None, architecture=None, custom_objects={})
        return isolated(_convert, traced, options, target)


def open_result(result: Conversion, options: ModelOptions, *, replicas: int, encode_strings: bool) -> Predictor:
    """Open a converted model under the names of its source. Of `options`, only those that tune the engine count."""
    converted = ModelOptions(
        result.target,
        inputs=result.inputs,
        outputs=result.outputs,
        providers=options.providers,
        threads=options.threads,
        trusted=options.trusted,
        op_libraries=() if encode_strings and result.target.suffix == ".onnx" else options.op_libraries,
    )
    predictor = opening.open_file(recognise(result.target), converted, replicas=replicas, encode_strings=encode_strings)
    predictor.metadata = {**result.metadata, "difference": result.difference}
    return predictor


def _require_possible(file: ModelFile | None, options: ModelOptions, suffix: str) -> None:
    if file and file.format in (Format.ONNX, Format.TFLITE):
        if suffix != ".onnx":
            raise ModelError(
                f"this {file.format.value} converts only to ONNX; for any other format, start from the model that "
                "it was made from"
            )
        if options.shapes or options.dequantize:
            raise ModelError(f"shapes= and dequantize= do not apply to converting this {file.format.value}")
    if options.precision != "fp32" and suffix not in (".onnx", ".tflite"):
        raise ModelError(f"precision={options.precision!r} applies only to ONNX, TFLite and TensorRT")
    if options.precision == "int8" and not options.examples:
        raise ModelError("precision='int8' needs samples= of real inputs, from which to learn each tensor's range")


def _convert(file: ModelFile, options: ModelOptions, target: Path) -> Conversion:
    """Runs in the child process."""
    with opening.runnable(file, options) as file:
        with contextlib.closing(opening.open_file(file, options)) as source:
            specs = _with_shapes(source.inputs, options.shapes)
            trials = comparing.record_trials(source, _with_recorded_shapes(specs, file, options), options.examples)
        samples = [inputs for inputs, _ in trials]
        if target.suffix in (".onnx", ".tflite"):
            specs = {name: _with_rank(spec, samples[0][name].shape) for name, spec in specs.items()}
        inputs, outputs = WRITERS[target.suffix](Job(file, options, target, specs, list(source.outputs), samples))
    result = Conversion(target, {}, describe_trials(trials, options), inputs, outputs, dict(source.metadata))
    try:
        converted = open_result(result, options, replicas=1, encode_strings=file.format is not Format.ONNX)
    except ModelError as error:
        raise ModelError(f"the result does not load: {error}") from error
    precision = "int8" if _is_quantised(file) else options.precision
    return attrs.evolve(result, differences=comparing.compare(converted, trials, precision, options.tolerance))


def describe_trials(trials: Sequence[comparing.Trial], options: ModelOptions) -> str:
    return f"{len(trials)} {'made-up ' * (not options.examples)}sample{'s' * (len(trials) > 1)}"


def _is_quantised(file: ModelFile) -> bool:
    """Engines round 8-bit arithmetic each in their own way."""
    weights = read_tflite(file.path, file.path.read_bytes()).weights if file.format is Format.TFLITE else {}
    return any(weight.dtype in ("int8", "uint8") for weight in weights.values())


def _with_shapes(specs: Mapping[str, TensorSpec], shapes: Mapping[str, Any]) -> dict[str, TensorSpec]:
    if unknown := shapes.keys() - specs.keys():
        raise ModelError(f"shapes= names {sorted(unknown)}, but the inputs are {list(specs)}")
    return {name: attrs.evolve(spec, shape=shapes.get(name, spec.shape)) for name, spec in specs.items()}


def _with_recorded_shapes(
    specs: dict[str, TensorSpec], file: ModelFile, options: ModelOptions
) -> dict[str, TensorSpec]:
    unknown = [name for name, spec in specs.items() if spec.shape is None]
    if not unknown or file.format not in opening.GRAPHS:
        return specs
    recorded = recorded_input_shapes(file, opening.graph_options(options))
    return _with_shapes(specs, {name: recorded[name] for name in unknown})


def _with_rank(spec: TensorSpec, sample: tuple[int, ...]) -> TensorSpec:
    """ONNX and TFLite need to know how many axes an input has, and how many channels an image has."""
    if spec.shape is not None:
        return spec
    return attrs.evolve(spec, shape=(None, None, None, sample[3]) if len(sample) == 4 else (None,) * len(sample))
