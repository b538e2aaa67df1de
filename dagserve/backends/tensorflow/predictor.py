"""Turns a stored graph into a running session."""

import contextlib
import copy
import glob
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs
from numpy.typing import NDArray

from dagserve.backends.cpu import cores
from dagserve.backends.formats import Format, ModelFile, require_content
from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.backends.tensorflow import placing, protos, runtime, screening, state, weights
from dagserve.backends.tensorflow.dtypes import numpy_dtype
from dagserve.backends.tensorflow.endpoints import Endpoints, Names, choose_signature, signatures
from dagserve.backends.tensorflow.files import StoredGraph
from dagserve.backends.tensorflow.graph import Graph, Tensor
from dagserve.backends.tensorflow.protos import Message
from dagserve.backends.tensorflow.wiring import Wiring, cut_out, require_fed
from dagserve.errors import Error, ModelError
from dagserve_ext import tf_session


@attrs.frozen(kw_only=True)
class GraphOptions:
    """What to run of a graph, and how. The fields mean what `ds.Model`'s arguments of the same names do."""

    signature: str | None = None
    tags: Collection[str] | None = None
    inputs: Names | None = None
    outputs: Names | None = None
    checkpoint: Path | None = None
    op_libraries: Sequence[Path] = ()
    threads: int | None = None
    trusted: bool = False
    device: Sequence[str] = ()


