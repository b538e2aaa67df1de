"""Reads what a TFLite file declares, without starting an interpreter."""

import struct
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from dagserve.backends.tensor_info import SignatureInfo, TensorInfo
from dagserve.errors import ModelError, import_extra


@attrs.frozen
class Entry:
    """A signature, or the main graph of a file that has none, and where its tensors are."""

    signature: SignatureInfo
    subgraph: int
    input_indices: dict[str, int]
    output_indices: dict[str, int]


@attrs.frozen
class TfliteFile:
    entries: list[Entry]
    weights: dict[str, TensorInfo]
    operations: Counter[str]
    metadata: dict[str, Any]
    graphs_with_state: set[int]
    """The subgraphs with state tensors, such as those of a fused LSTM."""
    assigns_variables: bool
    """Whether a call, and not just the initialiser, writes to a resource variable."""


def read_tflite(path: Path, content: Any) -> TfliteFile:
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert", ModelError)
    try:
        return _Reader(schema, content).read()
    except (struct.error, ValueError, IndexError, KeyError, TypeError) as error:
        raise ModelError(f"{path.name} is a damaged or truncated TFLite file; fetch or convert it again") from error


def _each(table: Any, vector: str) -> list[Any]:
    return [getattr(table, vector)(index) for index in range(getattr(table, f"{vector}Length")())]


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


class _Reader:
    def __init__(self, schema: ModuleType, content: Any) -> None:
        self._schema = schema
        self._model = schema.Model.GetRootAs(content)
        self._graphs = _each(self._model, "Subgraphs")
        self._dtypes = _names(schema.TensorType)

    def read(self) -> TfliteFile:
        tensors = [(index, tensor) for index, graph in enumerate(self._graphs) for tensor in _each(graph, "Tensors")]
        operations, initialisers = self._operations()
        return TfliteFile(
            entries=[self._signature(signature) for signature in _each(self._model, "SignatureDefs")] or [self._main()],
            weights={_text(tensor.Name()): self._info(tensor) for _, tensor in tensors if self._is_stored(tensor)},
            operations=Counter(name for names in operations for name in names),
            metadata=self._metadata(),
            graphs_with_state={index for index, tensor in tensors if tensor.IsVariable()},
            assigns_variables=any(
                "ASSIGN_VARIABLE" in names for index, names in enumerate(operations) if index not in initialisers
            ),
        )

    def _operations(self) -> tuple[list[list[str]], set[int]]:
        """Give the operations of each subgraph, and the subgraphs that run only once."""
        builtins = _names(self._schema.BuiltinOperator)
        names = [
            _text(code.CustomCode()) or builtins.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "UNKNOWN")
            for code in _each(self._model, "OperatorCodes")
        ]
        operators = [_each(graph, "Operators") for graph in self._graphs]
        initialisers = {
            self._schema.OperatorT.InitFromObj(operator).builtinOptions.initSubgraphIndex
            for graph in operators
            for operator in graph
            if names[operator.OpcodeIndex()] == "CALL_ONCE"
        }
        return [[names[operator.OpcodeIndex()] for operator in graph] for graph in operators], initialisers

    def _is_stored(self, tensor: Any) -> bool:
        buffer = self._model.Buffers(tensor.Buffer())
        return bool(buffer.DataLength() or buffer.Size())

    def _metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {"description": _text(self._model.Description())}
        for item in _each(self._model, "Metadata"):
            buffer = self._model.Buffers(item.Buffer())
            value = buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b""
            text = _text(value.rstrip(b"\0"))
            metadata[_text(item.Name())] = text if text.isascii() and text.isprintable() else value
        return metadata

    def _signature(self, signature: Any) -> Entry:
        inputs, outputs = (
            {_text(item.Name()): item.TensorIndex() for item in _each(signature, side)}
            for side in ("Inputs", "Outputs")
        )
        return self._entry(_text(signature.SignatureKey()), signature.SubgraphIndex(), inputs, outputs)

    def _main(self) -> Entry:
        graph = self._graphs[0]
        inputs, outputs = (
            {_text(graph.Tensors(index).Name()).removesuffix(":0") or str(index): index for index in _each(graph, side)}
            for side in ("Inputs", "Outputs")
        )
        return self._entry(None, 0, inputs, outputs)

    def _entry(self, name: str | None, subgraph: int, inputs: dict[str, int], outputs: dict[str, int]) -> Entry:
        input_infos, output_infos = (
            {key: self._info(self._graphs[subgraph].Tensors(index), key) for key, index in indices.items()}
            for indices in (inputs, outputs)
        )
        return Entry(SignatureInfo(name, input_infos, output_infos), subgraph, inputs, outputs)

    def _info(self, tensor: Any, key: str | None = None) -> TensorInfo:
        name = _text(tensor.Name())
        scales = tensor.Quantization()
        dtype = self._dtypes[tensor.Type()].lower()
        per_tensor = "int" in dtype and scales is not None and scales.ScaleLength() == scales.ZeroPointLength() == 1
        shape = _each(tensor, "ShapeSignature") or _each(tensor, "Shape")
        return TensorInfo(
            dtype,
            shape if shape or tensor.HasRank() else None,
            tensor=None if key in (None, name) else name,
            quantization=(scales.Scale(0), scales.ZeroPoint(0)) if per_tensor and scales.Scale(0) else None,
        )
