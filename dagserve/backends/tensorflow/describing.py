"""Tells what a MetaGraph holds, without running it."""

import re
from collections import Counter
from typing import Any

from dagserve.backends.predictor import Shape
from dagserve.backends.tensor_info import SignatureInfo, TensorInfo
from dagserve.backends.tensorflow import runtime, state
from dagserve.backends.tensorflow.dtypes import shape_of
from dagserve.backends.tensorflow.endpoints import (
    Endpoint,
    Endpoints,
    choose_endpoints,
    likely_inputs,
    likely_outputs,
    signatures,
)
from dagserve.backends.tensorflow.graph import Graph, Tensor, attribute
from dagserve.backends.tensorflow.protos import Message, data_type_name
from dagserve.errors import ModelError

_DTYPE_NAMES = {"float": "float32", "double": "float64", "half": "float16", "invalid": "unknown"}
_NAMED_AS_RESULT = re.compile(r"(?i)outputs?|predictions?|logits|probabilities")
_LAST_STEPS = ("Softmax", "Sigmoid", "Identity")


def describe_signatures(meta_graph: Message) -> list[SignatureInfo]:
    """The signatures, or for a graph that has none, one made of its likely inputs and outputs."""
    tags = tuple(meta_graph.meta_info_def.tags)
    return [
        SignatureInfo(name, _infos(signature.inputs), _infos(signature.outputs), tags, signature.method_name or None)
        for name, signature in signatures(meta_graph).items()
    ] or [_guess_signature(Graph(meta_graph.graph_def), tags)]


def describe_variables(meta_graph: Message) -> dict[str, TensorInfo]:
    return {
        node.name: TensorInfo(_dtype(attribute(node, "dtype").type), shape_of(attribute(node, "shape").shape))
        for node in meta_graph.graph_def.node
        if node.op in state.VARIABLES
    }


def count_operations(graph_def: Message) -> Counter[str]:
    bodies = (graph_def.node, *(function.node_def for function in graph_def.library.function))
    return Counter(node.op for body in bodies for node in body)


def describe_functions(meta_graph: Message) -> dict[str, list[str]]:
    """The methods of the object that `tf.saved_model.load` gives, each with the arguments that it was traced for."""
    objects = meta_graph.object_graph_def
    functions = {}
    for child in objects.nodes[0].children if objects.nodes else ():
        node = objects.nodes[child.node_id]
        traces = [*node.function.concrete_functions, node.bare_concrete_function.concrete_function_name]
        if calls := [objects.concrete_functions[name].canonicalized_input_signature for name in traces if name]:
            functions[child.local_name] = [_arguments(*call.tuple_value.values) for call in calls]
    return functions


def _dtype(code: int) -> str:
    name = data_type_name(code % 100).removeprefix("DT_").lower()
    return _DTYPE_NAMES.get(name, name)


def _infos(tensors: Any) -> dict[str, TensorInfo]:
    return {key: _info(tensors[key]) for key in sorted(tensors)}


