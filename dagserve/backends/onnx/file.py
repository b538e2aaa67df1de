"""Reads what an ONNX file declares. It steps over the weights, so a file of any size is read in a moment."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import attrs

from dagserve.backends.tensor_info import TensorInfo
from dagserve.backends.wire import FileBytes, Message
from dagserve.errors import ModelError

# Indexed by TensorProto.DataType. The numbers below are the field numbers of onnx.proto.
_DTYPES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_CONTAINERS = {4: "sequence", 5: "map", 8: "sparse tensor", 9: "optional"}


@attrs.frozen
class OnnxFile:
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    weights: dict[str, TensorInfo]
    operations: Counter[str]
    opsets: dict[str, int]
    metadata: dict[str, str]
    external_files: tuple[str, ...]

    def external_paths(self, path: Path) -> dict[str, Path]:
        """Find the files that hold the weights of the model at `path`."""
        for name in self.external_files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ModelError(f"it asks for weights from {name!r}, outside its own folder, which is not allowed")
            if not (path.parent / name).is_file():
                raise ModelError(f"it keeps its weights in {name!r}, which is missing; put that file beside it")
        return {name: path.parent / name for name in self.external_files}


def read_onnx(path: Path) -> OnnxFile:
    try:
        with FileBytes.open(path) as content:
            return _read_model(Message(content, range(len(content))))
    except (ValueError, IndexError) as error:
        raise ModelError(f"{path.name} is a damaged or truncated ONNX file; fetch or export it again") from error


def _read_model(model: Message) -> OnnxFile:
    graph = model.child(7)
    weights = {tensor.text(8): TensorInfo(_dtype(tensor.number(2)), tensor.numbers(1)) for tensor in graph.children(5)}
    operations: Counter[str] = Counter()
    locations = [
        _pairs(tensor, 13)["location"]
        for tensor in _tensors([graph], model.children(25), operations)
        if "location" in _pairs(tensor, 13)
    ]
    said = {"producer": f"{model.text(2)} {model.text(3)}".strip(), "description": model.text(6)}
    return OnnxFile(
        inputs={value.text(1): _value_info(value) for value in graph.children(11) if value.text(1) not in weights},
        outputs={value.text(1): _value_info(value) for value in graph.children(12)},
        weights=weights,
        operations=operations,
        opsets={opset.text(1) or "ai.onnx": opset.number(2) for opset in model.children(8)},
        metadata={key: value for key, value in said.items() if value} | _pairs(model, 14),
        external_files=tuple(dict.fromkeys(locations)),
    )


def _tensors(graphs: list[Message], functions: list[Message], operations: Counter[str]) -> Iterator[Message]:
    """Yield every stored tensor, those inside loops and branches too, and count the operations on the way."""
    nodes = [node for function in functions for node in function.children(7)]
    while graphs or nodes:
        if graphs:
            graph = graphs.pop()
            yield from graph.children(5)
            nodes += graph.children(1)
            continue
        node = nodes.pop()
        operations[node.text(4)] += 1
        for attribute in node.children(5):
            yield from attribute.children(5) + attribute.children(10)
            graphs += attribute.children(6) + attribute.children(11)


def _pairs(message: Message, field: int) -> dict[str, str]:
    return {pair.text(1): pair.text(2) for pair in message.children(field)}


def _dtype(code: int) -> str:
    return _DTYPES[code] if code < len(_DTYPES) else f"ONNX type {code}"


def _value_info(value: Message) -> TensorInfo:
    kind = value.child(2)
    for field, container in _CONTAINERS.items():
        if field in kind:
            return TensorInfo(container)
    tensor = kind.child(1)
    if 2 not in tensor:
        return TensorInfo(_dtype(tensor.number(1)))
    sizes = [axis.number(1, default=-1) for axis in tensor.child(2).children(1)]
    return TensorInfo(_dtype(tensor.number(1)), sizes)
