"""Writes TensorFlow's own formats."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.backends.converters.freezing import FrozenGraph, import_tensorflow
from dagserve.backends.formats import ModelFile
from dagserve.backends.tensorflow import protos
from dagserve.backends.tensorflow.files import StoredGraph
from dagserve.errors import ModelError, import_extra

SAVED_MODEL_FOLDERS = ("variables", "assets", "assets.extra")


def write_graph_def(graph_def: Any, target: Path, *, as_text: bool) -> None:
    if as_text:
        text_format = import_extra("google.protobuf.text_format", "tensorflow", ModelError)
        target.write_text(text_format.MessageToString(graph_def, as_utf8=False), encoding="ascii")
    else:
        target.write_bytes(graph_def.SerializeToString(deterministic=True))


def transcode(file: ModelFile, target: Path) -> None:
    """Write a binary GraphDef as text, or the reverse, with every node as it is."""
    original = protos.parse("GraphDef", file.path.read_bytes(), is_text=file.is_text)
    write_graph_def(original, target, as_text=not file.is_text)
    copy = protos.parse("GraphDef", target.read_bytes(), is_text=not file.is_text)
    if copy.SerializeToString(deterministic=True) != original.SerializeToString(deterministic=True):
        raise ModelError("it has fields that this TensorFlow cannot write as text; pass outputs= to keep only a part")


def copy_saved_model(file: ModelFile, target: Path) -> None:
    """Copy the content alone: the source's permissions may forbid replacing the copy."""
    folder = file.path.parent
    for path in saved_model_files(file):
        name = path.relative_to(folder) if path != file.path else "saved_model.pb" + "txt" * file.is_text
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)


def saved_model_files(file: ModelFile) -> list[Path]:
    others = (path for name in SAVED_MODEL_FOLDERS for path in sorted((file.path.parent / name).rglob("*")))
    return [file.path, *filter(Path.is_file, others)]


def write_saved_model(frozen: FrozenGraph, target: Path) -> None:
    tf = import_tensorflow()
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(frozen.graph_def, name="")
        inputs, outputs = (
            {name: graph.get_tensor_by_name(f"{node}:0") for name, node in ends.items()}
            for ends in (frozen.inputs, frozen.outputs)
        )
        signature = tf.compat.v1.saved_model.predict_signature_def(inputs, outputs)
        builder = tf.compat.v1.saved_model.Builder(str(target))
        builder.add_meta_graph_and_variables(session, ["serve"], {DEFAULT_SIGNATURE: signature})
        builder.save()


def write_events(file: ModelFile, tags: Collection[str] | None, folder: Path) -> None:
    """Write the graph where `tensorboard --logdir` finds it. Its operations need not exist in this TensorFlow."""
    tf = import_tensorflow()
    graph_def = StoredGraph.read(file, tags).meta_graph.graph_def
    with tf.Graph().as_default(), tf.compat.v1.summary.FileWriter(str(folder)) as writer:
        writer.add_event(tf.compat.v1.Event(graph_def=graph_def.SerializeToString()))