class TensorFlowPredictor(Predictor):
    """One signature, or one set of feeds and fetches, on a session that holds only what they need."""

    others: Mapping[str, "TensorFlowPredictor | str"] = MappingProxyType({})
    """More signatures on the same session, which closes with this predictor. For one that cannot run, the cause."""
    is_default = True
    """False if the file left a choice of signatures, and this is only the first of them."""

    def __init__(self, stored: StoredGraph, options: GraphOptions, others: Sequence[str] = ()) -> None:
        """Load `stored`, whose graph is cut down in place."""
        runtime.start(options.op_libraries)
        meta_graph = stored.meta_graph
        graph = Graph(meta_graph.graph_def)
        signature = choose_signature(meta_graph, options.signature, required=options.outputs is None)
        assets = stored.assets()
        for tensor, path in assets.items():
            graph.set_path(tensor, path)
        own = Wiring.of(graph, meta_graph, signature, options.inputs, options.outputs)
        runnable, causes = _screen_signatures(graph, meta_graph, others, options.trusted)
        wirings = [own, *runnable]
        cuts = cut_out(graph, wirings)
        needed = graph.needed_by(tensor.node for feeds, fetches in cuts for tensor in (*feeds, *fetches))
        require_fed(needed, [feed for feeds, _ in cuts for feed in feeds])
        writers = [
            state.changes_state(graph, graph.needed_by((fetch.node for fetch in fetches), feeds))
            for feeds, fetches in cuts
        ]

        is_saved_model = stored.file is not None and stored.file.format is Format.SAVED_MODEL
        self.platform = "tensorflow_savedmodel" if is_saved_model else "tensorflow_graphdef"
        self.metadata = _metadata(stored, signature)
        self._threads = options.threads or 0
        with contextlib.ExitStack() as temporary_files, contextlib.ExitStack() as undo:
            stages = _setup_stages(graph, stored, needed, options.checkpoint, temporary_files)
            large = weights.lift_out(graph, needed)
            setup = [*(weight.assignment for weight in large), *(op for ops in stages.values() for op in ops)]
            nodes = graph.needed_by([*(node.name for node in needed), *setup])
            _refuse_stand_ins(assets, nodes)
            if not options.trusted:
                screening.refuse_side_effects(graph, nodes)
            screening.require_kernels(graph, nodes)
            graph.keep_only(nodes)

            config = runtime.session_config()
            if options.device:
                placing.place(graph.graph_def, config, options.device[0])
            self._session = tf_session.Session(graph.graph_def.SerializeToString(), config.SerializeToString())
            undo.callback(self._session.close)
            predictors = [self, *(copy.copy(self) for _ in runnable)]
            for predictor, wiring, cut, is_writer in zip(predictors, wirings, cuts, writers, strict=True):
                predictor._wire(wiring, *cut, is_writer)
            self._set_up(large, stages)
            self.others = {**{each.metadata["signature"]: each for each in predictors[1:]}, **causes}
            undo.pop_all()
        self._open_replicas = {id(self)}

    @classmethod
    def from_file(cls, file: ModelFile, options: GraphOptions) -> "TensorFlowPredictor":
        """Load a SavedModel, a checkpoint or a GraphDef."""
        return cls(StoredGraph.read(file, options.tags), options)

    def predict(self, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
        return self._call(*inputs)

    @property
    def _compiled_predict(self) -> tf_session.SessionCall:
        """Spares each call a Python frame."""
        return self._call

    def replicate(self) -> "TensorFlowPredictor | None":
        if self.keeps_state:
            return None
        replica = copy.copy(self)
        self._open_replicas.add(id(replica))
        return replica

    def close(self) -> None:
        self._open_replicas.discard(id(self))
        if not self._open_replicas:
            self._session.close()

    def _wire(self, wiring: Wiring, feeds: list[Tensor], fetches: list[Tensor], keeps_state: bool) -> None:
        self.wiring, self.keeps_state = wiring, keeps_state
        if wiring.signature is not None:
            self.metadata = {**self.metadata, "signature": wiring.signature}
        self.inputs = self._specs(wiring.inputs, feeds, infer_shapes=False)
        self.outputs = self._specs(wiring.outputs, fetches, infer_shapes=True)
        self._call = self._new_call(feeds, fetches)

    def _specs(self, endpoints: Endpoints, tensors: list[Tensor], *, infer_shapes: bool) -> dict[str, TensorSpec]:
        specs = {}
        for (name, endpoint), tensor in zip(endpoints.items(), tensors, strict=True):
            shape = self._session.shape(tensor) if infer_shapes and endpoint.shape is None else endpoint.shape
            specs[name] = TensorSpec(numpy_dtype(self._session.data_type(tensor), name), shape)
        return specs

    def _set_up(self, large: list[weights.Weight], stages: dict[str, list[str]]) -> None:
        for group in weights.in_groups(large):
            assign = self._new_call([w.placeholder for w in group], targets=[w.assignment for w in group])
            assign(*(weight.array() for weight in group))
        for purpose, targets in stages.items():
            try:
                self._new_call(targets=targets)()
            except Error as cause:
                raise ModelError(f"{purpose} failed: {cause}") from cause

    def _new_call(
        self, feeds: Sequence[Tensor] = (), fetches: Sequence[Tensor] = (), targets: Sequence[str] = ()
    ) -> tf_session.SessionCall:
        fed, fetched = ([(t, numpy_dtype(self._session.data_type(t), t.node)) for t in ts] for ts in (feeds, fetches))
        inline = protos.new("RunOptions", inter_op_thread_pool=-1).SerializeToString()
        return tf_session.SessionCall(self._session, fed, fetched, targets, inline, self._threads, cores())


def _screen_signatures(
    graph: Graph, meta_graph: Message, names: Sequence[str], trusted: bool
) -> tuple[list[Wiring], dict[str, str]]:
    """The signatures that can run, as far as the graph shows, and why each of the others cannot."""
    runnable, causes = [], {}
    for name in names:
        try:
            wiring = Wiring.of(graph, meta_graph, name)
            nodes = wiring.computed(graph)
            require_fed(nodes, [])
            for alias, endpoint in (*wiring.inputs.items(), *wiring.outputs.items()):
                if endpoint.data_type:
                    numpy_dtype(endpoint.data_type, alias)
            if not trusted:
                screening.refuse_side_effects(graph, nodes)
            screening.require_kernels(graph, nodes)
            runnable.append(wiring)
        except ModelError as cause:
            causes[name] = str(cause)
    return runnable, causes


def _refuse_stand_ins(assets: dict[str, Path], nodes: list[Message]) -> None:
    """A Git LFS pointer would pass for a vocabulary of three words."""
    names = {node.name for node in nodes}
    for tensor, path in assets.items():
        if Tensor.parse(tensor).node in names and path.is_file():
            require_content(path, may_be_empty=True)


def _setup_stages(
    graph: Graph, stored: StoredGraph, needed: list[Message], checkpoint: Path | None, cleanup: contextlib.ExitStack
) -> dict[str, list[str]]:
    """The operations to run before the first call, in stages named by their purpose."""
    stages = {}
    main = state.main_operation(stored.meta_graph)
    initialisers = main or state.table_initialisers(graph, needed)
    needed = graph.needed_by([*(node.name for node in needed), *initialisers])
    restorers, prefix_nodes = state.restorers(graph, stored.meta_graph, needed)
    # With neither a saver nor a checkpoint, a SavedModel's variables are its main operation's to set.
    if checkpoint or (restorers and (stored.meta_graph.saver_def.restore_op_name or not main)):
        prefix = stored.weights(checkpoint, state.variables(needed))
        for node in prefix_nodes:
            graph.set_path(node, cleanup.enter_context(_without_wildcards(prefix)))
        stages[f"restoring the variables from {prefix}"] = restorers
    if not main:
        stages["initialising the variables"] = state.unrestored_initialisers(graph, needed, restorers)
    # TensorFlow optimises the graph anew for each stage, even one that does nothing, as most main operations do.
    stages["initialising the model"] = [
        name for name in initialisers if graph.nodes[name].op != "NoOp" or graph.nodes[name].input
    ]
    # The first run also places every node, so even an empty one finds faults that would wait for the first call.
    return {purpose: ops for purpose, ops in stages.items() if ops} or {"preparing the graph": [graph.add("NoOp")]}


@contextlib.contextmanager
def _without_wildcards(prefix: Path) -> Iterator[Path]:
    """A name for a checkpoint that TensorFlow, which reads it as a pattern, takes literally."""
    if glob.escape(str(prefix)) == str(prefix) and "\\" not in str(prefix):
        yield prefix
        return
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.parent.glob(f"{glob.escape(prefix.name)}*"):
            os.symlink(file.absolute(), Path(folder, "weights" + file.name.removeprefix(prefix.name)))
        yield Path(folder, "weights")


def _metadata(stored: StoredGraph, signature: str | None) -> dict[str, Any]:
    info = stored.meta_graph.meta_info_def
    facts = {
        "tensorflow_version": info.tensorflow_version,
        "tags": tuple(info.tags),
        "signature": signature,
        "signatures": tuple(signatures(stored.meta_graph)),
    }
    return {key: value for key, value in facts.items() if value}
