"""What a picture of a step shows, as a networkx graph.

Each node has a `label`, a `kind` and a list of `details`. One that is a step also has `step`, `share` (of the time,
once there has been traffic) and `graph` (if it is made of other steps).
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import networkx as nx  # type: ignore[import-untyped]

from dagserve.backends.predictor import TensorSpec
from dagserve.errors import Error
from dagserve.graph.spec import GraphSpec, Wiring
from dagserve.models.model import Model
from dagserve.observe.declared import declared
from dagserve.observe.text import percent
from dagserve.runtime.batch import Batch
from dagserve.steps.combinators import Fallback, Switch
from dagserve.steps.experiment import Experiment
from dagserve.steps.shadow import Shadow
from dagserve.steps.step import Options, Step
from dagserve.steps.views import Namer

AnyStep: TypeAlias = Step[..., Any]

_FILLS = {
    "input": "#eef0f3",
    "output": "#eef0f3",
    "op": "#d8e8fc",
    "model": "#fde4c0",
    "remote": "#fbdde3",
    "pipeline": "#d6f0df",
}
_COMBINATOR_FILL = "#e9defa"
_MOST_NODES = 500  # Past this, nested steps stay closed: reusing a pipeline at each level multiplies its nodes.


def graph_of(step: AnyStep) -> nx.DiGraph:
    """A pipeline's graph, a model between its inputs and outputs, or any other step as one node."""
    builder, graph = _Builder(step), nx.DiGraph(name=step.name)
    if (spec := step._graph()) is not None:
        builder.add_wiring(graph, spec, (step,))
    else:
        key = builder.add_step(graph, step, step.name, ())
        if isinstance(model := graph.nodes[key]["step"], Model):
            builder.add_tensors(graph, key, model)
    builder.mark_repeats()
    return graph


def caption(node: Mapping[str, Any]) -> list[str]:
    lines = [node["label"], *node["details"]]
    if "share" in node:
        lines.append(f"{percent(node['share'])} of the time")
    return lines


def fill_of(node: Mapping[str, Any]) -> str:
    return _FILLS.get(node["kind"], _COMBINATOR_FILL)


class _Builder:
    def __init__(self, root: AnyStep) -> None:
        stats = root.stats()
        self._shares = {stats.steps[name]: share for name, share in stats.shares().items()}
        self._nodes: list[dict[str, Any]] = []
        self._namers: dict[nx.DiGraph, Namer] = defaultdict(Namer)

    def add_wiring(self, graph: nx.DiGraph, spec: GraphSpec, outer: tuple[AnyStep, ...]) -> None:
        """Nodes that only index or pack values are left out, and edges run through them."""
        sources = [[self._add_node(graph, name, "input")] for name in spec.parameters.names]
        for node in spec.nodes:
            reads = list(
                dict.fromkeys(key for each in node.arguments if isinstance(each, int) for key in sources[each])
            )
            if isinstance(node.step, Wiring):
                sources.append(reads)
            else:
                assert isinstance(node.step, Step)
                key = self.add_step(graph, node.step, node.name, outer)
                graph.add_edges_from((source, key) for source in reads)
                sources.append([key])
        result = self._add_node(graph, "result", "output")
        graph.add_edges_from((source, result) for source in sources[spec.output])

    def add_step(self, graph: nx.DiGraph, step: AnyStep, label: str, outer: tuple[AnyStep, ...], *details: str) -> str:
        if isinstance(step, Options):
            limits = {"timeout": step._timeout, "priority": step._priority}
            details += tuple(f"{name}={value:g}" for name, value in limits.items() if value is not None)
            step = step.step
        spec, parts = step._graph(), list(step.variants.values()) if isinstance(step, Experiment) else step._parts()
        kind = type(step).__name__.lower() if spec is None else "pipeline"
        if label != step.name:
            details = (step.name, *details)
        elif label.startswith(f"{kind}("):
            label = kind  # Its parts are drawn inside it, and need no naming twice.
        key = self._add_node(graph, label, kind, *details, *_describe_settings(step))
        node = graph.nodes[key]
        node["step"] = step
        self._nodes.append(node)
        if step in self._shares:
            node["share"] = self._shares[step]
        if spec is None and not parts:
            return key
        if step in outer or len(self._nodes) > _MOST_NODES:
            node["details"].append("not opened here")
            return key
        node["graph"] = inside = nx.DiGraph(name=step.name)
        if spec is not None:
            self.add_wiring(inside, spec, (*outer, step))
        else:
            for part, role in zip(parts, _roles(step) or [()] * len(parts), strict=True):
                self.add_step(inside, part, part.name, (*outer, step), *role)
        return key

    def add_tensors(self, graph: nx.DiGraph, key: str, model: Model) -> None:
        try:
            inputs, outputs = model.inputs, model.outputs
        except Error as error:
            graph.nodes[key]["details"] += ["does not load:", str(error)]
            return
        graph.add_edges_from(
            (self._add_node(graph, name, "input", _tensor(spec)), key) for name, spec in inputs.items()
        )
        graph.add_edges_from(
            (key, self._add_node(graph, name, "output", _tensor(spec))) for name, spec in outputs.items()
        )

    def mark_repeats(self) -> None:
        """Time is counted by step, so the nodes of one step show the same share."""
        uses = Counter(node["step"] for node in self._nodes)
        for node in self._nodes:
            if "share" in node and uses[node["step"]] > 1:
                node["details"].append(f"{uses[node['step']]} nodes together:")

    def _add_node(self, graph: nx.DiGraph, label: str, kind: str, *details: str) -> str:
        key = self._namers[graph].unique(label)
        graph.add_node(key, label=label, kind=kind, details=list(details))
        return key


def _roles(step: AnyStep) -> Sequence[tuple[str, ...]] | None:
    """When each part of a combinator runs."""
    if isinstance(step, Switch):
        return [*((f"if {key!r}",) for key in step.keys), ("otherwise",)][: len(step.steps)]
    if isinstance(step, Fallback):
        return [("first",), ("if that fails",)]
    if isinstance(step, Experiment):
        total = sum(step.weights.values())
        return [(f"{variant!r}: {percent(step.weights[variant] / total)} of keys",) for variant in step.variants]
    if isinstance(step, Shadow):
        return [("answers",), ("on the side",)]
    return None


def _describe_settings(step: AnyStep) -> list[str]:
    return [f"{name}={_briefly(value)}" for name, value in declared(step).items()]


def _briefly(value: Any) -> str:
    if isinstance(value, Batch):
        return f"{value.limit} wait={value.wait:g}" if value.wait else str(value.limit)
    if isinstance(value, list | tuple):
        return ",".join(map(_briefly, value))
    return str(value) if isinstance(value, str | int | float) else getattr(value, "__name__", type(value).__name__)


def _tensor(spec: TensorSpec) -> str:
    return f"{'string' if spec.dtype.kind == 'O' else spec.dtype} {'any shape' if spec.shape is None else spec.shape}"
