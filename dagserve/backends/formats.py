"""Recognises a model's format from its content, without importing any engine."""

import enum
import os
import re
from pathlib import Path

import attrs

from dagserve.backends import sniffing
from dagserve.backends.wire import FileBytes
from dagserve.errors import ModelError

SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_HEAD_BYTES = 4096
_CHECKPOINT_PART = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends a checkpoint's index, and an old checkpoint of one file.


class Format(enum.Enum):
    """The values are how messages name the formats."""

    SAVED_MODEL = "SavedModel"
    CHECKPOINT = "checkpoint"
    GRAPH_DEF = "GraphDef"
    KERAS_H5 = "Keras HDF5 file"
    KERAS_ZIP = "Keras archive"
    TFLITE = "TFLite model"
    ONNX = "ONNX model"
    PLAN = "TensorRT plan"


@attrs.frozen
class ModelFile:
    """The file that describes a model: `saved_model.pb` for a SavedModel, and the MetaGraph for a checkpoint.

    For a Keras archive that was saved unzipped, it is the folder.
    """

    format: Format
    path: Path
    is_text: bool = False


_FORMAT_BY_FIRST_WORD = {
    **dict.fromkeys(["node", "library", "versions"], Format.GRAPH_DEF),
    **dict.fromkeys(["meta_info_def", "graph_def"], Format.CHECKPOINT),
    **dict.fromkeys(["saved_model_schema_version", "meta_graphs"], Format.SAVED_MODEL),
}
_BINARY_TESTS = (
    (Format.SAVED_MODEL, sniffing.is_saved_model),
    (Format.CHECKPOINT, sniffing.is_meta_graph),
    (Format.GRAPH_DEF, sniffing.is_graph),
    (Format.ONNX, sniffing.is_onnx),
)
_EXPORT = "export the model to ONNX"
_KNOWN_STRANGERS = {
    rb"DAGSEAL": "encrypted; ds.Model and ds.inspect open it, given key=",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb".{257}ustar": "a tar archive; unpack it first",
    rb'.{4}\0{4}\{"': f"a safetensors file, which holds weights but no network; {_EXPORT}",
    rb"GGUF": f"a GGUF file, for llama.cpp; {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own format; give the .onnx file that it was made from",
    rb"\x93NUMPY": "a NumPy array, not a model",
    rb"\x89PNG|\xff\xd8\xff": "an image, not a model",
    rb"\x80": "a Python pickle, which is never loaded; export the model to a supported format",
    rb"\s*<": "a web page or XML; if it was downloaded, fetch the raw file",
    rb"\s*\{": "JSON, which holds no weights; pass a Keras network as architecture=, beside its weights",
}


def recognise(source: str | os.PathLike[str]) -> ModelFile:
    """Find the model that a file, folder or checkpoint prefix stands for."""
    path = Path(source)
    if path.is_dir():
        return _recognise_folder(path)
    if not path.exists() and not _beside(path, ".meta").exists() and not _beside(path, ".index").exists():
        raise ModelError(f"there is no such file or folder{_listing(path.parent)}")
    if not path.exists() or _is_checkpoint_part(path):
        return _recognise_checkpoint(checkpoint_prefix(path))
    return _recognise_file(path)


def require_content(path: Path, *, may_be_empty: bool = False) -> bytes:
    """Give a file's first bytes, refusing a file that only stands in for the real one."""
    if not path.is_file():
        raise ModelError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head and not may_be_empty:
        raise ModelError(f"{path.name} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path.name} is a Git LFS pointer; run `git lfs pull` to fetch the real file")
    return head


def decode_text(data: bytes) -> str:
    """Decode a text protobuf, whichever editor or shell wrote it."""
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")


def checkpoint_prefix(source: str | os.PathLike[str]) -> Path:
    """The prefix of a checkpoint, given that prefix, any of its files, its folder or the folder's `checkpoint` file."""
    path = Path(source)
    if _beside(path, ".index").exists():
        return path
    if path.is_dir():
        return _prefix_in_folder(path)
    if path.name == "checkpoint" and path.is_file() and not _is_table(path):
        return _prefix_in_folder(path.parent)
    return path.with_name(_CHECKPOINT_PART.sub("", path.name.removesuffix(".meta")))


def checkpoints_in(folder: Path) -> list[Path]:
    """The prefixes of the checkpoints in a folder."""
    return sorted({file.with_suffix("") for file in folder.iterdir() if file.suffix in (".index", ".meta")})


