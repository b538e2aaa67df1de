"""A writer for each suffix, which hands a loaded source to the converter for that format."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

from dagserve.backends.choices import select_inputs, select_outputs
from dagserve.backends.converters import to_onnx, to_tensorflow, to_tflite
from dagserve.backends.converters.freezing import FrozenGraph, freeze
from dagserve.backends.formats import Format, ModelFile
from dagserve.backends.litert.file import read_tflite
from dagserve.backends.litert.predictor import select_entry
from dagserve.backends.onnx.file import read_onnx
from dagserve.backends.predictor import TensorSpec
from dagserve.models import opening
from dagserve.models.conversion import comparing
from dagserve.models.conversion.result import Names
from dagserve.models.options import ModelOptions


@attrs.frozen
class Job:
    file: ModelFile
    options: ModelOptions
    target: Path
    specs: Mapping[str, TensorSpec]
    outputs: Sequence[str]
    samples: list[comparing.Arrays]

    def freeze(self) -> FrozenGraph:
        return freeze(self.file, opening.graph_options(self.options), self.specs)

    def own_names(self) -> tuple[Names, Names]:
        return {name: name for name in self.specs}, {name: name for name in self.outputs}


def keeps_all(options: ModelOptions) -> bool:
    parts = (options.inputs, options.outputs, options.checkpoint, options.signature, options.tags, options.shapes)
    return not any(parts)


def _write_graph_def(job: Job) -> tuple[Names, Names]:
    frozen = job.freeze()
    to_tensorflow.write_graph_def(frozen.graph_def, job.target, as_text=job.target.suffix == ".pbtxt")
    return frozen.inputs, frozen.outputs


def _write_saved_model(job: Job) -> tuple[Names, Names]:
    if job.file.format is Format.SAVED_MODEL and keeps_all(job.options):
        to_tensorflow.copy_saved_model(job.file, job.target)
    else:
        to_tensorflow.write_saved_model(job.freeze(), job.target)
    return job.own_names()


def _write_tflite(job: Job) -> tuple[Names, Names]:
    to_tflite.write_tflite(job.freeze(), job.target, job.options.precision, job.samples)
    return job.own_names()


def _write_onnx(job: Job) -> tuple[Names, Names]:
    path, options = job.file.path, job.options
    inputs, outputs = job.own_names()
    if job.file.format is Format.ONNX:
        file = read_onnx(path)
        chosen = [*select_inputs(file.inputs, options.inputs).items()]
        chosen += select_outputs(file.outputs, options.outputs).items()
        model = to_onnx.onnx_from_onnx(path, {tensor: name for name, tensor in chosen})
    elif job.file.format is Format.TFLITE:
        signature = select_entry(read_tflite(path, path.read_bytes()), options.signature).signature
        names = {
            infos[key].tensor or key: name
            for infos, wanted in ((signature.inputs, options.inputs), (signature.outputs, options.outputs))
            for name, key in select_outputs(infos, wanted).items()
        }
        model = to_onnx.onnx_from_tflite(path, names)
    else:
        frozen = job.freeze()
        model, inputs, outputs = to_onnx.onnx_from_graph(frozen), frozen.inputs, frozen.outputs
    samples = [{inputs[name]: array for name, array in sample.items()} for sample in job.samples]
    to_onnx.write_onnx(model, job.target, options.precision, samples, for_tensorrt=options.backend == "tensorrt")
    return inputs, outputs


WRITERS: dict[str, Callable[[Job], tuple[Names, Names]]] = {
    ".pb": _write_graph_def,
    ".pbtxt": _write_graph_def,
    ".onnx": _write_onnx,
    ".tflite": _write_tflite,
    "": _write_saved_model,
}
SUFFIXES = (*WRITERS, ".plan")
