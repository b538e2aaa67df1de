"""Turns a TensorFlow graph and its variables into one self-contained GraphDef."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import attrs

from dagserve.backends.formats import ModelFile
from dagserve.backends.predictor import Shape, TensorSpec
from dagserve.backends.tensorflow import runtime, state
from dagserve.backends.tensorflow.describing import recorded_shape
from dagserve.backends.tensorflow.endpoints import Endpoints, choose_endpoints, choose_signature
from dagserve.backends.tensorflow.files import StoredGraph
from dagserve.backends.tensorflow.graph import Graph, Tensor
from dagserve.backends.tensorflow.predictor import GraphOptions, TensorFlowPredictor
from dagserve.backends.tensorflow.wiring import Wiring, cut_out
from dagserve.errors import ModelError, import_extra

_TABLE = re.compile(r".*HashTable.*")


@attrs.frozen
class FrozenGraph:
    """`inputs` and `outputs` map the model's names to nodes, which are named the same wherever TensorFlow allows."""

    graph_def: Any
    inputs: dict[str, str]
    outputs: dict[str, str]


def import_tensorflow() -> Any:
    return import_extra("tensorflow", "tensorflow", ModelError)


def freeze(file: ModelFile, options: GraphOptions, specs: Mapping[str, TensorSpec]) -> FrozenGraph:
    """Keep what lies between the inputs and the outputs, with the variables as constants. `specs` are the inputs'."""
    tf = import_tensorflow()
    graph, inputs, outputs = _read_graph(file, options)
    [(feeds, fetches)] = cut_out(graph, [Wiring(inputs, outputs)])
    nodes = graph.needed_by(tensor.node for tensor in (*feeds, *fetches))
    _require_freezable(graph, nodes)
    graph.keep_only(nodes)

    # Each input and output gets a node of its own name, so that any reader of the file can tell them.
    ends = _node_names([*inputs, *outputs])
    input_nodes = dict(zip(inputs, ends[: len(inputs)], strict=True))
    output_nodes = dict(zip(outputs, ends[len(inputs) :], strict=True))
    types = [graph.output_types(graph.nodes[fetch.node])[fetch.port] for fetch in fetches]
    last = [graph.add("Identity", [fetch], T={"type": code}) for fetch, code in zip(fetches, types, strict=True)]
    renamed = {name: _unused(f"{name}/value", {*graph.nodes, *ends}) for name in ends if name in graph.nodes}
    renamed |= zip([feed.node for feed in feeds] + last, ends, strict=True)
    graph_def = tf.compat.v1.GraphDef.FromString(graph.graph_def.SerializeToString())
    _rename(graph_def, renamed)
    shapes = {node: specs[name].shape for name, node in input_nodes.items()}
    for node in graph_def.node:
        if node.name in shapes:
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(shapes[node.name]).as_proto())

    def read(tensors: Sequence[str]) -> Sequence[Any]:
        # TensorFlow asks for a resource variable by the name that Python gives its reader, which may not be there.
        variables = [tensor.removesuffix(":0").removesuffix("/Read/ReadVariableOp") for tensor in tensors]
        former = {new: old for old, new in renamed.items()}
        return _read_variables(file, options, [former.get(variable, variable) for variable in variables])

    inlined = _inlined(tf, graph_def, ends)
    constant = tf.compat.v1.graph_util.convert_variables_to_constants(SimpleNamespace(run=read), inlined, ends)
    constant.versions.CopyFrom(graph_def.versions)
    return FrozenGraph(constant, input_nodes, output_nodes)


def recorded_input_shapes(file: ModelFile, options: GraphOptions) -> dict[str, Shape]:
    """Old graphs declare no shapes for their inputs, but often note them."""
    graph, inputs, _ = _read_graph(file, options)
    return {name: recorded_shape(graph, endpoint) for name, endpoint in inputs.items()}


def _read_graph(file: ModelFile, options: GraphOptions) -> tuple[Graph, Endpoints, Endpoints]:
    runtime.start(options.op_libraries)
    meta_graph = StoredGraph.read(file, options.tags).meta_graph
    graph = Graph(meta_graph.graph_def)
    name = choose_signature(meta_graph, options.signature, required=options.outputs is None)
    signature = None if name is None else meta_graph.signature_def[name]
    return graph, *choose_endpoints(graph, signature, options.inputs, options.outputs)


def _require_freezable(graph: Graph, nodes: list[Any]) -> None:
    everything = graph.with_function_bodies(nodes)
    if tables := [f"{node.op} {node.name!r}" for node in everything if _TABLE.fullmatch(node.op)]:
        raise ModelError(f"it needs the lookup table {', '.join(tables)}, which only a SavedModel can initialise")
    if writers := sorted({node.op for node in everything if state.changes_state(graph, [node]) and not _calls(node)}):
        raise ModelError(f"it changes its own state as it runs ({', '.join(writers)}), which a frozen graph cannot do")


def _calls(node: Any) -> bool:
    return any(value.HasField("func") for value in node.attr.values())


def _node_names(wishes: Iterable[str]) -> list[str]:
    names: list[str] = []
    for wish in wishes:
        names.append(_unused(re.sub(r"^(?![A-Za-z0-9.])", "x", re.sub(r"[^A-Za-z0-9_./-]", "_", wish)), names))
    return names


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _rename(graph_def: Any, names: Mapping[str, str]) -> None:
    for node in graph_def.node:
        node.name = names.get(node.name, node.name)
        for index, reference in enumerate(node.input):
            source, port = Tensor.parse(reference)
            node.input[index] = "^" * reference.startswith("^") + str(Tensor(names.get(source, source), port))


def _read_variables(file: ModelFile, options: GraphOptions, variables: Sequence[str]) -> Sequence[Any]:
    stored = StoredGraph.read(file, options.tags)
    graph = Graph(stored.meta_graph.graph_def)
    readers = {}
    for name in variables:
        data_type = {"type": graph.nodes[name].attr["dtype"].type}
        if graph.nodes[name].op == "VarHandleOp":
            readers[name] = graph.add("ReadVariableOp", [name], dtype=data_type)
        else:
            readers[name] = graph.add("Identity", [name], T=data_type)
    return TensorFlowPredictor(stored, attrs.evolve(options, inputs=(), outputs=readers)).predict()


def _inlined(tf: Any, graph_def: Any, ends: Sequence[str]) -> Any:
    """Replace calls of functions by their bodies, which more readers understand. Loops and branches stay whole."""
    functions = graph_def.library.function
    for holder in (*graph_def.node, *functions, *(node for function in functions for node in function.node_def)):
        for hint in ("_output_shapes", "_lower_using_switch_merge", "api_implements", "_noinline", "_XlaMustCompile"):
            holder.attr.pop(hint, None)
    if not functions:
        return graph_def
    optimizer = import_extra("tensorflow.python.grappler.tf_optimizer", "tensorflow", ModelError)
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(ends)  # Where Grappler looks for what to keep.
    config = tf.compat.v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.min_graph_nodes = -1
    rewrites.optimizers.append("function")
    rewrites.function_optimization = rewrites.AGGRESSIVE
    return optimizer.OptimizeGraph(config, meta_graph)
