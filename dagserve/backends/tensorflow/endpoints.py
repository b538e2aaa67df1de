"""Settles a graph's inputs and outputs: from the user's words, from a signature, or from the graph's own shape."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.predictor import Shape
from dagserve.backends.tensorflow.dtypes import shape_of
from dagserve.backends.tensorflow.graph import PLACEHOLDERS, Graph, Tensor, attribute, listed
from dagserve.backends.tensorflow.protos import Message, data_type_name
from dagserve.backends.tensorflow.state import VARIABLES
from dagserve.errors import ModelError

Names: TypeAlias = Sequence[str] | Mapping[str, str]

# Operations that end a branch of a graph without being a result of it.
_HOUSEKEEPING = re.compile(
    r"Const|NoOp|Placeholder.*|Assert|.*Summary.*|Save.*|Restore.*|Merge(V2Checkpoints)?|(Ref)?(Switch|Exit)"
    r"|(Resource)?(Sparse)?Apply.*|Assign.*|.*IsInitialized.*|IsVariableInitialized|ReadVariableOp|Var(iable|Handle).*"
    r"|Initialize.*|LookupTable(Import|Export|Size).*|.*Iterator.*|Queue.*|ShardedFilename"
)
_OPTIMISER_STEP = re.compile(r"(Resource)?(Sparse)?Apply.*")
_DATA_SOURCE = re.compile(r"IteratorGetNext.*|QueueDequeue.*")


@attrs.frozen
class Endpoint:
    """An input or output, with what the file says of it. A data type of 0 is left to the graph."""

    tensor: Tensor
    shape: Shape = None
    data_type: int = 0


Endpoints: TypeAlias = dict[str, Endpoint]


def signatures(meta_graph: Message) -> dict[str, Message]:
    """The signatures that can be called, by name."""
    return {name: meta_graph.signature_def[name] for name in sorted(meta_graph.signature_def) if name[:2] != "__"}


def choose_signature(meta_graph: Message, name: str | None, *, required: bool) -> str | None:
    """The signature to run, or None where there is none, or none is `required` and the file leaves a choice."""
    choices = signatures(meta_graph)
    if name is not None:
        if name not in choices:
            raise ModelError(f"there is no signature {name!r}; the signatures are: {listed(choices)}")
        return name
    if DEFAULT_SIGNATURE in choices:
        return DEFAULT_SIGNATURE
    if len(choices) > 1 and required:
        raise ModelError(f"there are several signatures; pass signature= as one of {listed(choices)}")
    return next(iter(choices)) if len(choices) == 1 else None


def choose_endpoints(
    graph: Graph, signature: Message | None, inputs: Names | None, outputs: Names | None
) -> tuple[Endpoints, Endpoints]:
    """The inputs and the outputs, by the names that calls use."""
    offered_inputs, offered_outputs = ({}, {}) if signature is None else (signature.inputs, signature.outputs)
    if signature is not None and outputs is None:
        outputs = sorted(offered_outputs)
    feeds = None if inputs is None else _resolve(graph, inputs, offered_inputs, is_input=True)
    if outputs is None:
        outputs = _only_outputs(graph, feeds)
    fetches = _resolve(graph, outputs, offered_outputs, is_input=False)
    if not fetches:
        raise ModelError(f"the model has no outputs; pass outputs=, such as {listed(likely_outputs(graph))}")
    if feeds is None:
        feeds = _resolve(graph, sorted(offered_inputs), offered_inputs, is_input=True)
        is_signature = all(name in offered_outputs for name in _by_alias(outputs).values())
        if not is_signature:
            tensors = [fetch.tensor for fetch in fetches.values()]
            feeds = _inputs_read_by(graph, tensors, feeds)
    return feeds, fetches


def likely_inputs(graph: Graph, nodes: list[Message], *, or_defaults: bool = True) -> list[Tensor]:
    """The tensors among `nodes` that are meant to be fed: placeholders, and what an input pipeline would supply."""
    read = {Tensor.parse(name) for node in nodes for name in node.input if not name.startswith("^")}
    sources = {tensor for tensor in read if _DATA_SOURCE.fullmatch(graph.nodes[tensor.node].op)}
    placeholders = {Tensor(node.name) for node in nodes if node.op in PLACEHOLDERS}
    defaults = {Tensor(n.name): n.input[0] for n in nodes if n.op == "PlaceholderWithDefault"}
    # Beside other inputs, one with a default is a setting and is left as it is. But a flag that is on by default is
    # most likely "is training", which would turn on dropout unasked.
    unsettled = {t for t, name in defaults.items() if Tensor.parse(name) in sources or _is_true(graph.node_of(name))}
    likely = placeholders | sources | unsettled or set(defaults if or_defaults else ())
    order = {name: index for index, name in enumerate(graph.nodes)}
    return sorted(likely, key=lambda tensor: (order[tensor.node], tensor.port))


def _is_true(node: Message) -> bool:
    return node.op == "Const" and list(attribute(node, "value").tensor.bool_val) == [True]


def likely_outputs(graph: Graph, fed: Sequence[Tensor] | None = None) -> list[str]:
    """The nodes whose results nothing reads. Given `fed`, only those that follow from these tensors and no others."""
    readers: dict[str, list[str]] = {name: [] for name in graph.nodes}
    for node in graph.nodes.values():
        for name in node.input:
            readers.setdefault(Tensor.parse(name).node, []).append(node.name)
    ends = [node for name, node in graph.nodes.items() if not readers[name] and _may_be_a_result(graph, node)]
    # A loop gives out its counter and every other variable, used or not.
    for loop in graph.nodes.values():
        if loop.op in ("While", "StatelessWhile") and any(readers[name] for name in readers[loop.name]):
            ends = [node for node in ends if not node.name.startswith(f"{loop.name}/Identity")]
    if fed is not None:
        ends = [node for node in ends if _follows_from(graph, node.name, fed)]
    # Leftovers of freezing and of training hang on constants alone.
    downstream = {name for name, node in graph.nodes.items() if _is_input(node)}
    pending = list(downstream)
    while pending:
        found = set(readers[pending.pop()]) - downstream
        downstream |= found
        pending += found
    return [
        str(Tensor(node.name, port))
        for node in [node for node in ends if node.name in downstream] or ends
        for port, data_type in enumerate(graph.output_types(node))
        if data_type_name(data_type) not in ("DT_RESOURCE", "DT_VARIANT") and not (port and "BatchNorm" in node.op)
    ]


def _is_input(node: Message) -> bool:
    return bool(node.op.startswith("Placeholder") or _DATA_SOURCE.fullmatch(node.op))


def _may_be_a_result(graph: Graph, node: Message) -> bool:
    if _HOUSEKEEPING.fullmatch(node.op) or re.search(r"(^|/)(gradients|save)(_\d+)?/", node.name):
        return False
    source = graph.nodes.get(Tensor.parse(node.input[0]).node) if node.op == "Identity" and node.input else None
    return source is None or source.op not in (*VARIABLES, "Const", "Switch", "ReadVariableOp")


def _follows_from(graph: Graph, name: str, fed: Sequence[Tensor]) -> bool:
    nodes = graph.needed_by([name], fed)
    reads_input = any(Tensor.parse(source) in fed for node in nodes for source in node.input)
    return (reads_input or not fed) and not any(node.op in PLACEHOLDERS for node in nodes)


def _only_outputs(graph: Graph, feeds: Endpoints | None) -> list[str]:
    fed = None if feeds is None else [feed.tensor for feed in feeds.values()]
    likely = likely_outputs(graph, fed)
    if any(_OPTIMISER_STEP.fullmatch(node.op) for node in graph.nodes.values()):
        # The prediction feeds the loss, so it need not be among the ends of the graph at all.
        raise ModelError(
            f"this is a training graph, so pass outputs=. It ends in {listed(likely)}, "
            f"and its placeholders are {listed(n.name for n in graph.nodes.values() if n.op in PLACEHOLDERS)}"
        )
    return likely


def _inputs_read_by(graph: Graph, fetches: list[Tensor], offered: Endpoints) -> Endpoints:
    """The offered inputs that `fetches` depend on, and whatever else they need to be given."""
    fed = [feed.tensor for feed in offered.values()]
    roots = [fetch.node for fetch in fetches if fetch not in fed]
    others = likely_inputs(graph, graph.needed_by(roots, fed), or_defaults=not offered)
    nodes = graph.needed_by(roots, fed + others)
    read = {Tensor.parse(name) for node in nodes for name in node.input}.union(fetches)
    feeds = {name: feed for name, feed in offered.items() if feed.tensor in read}
    return feeds | {str(t): Endpoint(t, graph.declared_shape(t)) for t in others if t in read and t not in fed}


def _by_alias(names: Names) -> Mapping[str, str]:
    return names if isinstance(names, Mapping) else {name.removesuffix(":0"): name for name in names}


def _resolve(graph: Graph, names: Names, offered: Mapping[str, Message], *, is_input: bool) -> Endpoints:
    endpoints = {}
    for alias, name in _by_alias(names).items():
        if name in offered:
            endpoints[alias] = _from_signature(graph, name, offered[name])
            continue
        try:
            tensor = graph.find(name)
        except ModelError as cause:
            likely = likely_inputs(graph, list(graph.nodes.values())) if is_input else likely_outputs(graph)
            side = "inputs" if is_input else "outputs"
            raise ModelError(f"{cause}; likely {side} are {listed(sorted(offered) or likely)}") from None
        endpoints[alias] = Endpoint(tensor, graph.declared_shape(tensor) if is_input else None)
    return endpoints


def _from_signature(graph: Graph, key: str, info: Message) -> Endpoint:
    if not info.name:
        sparse = info.coo_sparse
        parts = [sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
        parts = [part for part in parts if part] or [part.name for part in info.composite_tensor.components]
        raise ModelError(f"{key!r} is sparse or ragged; name its parts in inputs= or outputs=: {listed(parts)}")
    tensor = graph.find(info.name)
    # Old exporters wrote no shape, or an empty one, for a shape that they did not know.
    shape = shape_of(info.tensor_shape) or graph.declared_shape(tensor)
    return Endpoint(tensor, shape, info.dtype % 100)
