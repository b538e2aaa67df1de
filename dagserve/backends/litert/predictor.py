"""Runs a TFLite model on LiteRT."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagserve.backends.choices import Names, select_inputs, select_outputs, select_signature
from dagserve.backends.litert.file import Entry, TfliteFile, read_tflite
from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.backends.tensor_info import TensorInfo
from dagserve.errors import InputError, ModelError, import_extra

# Waking a second thread costs more than all the work of a small model on a small input.
_SMALL_FILE_BYTES = 2**14
_SMALL_INPUT_VALUES = 2**12


def select_entry(file: TfliteFile, signature: str | None) -> Entry:
    named = {entry.signature.name: entry for entry in file.entries if entry.signature.name is not None}
    return named[select_signature(named, signature)] if named or signature else file.entries[0]


class LiteRtPredictor(Predictor):
    """Every call starts from the state that the file was saved with.

    Quantised inputs and outputs are the stored integers, or with `dequantize` the numbers that they stand for.
    """

    platform = "tensorflow_lite"
    _interpreter: Any
    _engine: Any
    _spent: bool
    """Whether the next call needs a new interpreter."""

    def __init__(
        self,
        path: Path,
        *,
        signature: str | None = None,
        inputs: Names | None = None,
        outputs: Names | None = None,
        dequantize: bool = False,
        threads: int = 1,
    ) -> None:
        self._content = path.read_bytes()  # Not mapped, so that writing over the file cannot reach a running model.
        self._most_threads = threads
        self._threads = 1 if len(self._content) < _SMALL_FILE_BYTES else threads
        file = read_tflite(path, self._content)
        if flex := sorted(name.removeprefix("Flex") for name in file.operations if name.startswith("Flex")):
            raise ModelError(
                f"it needs TensorFlow operations that LiteRT does not have: {', '.join(flex)}; "
                "load the model that it was converted from"
            )
        entry = select_entry(file, signature)
        feeds = select_inputs(entry.input_indices, inputs)
        fetches = select_outputs(entry.output_indices, outputs)
        input_infos = {name: entry.signature.inputs[key] for name, key in feeds.items()}
        output_infos = {name: entry.signature.outputs[key] for name, key in fetches.items()}
        self.inputs = {name: _spec(name, info, dequantize) for name, info in input_infos.items()}
        self.outputs = {name: _spec(name, info, dequantize) for name, info in output_infos.items()}
        scales = {name: info.quantization for name, info in (input_infos | output_infos).items() if info.quantization}
        self.metadata = file.metadata | ({"quantization": scales} if scales else {})

        self._subgraph = entry.subgraph
        self._feeds = [entry.input_indices[key] for key in feeds.values()]
        self._fetches = [entry.output_indices[key] for key in fetches.values()]
        self._input_infos = list(input_infos.values())
        self._output_infos = list(output_infos.values())
        self._dequantizes = dequantize and bool(scales)
        self._gives_strings = any(info.dtype == "string" for info in self._output_infos)
        # LiteRT can reset only the state tensors of the main graph. Any other state takes a new interpreter.
        self._resets = 0 in file.graphs_with_state
        self._reopens = file.assigns_variables or bool(file.graphs_with_state - {0})
        self._open()
        self._prepare_declared_shapes()

    def predict(self, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        if self._dequantizes:
            inputs = tuple(map(_quantized, inputs, self._input_infos))
        if self._spent:
            self._open()
        self._spent = True  # A failure can leave the interpreter half resized.
        position, shapes = 0, self._shapes
        for array in inputs:
            if array.shape != shapes[position]:
                self._resize([array.shape for array in inputs])
                break
            position += 1  # noqa: SIM113
        # The interpreter's own methods wrap these calls in Python, and reach no signature but the first.
        engine, subgraph = self._engine, self._subgraph
        if self._resets:
            engine.ResetVariableTensors()
        position = 0
        for index in self._feeds:
            engine.SetTensor(index, inputs[position], subgraph)
            position += 1  # noqa: SIM113
        engine.Invoke(subgraph)
        results = []
        for index in self._fetches:
            results.append(engine.GetTensor(index, subgraph))
        self._spent = self._reopens
        if self._gives_strings:
            results = [result.astype(object) if result.dtype.kind == "S" else result for result in results]
        return list(map(_dequantized, results, self._output_infos)) if self._dequantizes else results

    def replicate(self) -> Predictor:
        replica = copy.copy(self)
        replica._open()
        replica._prepare_declared_shapes()
        return replica

    def close(self) -> None:
        self._engine = self._interpreter = None
        self._content = b""

    def _open(self) -> None:
        litert = import_extra("ai_edge_litert.interpreter", "litert", ModelError)
        self._engine = self._interpreter = None  # Free the old packed weights first.
        try:
            self._interpreter = litert.Interpreter(model_content=self._content, num_threads=self._threads)
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"LiteRT refuses it: {error}") from error
        self._engine = self._interpreter._interpreter
        self._shapes: Sequence[tuple[int, ...] | None] = [None] * len(self._feeds)
        self._spent = False

    def _prepare_declared_shapes(self) -> None:
        """Pack the weights and find missing operations now, not in the first call."""
        try:
            self._engine.AllocateTensors(self._subgraph)
        except (ValueError, RuntimeError) as error:
            fixed = all(spec.shape is not None and None not in spec.shape for spec in self.inputs.values())
            if fixed or "unresolved custom op" in str(error):
                raise ModelError(f"LiteRT refuses it: {error}") from error
            self._spent = True  # A free axis is stored as 1, which can be too small for the model.

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        if any(shape[:1] == (0,) for shape in shapes):  # Not all of its kernels are written for empty tensors.
            self._spent = False
            raise InputError("LiteRT cannot run on zero rows")
        if self._threads < self._most_threads and sum(map(math.prod, shapes)) > _SMALL_INPUT_VALUES:
            self._threads = self._most_threads
            self._open()
            self._spent = True
        try:
            for index, shape in zip(self._feeds, shapes, strict=True):
                self._engine.ResizeInputTensor(index, np.array(shape, np.int32), False, self._subgraph)
            self._engine.AllocateTensors(self._subgraph)
        except (ValueError, RuntimeError) as error:
            given = dict(zip(self.inputs, shapes, strict=True))
            raise InputError(f"the model cannot run on inputs of the shapes {given}: {error}") from error
        self._shapes = shapes


def _quantized(array: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    if info.quantization is None:
        return array
    scale, zero_point = info.quantization
    limits = np.iinfo(info.dtype)
    return np.asarray(np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max), info.dtype)


def _dequantized(array: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    if info.quantization is None:
        return array
    scale, zero_point = info.quantization
    return np.asarray((array.astype(np.float32) - zero_point) * scale)


def _spec(name: str, info: TensorInfo, dequantize: bool) -> TensorSpec:
    return TensorSpec(np.float32, info.shape) if dequantize and info.quantization else info.spec(name)
