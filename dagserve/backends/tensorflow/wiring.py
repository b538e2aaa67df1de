"""What each way of calling a graph feeds and fetches, and cutting the graph there."""

from collections.abc import Sequence

import attrs

from dagserve.backends.tensorflow.endpoints import Endpoints, Names, choose_endpoints
from dagserve.backends.tensorflow.graph import PLACEHOLDERS, Graph, Tensor, listed
from dagserve.backends.tensorflow.protos import Message
from dagserve.errors import ModelError


@attrs.frozen
class Wiring:
    inputs: Endpoints
    outputs: Endpoints
    signature: str | None = None
    method: str = ""
    """What the signature says it does, such as "tensorflow/serving/classify"."""

    def __attrs_post_init__(self) -> None:
        if len(self.fed) != len(self.inputs):
            raise ModelError(f"two of the inputs {listed(self.inputs)} are the same tensor")

    @classmethod
    def of(
        cls,
        graph: Graph,
        meta_graph: Message,
        signature: str | None,
        inputs: Names | None = None,
        outputs: Names | None = None,
    ) -> "Wiring":
        definition = None if signature is None else meta_graph.signature_def[signature]
        method = "" if definition is None or inputs or outputs else definition.method_name
        return cls(*choose_endpoints(graph, definition, inputs, outputs), signature, method)

    @property
    def fed(self) -> set[Tensor]:
        return {feed.tensor for feed in self.inputs.values()}

    def computed(self, graph: Graph) -> list[Message]:
        """The nodes that a call runs."""
        fed = self.fed
        return graph.needed_by((fetch.tensor.node for fetch in self.outputs.values() if fetch.tensor not in fed), fed)


def cut_out(graph: Graph, wirings: Sequence[Wiring]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Put a placeholder in the place of each input, and give for each wiring the tensors to feed and to fetch.

    A tensor that one wiring feeds and another computes stays as it is, and is fed where it stands.
    """
    computing = [(each.fed, {node.name for node in each.computed(graph)}) for each in wirings if len(wirings) > 1]
    stand_ins: dict[Tensor, Tensor] = {}
    for feed in (feed for wiring in wirings for feed in wiring.inputs.values()):
        tensor = feed.tensor
        if tensor not in stand_ins:
            is_computed = any(tensor.node in nodes and tensor not in fed for fed, nodes in computing)
            stand_ins[tensor] = tensor if is_computed else graph.cut_at(tensor, feed.shape, feed.data_type)
    cuts = []
    for wiring in wirings:
        fed, fetches = wiring.fed, []
        for fetch in wiring.outputs.values():
            if fetch.tensor in fed:  # TensorFlow refuses to fetch a tensor that is fed.
                stand_in = stand_ins[fetch.tensor]
                data_type = graph.output_types(graph.nodes[stand_in.node])[stand_in.port]
                fetches.append(Tensor(graph.add("Identity", [stand_in], T={"type": data_type})))
            else:
                fetches.append(fetch.tensor)
        cuts.append(([stand_ins[feed.tensor] for feed in wiring.inputs.values()], fetches))
    return cuts


def require_fed(needed: list[Message], feeds: list[Tensor]) -> None:
    if unfed := [node.name for node in needed if node.op in PLACEHOLDERS and Tensor(node.name) not in feeds]:
        raise ModelError(f"the outputs also depend on {listed(unfed)}; add that to inputs=")