def _beside(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def _listing(folder: Path) -> str:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return ""
    return f"; {folder} holds {', '.join(names[:20]) or 'nothing'}{', ...' * (len(names) > 20)}"


def _is_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _is_checkpoint_part(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name == "checkpoint" and require_content(path).startswith(b"model_checkpoint_path"):
        return True
    return bool(_CHECKPOINT_PART.search(path.name)) or _is_table(path)


def _prefix_in_folder(folder: Path) -> Path:
    prefixes = checkpoints_in(folder)
    state = folder / "checkpoint"
    if state.is_file():
        # Only the name counts: the state file often holds a path on the machine that trained the model, or is stale.
        latest = re.search(r'^model_checkpoint_path: *"(?:.*[/\\])?(.*)"', decode_text(state.read_bytes()), re.M)
        if latest and (folder / latest[1] in prefixes or (folder / latest[1]).is_file()):
            return folder / latest[1]
    if not prefixes:
        raise ModelError(f"there is no checkpoint{_listing(folder)}")
    if len(prefixes) > 1:
        raise ModelError(f"{folder} holds several checkpoints; name one of {', '.join(p.name for p in prefixes)}")
    return prefixes[0]


def _recognise_checkpoint(prefix: Path) -> ModelFile:
    if _beside(prefix, ".meta").exists():
        return _recognise_file(_beside(prefix, ".meta"))
    if prefix.parent.name == "variables" and any((prefix.parent.parent / n).exists() for n in SAVED_MODEL_NAMES):
        return _recognise_folder(prefix.parent.parent)
    raise ModelError(
        f"the checkpoint has weights but no graph, as {prefix.name}.meta is missing. Load its GraphDef or "
        f"MetaGraph with checkpoint={str(prefix)!r}, or for Keras weights pass architecture={_listing(prefix.parent)}"
    )


def _recognise_folder(folder: Path) -> ModelFile:
    for name in SAVED_MODEL_NAMES:
        if (folder / name).exists():
            return _recognise_file(folder / name)
    if all((folder / name).is_file() for name in ("config.json", "metadata.json", "model.weights.h5")):
        return ModelFile(Format.KERAS_ZIP, folder)
    if any(folder.glob("*.meta")):
        return _recognise_checkpoint(_prefix_in_folder(folder))
    models, refusals = [], []
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith("."):
            try:
                models.append(_recognise_file(path))
            except ModelError as refusal:
                refusals.append(f". {refusal}")
    if len(models) == 1:
        return models[0]
    if models:
        raise ModelError(f"the folder holds several models; name one of {', '.join(m.path.name for m in models)}")
    if checkpoints_in(folder):
        return _recognise_checkpoint(_prefix_in_folder(folder))
    reasons = "" if (folder / "variables").is_dir() else "".join(refusals[:3])
    raise ModelError(f"the folder has no saved_model.pb, checkpoint or other model file{_listing(folder)}{reasons}")


def _recognise_file(path: Path) -> ModelFile:
    head = require_content(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return ModelFile(Format.KERAS_H5, path)
    if head.startswith(b"PK\x03\x04"):
        return _recognise_archive(path)
    if re.match(rb"[fpv]trt\0", head):
        return ModelFile(Format.PLAN, path)
    if head[4:8] == b"TFL3":
        return ModelFile(Format.TFLITE, path)
    with FileBytes.open(path) as content:
        first_word = re.match(r"(?:\s|#[^\n]*+)*+(\w+)\s*[:{<]", decode_text(content[: 16 * _HEAD_BYTES]))
        if first_word and first_word[1] in _FORMAT_BY_FIRST_WORD:
            return ModelFile(_FORMAT_BY_FIRST_WORD[first_word[1]], path, is_text=True)
        span = sniffing.Span(content, 0, len(content))
        for model_format, matches in _BINARY_TESTS:
            if matches(span):
                return ModelFile(model_format, path)
    for magic, what in _KNOWN_STRANGERS.items():
        if re.match(magic, head, re.S):
            raise ModelError(f"{path.name} is {what}")
    known = ", ".join(known.value for known in Format)
    raise ModelError(f"{path.name} is damaged, truncated or not a model (it starts {head[:16]!r}); expected: {known}")


def _recognise_archive(path: Path) -> ModelFile:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as cause:
        raise ModelError(f"{path.name} is a damaged or truncated zip archive") from cause
    if "config.json" in names:
        return ModelFile(Format.KERAS_ZIP, path)
    if any(name.endswith("data.pkl") for name in names):
        raise ModelError(f"{path.name} is a PyTorch file; export the model to ONNX")
    raise ModelError(f"{path.name} is a zip archive of {', '.join(names[:5])}; unpack it first")
