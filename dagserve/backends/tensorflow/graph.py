"""A GraphDef with an index by name: what its nodes need, and the few edits that loading makes."""

import difflib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dagserve.backends.predictor import Shape
from dagserve.backends.tensorflow import protos
from dagserve.backends.tensorflow.dtypes import shape_of
from dagserve.backends.tensorflow.protos import Message
from dagserve.errors import ModelError
from dagserve_ext import tf_library

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
_LAST_PRODUCER_WITHOUT_SCALAR_SHAPES = 21  # Until then, a placeholder's empty shape meant an unknown one.
_REFERENCE_OFFSET = 100  # DT_FLOAT_REF - DT_FLOAT


class Tensor(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, name: str) -> "Tensor":
        """Read "node", "node:1" or the control input "^node"."""
        node, colon, port = name.rpartition(":")
        return cls(node, int(port)) if colon and port.isdecimal() else cls(name.removeprefix("^"))

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


def attribute(node: Message, name: str) -> Message:
    """A node's attribute, or an empty one. Indexing `node.attr` would add it to the node."""
    return node.attr[name] if name in node.attr else protos.new("AttrValue")


def listed(names: Iterable[object], limit: int = 30) -> str:
    """Names for a message."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "") or "none"


class Graph:
    """Edits change the GraphDef in place, since a copy would double a frozen graph's weights."""

    def __init__(self, graph_def: Message) -> None:
        self.graph_def = graph_def
        self.nodes: dict[str, Message] = {node.name: node for node in graph_def.node}
        self.functions: dict[str, Message] = {f.signature.name: f for f in graph_def.library.function}
        if len(self.nodes) != len(graph_def.node):
            raise ModelError("the graph is damaged: two of its nodes have the same name")

    def find(self, name: str) -> Tensor:
        """The tensor that a user or a signature names."""
        tensor = Tensor.parse(name)
        if tensor.node not in self.nodes:
            close = difflib.get_close_matches(tensor.node, self.nodes, n=5)
            raise ModelError(f"the graph has no tensor {name!r}" + f" (the closest: {listed(close)})" * bool(close))
        return tensor

    def node_of(self, name: str) -> Message:
        """The node that makes a tensor."""
        return self.nodes[self.find(name).node]

    def needed_by(self, roots: Iterable[str], fed: Iterable[Tensor] = ()) -> list[Message]:
        """The nodes that run for `roots`, in the file's order, when the tensors in `fed` are given."""
        given = set(fed)
        needed: set[str] = set()
        pending = list(roots)
        while pending:
            name = pending.pop()
            if name not in needed:
                if name not in self.nodes:
                    raise ModelError(f"the graph is damaged or truncated: it refers to {name!r}, which it lacks")
                needed.add(name)
                pending += [t.node for t in map(Tensor.parse, self.nodes[name].input) if t not in given]
        return [node for name, node in self.nodes.items() if name in needed]

    def functions_called_by(self, nodes: Iterable[Message]) -> dict[str, Message]:
        """The library's functions that `nodes` call, at any depth."""
        called: dict[str, Message] = {}
        pending = list(nodes) if self.functions else []
        while pending:
            node = pending.pop()
            for name in (node.op, *_function_names(node.attr)):
                if name in self.functions and name not in called:
                    called[name] = self.functions[name]
                    pending += called[name].node_def
        return called

    def with_function_bodies(self, nodes: list[Message]) -> list[Message]:
        """`nodes`, and the nodes of every function that they call."""
        return nodes + [node for function in self.functions_called_by(nodes).values() for node in function.node_def]

    def op_def(self, op: str) -> Message | None:
        """The definition of a registered operation, or of one of the library's functions."""
        if op in self.functions:
            return self.functions[op].signature
        data = tf_library.op_def(op)
        return None if data is None else protos.parse("OpDef", data)

    def output_types(self, node: Message) -> list[int]:
        """The DataType of each of a node's outputs. An unregistered operation is taken to have one."""
        op_def = self.op_def(node.op)
        if op_def is None:
            return [attribute(node, "dtype").type or attribute(node, "T").type]
        values = {attr.name: attr.default_value for attr in op_def.attr} | dict(node.attr)
        types: list[int] = []
        for output in op_def.output_arg:
            if output.type_list_attr:
                types += values[output.type_list_attr].list.type
            else:
                count = values[output.number_attr].i if output.number_attr else 1
                types += [output.type or values[output.type_attr].type] * count
        return [data_type % _REFERENCE_OFFSET for data_type in types]

    def declared_shape(self, tensor: Tensor) -> Shape:
        """The shape that the file requires of a tensor that is fed."""
        node = self.nodes[tensor.node]
        if node.op.startswith("Placeholder") and "shape" in node.attr:
            shape = shape_of(node.attr["shape"].shape)
            is_old = self.graph_def.versions.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_SHAPES
            return None if shape == () and is_old and node.op == "Placeholder" else shape
        shapes = attribute(node, "output_shapes").list.shape
        return shape_of(shapes[tensor.port]) if tensor.port < len(shapes) else None

    def add(self, op: str, inputs: Iterable[object] = (), **attributes: dict[str, Any]) -> str:
        """Add a node and give its name. Each attribute is the fields of an AttrValue."""
        name = f"dagserve/{op}_{len(self.nodes)}"
        while name in self.nodes:
            name += "_"
        self.replace(name, op, inputs, **attributes)
        return name

    def replace(self, name: str, op: str, inputs: Iterable[object] = (), **attributes: dict[str, Any]) -> None:
        """Make a new node the one of this name. The old one stays in the GraphDef, unchanged, until `keep_only`."""
        values = {key: protos.new("AttrValue", **fields) for key, fields in attributes.items()}
        self.nodes[name] = self.graph_def.node.add(name=name, op=op, input=map(str, inputs), attr=values)

    def add_strings(self, strings: list[bytes]) -> str:
        """Add a constant vector of strings."""
        return self.add("Const", (), **_string_constant(strings, [len(strings)]))

    def set_path(self, name: str, path: str | os.PathLike[str]) -> None:
        """Turn a node that stands for a file's name into a constant."""
        self.replace(self.node_of(name).name, "Const", (), **_string_constant([os.fsencode(path)], []))

    def cut_at(self, tensor: Tensor, shape: Shape, data_type: int = 0) -> Tensor:
        """Give a placeholder that takes a tensor's place, so that what made the tensor is no longer needed."""
        node = self.nodes[tensor.node]
        types = self.output_types(node)
        if tensor.port >= len(types) and not data_type:
            raise ModelError(f"there is no tensor {tensor}; {node.name!r} has {len(types)} outputs")
        if node.op in PLACEHOLDERS and not node.input:
            return tensor
        dims = [{"size": -1 if size is None else size} for size in shape or ()]
        attributes: dict[str, dict[str, Any]] = {
            "dtype": {"type": data_type or types[tensor.port]},
            "shape": {"shape": {"unknown_rank": shape is None, "dim": dims}},
        }
        if len(types) == 1 and tensor.port == 0:
            self.replace(node.name, "Placeholder", (), **attributes)
            return tensor
        placeholder = self.add("Placeholder", (), **attributes)
        for reader in self.nodes.values():
            for index, name in enumerate(reader.input):
                if not name.startswith("^") and Tensor.parse(name) == tensor:
                    reader.input[index] = placeholder
        return Tensor(placeholder)

    def keep_only(self, nodes: list[Message]) -> None:
        """Drop every other node and function, and the pins to the devices of the machine that saved the graph."""
        functions = self.functions_called_by(nodes)
        self.nodes = {node.name: node for node in nodes}
        self.functions = functions
        latest = {node.name: index for index, node in enumerate(self.graph_def.node)}
        kept = {latest[name] for name in self.nodes}
        _retain(self.graph_def.node, [index in kept for index in range(len(self.graph_def.node))])
        library = self.graph_def.library
        _retain(library.function, [function.signature.name in functions for function in library.function])
        library.ClearField("gradient")
        self.graph_def.ClearField("debug_info")
        for node in self.with_function_bodies(nodes):
            node.ClearField("device")
            if "_class" in node.attr:
                del node.attr["_class"]


def _string_constant(strings: list[bytes], shape: list[int]) -> dict[str, dict[str, Any]]:
    tensor = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": size} for size in shape]}, "string_val": strings}
    return {"dtype": {"type": "DT_STRING"}, "value": {"tensor": tensor}}


def _function_names(attributes: Message) -> Iterator[str]:
    for value in attributes.values():
        kind = value.WhichOneof("value")
        for function in [value.func] if kind == "func" else value.list.func if kind == "list" else ():
            yield function.name
            yield from _function_names(function.attr)


def _retain(repeated: Message, keep: list[bool]) -> None:
    for index in reversed(range(len(keep))):
        if not keep[index]:
            del repeated[index]
