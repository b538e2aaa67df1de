"""Loads every signature of a SavedModel onto one session, in such a way that one that cannot run fails alone."""

from collections.abc import Sequence

import attrs

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.formats import ModelFile
from dagserve.backends.tensorflow.endpoints import choose_signature, signatures
from dagserve.backends.tensorflow.files import StoredGraph
from dagserve.backends.tensorflow.predictor import GraphOptions, TensorFlowPredictor
from dagserve.errors import Error, ModelError


def load_all_signatures(file: ModelFile, options: GraphOptions) -> TensorFlowPredictor:
    """The predictor that `options` lead to, with the rest as its `others`. Without a default, the first that loads."""
    stored = StoredGraph.read(file, options.tags)
    own = choose_signature(stored.meta_graph, options.signature, required=False)
    names = [name for name in signatures(stored.meta_graph) if name != own]
    has_default = own is not None or options.outputs is not None or not names
    if has_default and own is None:  # The tensors that the user chose go by this name.
        names = [name for name in names if name != DEFAULT_SIGNATURE]
    if not names:
        return TensorFlowPredictor(stored, options)
    try:
        return _load(stored, options, names, has_default)
    except Error:
        del stored
    # Something failed that all of them share, such as a checkpoint that lacks the variables of one.
    if has_default:
        TensorFlowPredictor.from_file(file, options).close()
    causes = {name: cause for name in names if (cause := _cause_against(file, options, name))}
    sound = [name for name in names if name not in causes]
    if not has_default and not sound:
        raise ModelError("; ".join(f"signature {name!r}: {cause}" for name, cause in causes.items()))
    predictor = _load(StoredGraph.read(file, options.tags), options, sound, has_default)
    predictor.others = {**predictor.others, **causes}
    return predictor


def _load(stored: StoredGraph, options: GraphOptions, names: Sequence[str], has_default: bool) -> TensorFlowPredictor:
    if has_default:
        return TensorFlowPredictor(stored, options, names)
    predictor = TensorFlowPredictor(stored, attrs.evolve(options, signature=names[0]), names[1:])
    predictor.is_default = False
    return predictor


def _cause_against(file: ModelFile, options: GraphOptions, name: str) -> str | None:
    try:
        TensorFlowPredictor.from_file(file, attrs.evolve(options, signature=name, inputs=None, outputs=None)).close()
    except Error as cause:
        return str(cause)
    return None
