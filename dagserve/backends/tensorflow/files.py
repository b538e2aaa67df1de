"""Reads any of TensorFlow's formats as a MetaGraph, and finds the files that go with it."""

import glob
from collections.abc import Collection
from pathlib import Path

import attrs

from dagserve.backends.formats import Format, ModelFile, checkpoint_prefix, checkpoints_in, require_content
from dagserve.backends.tensorflow import protos
from dagserve.backends.tensorflow.graph import listed
from dagserve.backends.tensorflow.protos import Message
from dagserve.errors import ModelError


@attrs.frozen
class StoredGraph:
    """A MetaGraphDef (a bare GraphDef is wrapped in one), and the file that it came from."""

    meta_graph: Message
    file: ModelFile

    @classmethod
    def read(cls, file: ModelFile, tags: Collection[str] | None = None) -> "StoredGraph":
        """Read a SavedModel, a checkpoint's MetaGraph or a GraphDef."""
        if file.format is Format.SAVED_MODEL:
            saved_model = protos.parse("SavedModel", file.path.read_bytes(), is_text=file.is_text)
            return cls(_choose_by_tags(saved_model.meta_graphs, tags), file)
        meta_graph = protos.new("MetaGraphDef")
        content = meta_graph.graph_def if file.format is Format.GRAPH_DEF else meta_graph
        protos.parse_into(content, file.path.read_bytes(), is_text=file.is_text)
        return cls(_choose_by_tags([meta_graph], tags), file)

    def assets(self) -> dict[str, Path]:
        """The path of each asset, by the tensor that takes it."""
        if self.file.format is not Format.SAVED_MODEL:
            return {}
        assets = list(self.meta_graph.asset_file_def)
        if not assets and "saved_model_assets" in self.meta_graph.collection_def:
            packed = self.meta_graph.collection_def["saved_model_assets"].any_list.value
            assets = [protos.parse("AssetFileDef", asset.value) for asset in packed]
        return {asset.tensor_info.name: self.file.path.parent / "assets" / asset.filename for asset in assets}

    def weights(self, checkpoint: Path | None, variables: Collection[str]) -> Path:
        """The prefix of the checkpoint to restore `variables` from, after a check that its files are there."""
        if checkpoint is not None:
            prefix = checkpoint_prefix(checkpoint)
        elif self.file.format is Format.SAVED_MODEL:
            prefix = self.file.path.parent / "variables" / "variables"
        elif self.file.format is Format.CHECKPOINT:
            prefix = _prefix_for_meta_graph(self.file.path)
        else:
            nearby = checkpoints_in(self.file.path.parent)
            raise ModelError(
                f"the graph is not frozen: it holds no values for its variables ({listed(variables, 3)}). "
                "Pass their checkpoint as checkpoint=" + f"; beside the graph: {listed(nearby)}" * bool(nearby)
            )
        _require_checkpoint(prefix)
        return prefix


def _choose_by_tags(meta_graphs: Collection[Message], tags: Collection[str] | None) -> Message:
    wanted = {"serve"} if tags is None else set(tags)
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted or (tags is None and len(meta_graphs) == 1):
            return meta_graph
    choices = " or ".join(str(sorted(meta_graph.meta_info_def.tags)) for meta_graph in meta_graphs)
    raise ModelError(f"no graph has the tags {sorted(wanted)}; pass tags= as {choices}")


def _prefix_for_meta_graph(path: Path) -> Path:
    own = path.with_suffix("")
    if Path(f"{own}.index").exists() or (own != path and own.is_file()):
        return own
    # Training often writes the MetaGraph once, and weights under numbered prefixes.
    others = [prefix for prefix in checkpoints_in(path.parent) if Path(f"{prefix}.index").exists()]
    raise ModelError(
        f"the weights are missing, as there is no {own.name}.index. Pass a checkpoint as checkpoint="
        + f"; beside the graph: {listed(others)}" * bool(others)
    )


def _require_checkpoint(prefix: Path) -> None:
    index = Path(f"{prefix}.index")
    if not index.exists() and prefix.is_file():  # The format of TensorFlow 0.x, in one file.
        require_content(prefix)
        return
    require_content(index)
    shards = sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*-of-*"))
    if not shards:
        raise ModelError(f"the weights file {prefix}.data-00000-of-00001 is missing")
    for shard in shards:
        require_content(shard, may_be_empty=len(shards) > 1)