def _info(tensor: Message) -> TensorInfo:
    sparse = tensor.coo_sparse
    parts = [tensor.name, sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
    parts += [part.name for part in tensor.composite_tensor.components]
    return TensorInfo(_dtype(tensor.dtype), shape_of(tensor.tensor_shape), ", ".join(filter(None, parts)))


def _arguments(positional: Message | None = None, named: Message | None = None) -> str:
    given = [_value(value) for value in positional.tuple_value.values] if positional else []
    given += [f"{key}={_value(value)}" for key, value in sorted(named.dict_value.fields.items())] if named else []
    return ", ".join(given)


def _value(value: Message) -> str:
    """A StructuredValue, written much as Python would."""
    kind = value.WhichOneof("kind") or "none_value"
    content = getattr(value, kind)
    if kind == "tensor_spec_value":
        return f"{content.name}: {_dtype(content.dtype)} {shape_of(content.shape)}".removeprefix(": ")
    if kind in ("list_value", "tuple_value"):
        return f"[{', '.join(map(_value, content.values))}]"
    if kind == "dict_value":
        return "{" + ", ".join(f"{key!r}: {_value(item)}" for key, item in sorted(content.fields.items())) + "}"
    if kind == "named_tuple_value":
        return f"{content.name}({', '.join(f'{pair.key}={_value(pair.value)}' for pair in content.values)})"
    if kind == "type_spec_value":
        return str(content.type_spec_class_name)
    return "None" if kind == "none_value" else repr(content).strip()


def _guess_signature(graph: Graph, tags: tuple[str, ...]) -> SignatureInfo:
    runtime.start()  # Only TensorFlow's library knows what each operation gives.
    try:
        inputs, outputs = choose_endpoints(graph, None, None, None)
    except ModelError:  # A training graph, which loading makes no guess for.
        if not (predictions := _predictions(graph)):
            return SignatureInfo(None, {}, {}, tags, guessed=True)
        inputs, outputs = choose_endpoints(graph, None, None, predictions)
    return SignatureInfo(None, _endpoint_infos(graph, inputs), _endpoint_infos(graph, outputs), tags, guessed=True)


def _predictions(graph: Graph) -> list[str]:
    """What a training graph works out from its variables and some of its inputs: the others are taken for labels."""
    fed = likely_inputs(graph, list(graph.nodes.values()))
    data = {tensor.node for tensor in fed if graph.declared_shape(tensor) != ()}  # A scalar is a setting.
    reads = {name: [Tensor.parse(source).node for source in node.input] for name, node in graph.nodes.items()}
    sources: dict[str, set[str]] = {}
    learned: set[str] = set()
    for name, node in graph.nodes.items():  # A graph that was built for training lists its nodes in running order.
        sources[name] = {name} if name in data else set().union(*(sources.get(one, ()) for one in reads[name]))
        if node.op in state.VARIABLES or not learned.isdisjoint(reads[name]):
            learned.add(name)
    everything = max(sources.values(), key=len, default=set())

    def is_prediction(name: str) -> bool:
        return name in learned and set() < sources[name] < everything

    ends = likely_outputs(graph)
    scores = [reads[name][0] for name, node in graph.nodes.items() if node.op == "ArgMax"]
    scores += [name for name, node in graph.nodes.items() if node.op in _LAST_STEPS and reads[name][0] in scores]
    scores += filter(_NAMED_AS_RESULT.fullmatch, graph.nodes)
    if found := list(filter(is_prediction, dict.fromkeys(scores + ends))):
        return found
    judged = (one for name in graph.nodes if sources[name] == everything for one in reads[name] if is_prediction(one))
    prediction = next(judged, None)
    while prediction and graph.nodes[prediction].op in ("Reshape", "Shape"):  # The loss's own first steps.
        prediction = reads[prediction][0]
    return [prediction] if prediction else ends


def optional_inputs(meta_graph: Message) -> list[str]:
    """The placeholders that have a default value."""
    return [node.name for node in meta_graph.graph_def.node if node.op == "PlaceholderWithDefault"]


def recorded_shape(graph: Graph, endpoint: Endpoint) -> Shape:
    """The shape that the file requires, or else the one that it noted when it was saved."""
    noted = attribute(graph.nodes[endpoint.tensor.node], "_output_shapes").list.shape[endpoint.tensor.port :]
    return shape_of(noted[0]) if endpoint.shape is None and noted else endpoint.shape


def _endpoint_infos(graph: Graph, endpoints: Endpoints) -> dict[str, TensorInfo]:
    infos = {}
    for name, endpoint in endpoints.items():
        types = graph.output_types(graph.nodes[endpoint.tensor.node])[endpoint.tensor.port :]
        infos[name] = TensorInfo(_dtype(types[0] if types else 0), recorded_shape(graph, endpoint))
    return infos
