"""What each format says of itself, as an `Inspection`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.formats import Format, ModelFile, checkpoints_in
from dagserve.backends.keras.describing import describe_config
from dagserve.backends.keras.file import KerasFile, read_architecture, read_keras
from dagserve.backends.keras.screening import entries, find_code
from dagserve.backends.litert.file import read_tflite
from dagserve.backends.onnx.file import read_onnx
from dagserve.backends.tensor_info import SignatureInfo
from dagserve.backends.tensorflow import describing, protos, screening, state
from dagserve.backends.tensorflow.files import StoredGraph
from dagserve.backends.tensorflow.graph import Graph, Tensor, listed
from dagserve.errors import ModelError
from dagserve.models import opening
from dagserve.models.inspection.report import Inspection
from dagserve.models.options import ModelOptions

_TRUST_NOTE = "{}. Keep trusted=True below only if you trust the file's author."


def _by_preference(signatures: list[SignatureInfo]) -> tuple[list[SignatureInfo], dict[str, Any]]:
    """Put first the signature to load, and give the arguments that choose it."""
    ordered = sorted(signatures, key=lambda one: (one.tags != ("serve",), one.name != DEFAULT_SIGNATURE))
    first = ordered[0]
    arguments: dict[str, Any] = {}
    if first.tags != ("serve",) and len({signature.tags for signature in signatures}) > 1:
        arguments["tags"] = list(first.tags)
    if first.name != DEFAULT_SIGNATURE and sum(signature.tags == first.tags for signature in signatures) > 1:
        arguments["signature"] = first.name
    if first.guessed:
        arguments |= {"inputs": list(first.inputs), "outputs": list(first.outputs)}
    return ordered, arguments


def _inspect_graph(file: ModelFile, options: ModelOptions) -> Inspection:
    if file.format is Format.SAVED_MODEL:
        meta_graphs = protos.parse("SavedModel", file.path.read_bytes(), is_text=file.is_text).meta_graphs
    else:
        meta_graphs = [StoredGraph.read(file).meta_graph]
    signatures, arguments = _by_preference(
        [one for meta in meta_graphs for one in describing.describe_signatures(meta)]
    )
    meta_graph = next(meta for meta in meta_graphs if tuple(meta.meta_info_def.tags) == signatures[0].tags)
    stored = StoredGraph(meta_graph, file)
    variables = describing.describe_variables(meta_graph)
    notes = []
    if variables:
        try:
            stored.weights(options.checkpoint, variables)
            checkpoint = options.checkpoint
        except ModelError as error:
            notes.append(f"{error}.")
            checkpoint = max(checkpoints_in(file.path.parent), key=_age_of_checkpoint, default=None)
        if checkpoint is not None and Path(f"{checkpoint}.index").exists():
            arguments["checkpoint"] = str(checkpoint)
    optional = [name for name in describing.optional_inputs(meta_graph) if name not in signatures[0].inputs]
    if signatures[0].guessed and (optional := [name for name in optional if not name.startswith("save")]):
        notes.append(f"these keep their default values unless they are added to inputs=: {listed(optional)}.")
    if refusal := _side_effects(stored, signatures[0]):
        arguments["trusted"] = True
        notes.append(_TRUST_NOTE.format(refusal))
    facts = {
        "tensorflow_version": meta_graph.meta_info_def.tensorflow_version,
        "graph_version": meta_graph.graph_def.versions.producer,
        "init_op": ", ".join(state.main_operation(meta_graph)),
    }
    kind = "frozen GraphDef" if file.format is Format.GRAPH_DEF and not variables else file.format.value
    return Inspection(
        source=options.source,
        format=kind + " (text)" * file.is_text,
        signatures=signatures,
        variables=variables,
        operations=sum((describing.count_operations(meta.graph_def) for meta in meta_graphs), Counter()),
        metadata={key: value for key, value in facts.items() if value},
        functions=describing.describe_functions(meta_graph),
        assets=sorted({path.name for path in stored.assets().values()}),
        arguments=arguments,
        notes=notes,
    )


def _age_of_checkpoint(prefix: Path) -> tuple[int, str]:
    """Orders `model-9` before `model-10`."""
    return len(prefix.name), prefix.name


def _side_effects(stored: StoredGraph, signature: SignatureInfo) -> str | None:
    graph = Graph(stored.meta_graph.graph_def)
    fed, fetched = (
        [Tensor.parse(part) for name, info in ends.items() for part in (info.tensor or name).split(", ")]
        for ends in (signature.inputs, signature.outputs)
    )
    needed = graph.needed_by([*(tensor.node for tensor in fetched), *state.main_operation(stored.meta_graph)], fed)
    try:
        screening.refuse_side_effects(graph, needed)
    except ModelError as refusal:
        return str(refusal).partition(". Pass")[0]
    return None


def _inspect_keras(file: ModelFile, options: ModelOptions) -> Inspection:
    keras = KerasFile(".h5", None, {}, {}) if opening.is_checkpoint_of_keras(file) else read_keras(file.path)
    config, notes = keras.config, []
    arguments: dict[str, Any] = {}
    if config is None:
        given = [options.architecture] if isinstance(options.architecture, Path) else []
        for path in given or sorted(file.path.parent.glob("*.json")):
            try:
                config, arguments = read_architecture(path), {"architecture": str(path)}
                break
            except ModelError:
                if given:
                    raise
        if not given:
            notes.append("the file holds weights only; architecture= is its JSON file, or a function that builds it.")
        arguments.setdefault("architecture", "model.json")
    if code := find_code(config or {}):
        if any(not found.startswith("an import") for found in code):
            arguments["trusted"] = True
            notes.append(_TRUST_NOTE.format(f"loading runs Python code: {', '.join(code)}"))
        else:
            notes.append(f"pass these as custom_objects=, or loading refuses {', '.join(code)}.")
    layers = (layer for model in entries(config or {}) for layer in _layers_of(model))
    return Inspection(
        source=options.source,
        format=file.format.value + " (weights only)" * (keras.config is None),
        signatures=[describe_config(config)] if config else [],
        variables=keras.weights,
        operations=Counter(layer["class_name"] for layer in layers),
        metadata=keras.metadata,
        arguments=arguments,
        notes=notes,
    )


def _layers_of(model: dict[str, Any]) -> list[dict[str, Any]]:
    settings = model.get("config")
    layers = settings.get("layers") if isinstance(settings, dict) else settings
    return [one for one in layers if isinstance(one, dict) and "class_name" in one] if isinstance(layers, list) else []


def _inspect_tflite(file: ModelFile, options: ModelOptions) -> Inspection:
    tflite = read_tflite(file.path, file.path.read_bytes())
    signatures, arguments = _by_preference([entry.signature for entry in tflite.entries])
    ends = (*signatures[0].inputs.values(), *signatures[0].outputs.values())
    return Inspection(
        source=options.source,
        format=file.format.value,
        signatures=signatures,
        variables=tflite.weights,
        operations=tflite.operations,
        metadata=tflite.metadata,
        arguments=arguments,
        notes=["add dequantize=True to pass and get real numbers, not stored integers."]
        * any(end.quantization for end in ends),
    )


def _inspect_onnx(file: ModelFile, options: ModelOptions) -> Inspection:
    onnx = read_onnx(file.path)
    missing = [name for name in onnx.external_files if not (file.path.parent / name).is_file()]
    return Inspection(
        source=options.source,
        format=file.format.value,
        signatures=[SignatureInfo(None, onnx.inputs, onnx.outputs)],
        variables=onnx.weights,
        operations=onnx.operations,
        metadata={"opsets": onnx.opsets, **onnx.metadata},
        assets=list(onnx.external_files),
        notes=[f"its weights in {name} are missing." for name in missing],
    )


def _inspect_plan(file: ModelFile, options: ModelOptions) -> Inspection:
    note = "only TensorRT can read a plan; on a GPU, ds.Model(plan).inputs and .outputs describe it."
    return Inspection(
        source=options.source, format=file.format.value, signatures=[], variables={}, operations={}, notes=[note]
    )


READERS: dict[Format, Callable[[ModelFile, ModelOptions], Inspection]] = {
    **dict.fromkeys(opening.GRAPHS, _inspect_graph),
    **dict.fromkeys(opening.KERAS, _inspect_keras),
    Format.TFLITE: _inspect_tflite,
    Format.ONNX: _inspect_onnx,
    Format.PLAN: _inspect_plan,
}
